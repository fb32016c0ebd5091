// What Hopper's attention kernels share. Blocks are persistent: one warpgroup feeds rings of tiles through the tensor
// copy engine, and each of the others takes 64 queries, so that one's softmax runs beside another's products.
//
// `C` is an `AttentionConfig` whose `value_size` is its `head_size`, with these further constants:
//   groups                  how many warpgroups compute
//   tile_keys               the keys of a tile, a multiple of 16
//   stages, query_stages    the depth of the rings
#pragma once
#include "attention_softmax.cuh"
#include "ptx_wide_hopper.cuh"

// Slots that are filled and emptied in turn. `count` numbers the uses of the ring from 0.
template <int Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  __device__ __forceinline__ void init(u32 writers, u32 readers) {
    for (int i = 0; i < Stages; ++i) full[i].init(writers), empty[i].init(readers);
  }
  __device__ __forceinline__ void wait_empty(u32 count) { empty[count % Stages].wait(~(count / Stages) & 1); }
  __device__ __forceinline__ void wait_full(u32 count) { full[count % Stages].wait(count / Stages & 1); }
  // Once a warp.
  __device__ __forceinline__ void release(u32 count) {
    if (threadIdx.x % 32 == 0) empty[count % Stages].arrive();
  }
};

// The maps are over [batch, head, row, column], with boxes of a panel's columns by a job's queries or a tile's keys.
struct AttentionMaps {
  const TensorMap &query, &key, &value;
};

// The rings, in shared memory.
template <class C>
struct AttentionFeed {
  using T = typename C::T;
  using BiasT = typename C::BiasT;
  static constexpr int rows = 64 * C::groups, keys = C::tile_keys;
  // A tile is stored as panels of 128 bytes, swizzled. The copy engine pads them with zeros.
  static constexpr int panel = 128 / sizeof(T), width = (C::head_size + 15) / 16 * 16, panels = (width - 1) / panel + 1;
  static_assert(!C::spans || (!C::key_bias && !C::tiled_bias));

  // `rows` queries of one head.
  struct Job {
    int batch, head, row;
    // The batch's own, with `spans`.
    AttentionSizes sizes;
  };

  // Where a job's tiles start and end. Even queries that see no key take one.
  struct Keys {
    int first, end;

    __device__ __forceinline__ Keys(const AttentionSizes& sizes, int row) {
      const int visible = sizes.visible_keys<C>(row + rows);
      // Past a span lies garbage. Its tiles stick out in front instead, where the copy engine gives zeros.
      end = max(C::spans ? 0 : 1, visible);
      first = C::spans ? end - (max(1, end) + keys - 1) / keys * keys : 0;
    }
  };

  T query[C::query_stages][panels][rows][panel];
  T key[C::stages][panels][keys][panel], value[C::stages][panels][keys][panel];
  float exponents[C::stages][keys];
  int biased[C::stages];
  Job jobs[C::query_stages];
  Ring<C::query_stages> query_ring;
  Ring<C::stages> key_ring, value_ring;

  static __device__ __forceinline__ int job_count(const AttentionSizes& sizes) {
    return (sizes.queries + rows - 1) / rows * sizes.batches * sizes.heads;
  }

  // Backwards: the longest causal rows start first, and so do the operands that were written last and are in cache.
  template <class Visit>
  static __device__ __forceinline__ void for_each_job(const AttentionSizes& sizes, Visit visit) {
    const u32 row_blocks = (sizes.queries + rows - 1) / rows, all_heads = sizes.batches * sizes.heads;
    int job = job_count(sizes) - 1 - blockIdx.x;
#pragma unroll 1
    do {
      const u32 head = C::causal ? job % all_heads : job / row_blocks;
      visit(Job{int(head / sizes.heads), int(head % sizes.heads),
                int(C::causal ? job / all_heads : job % row_blocks) * rows});
    } while ((job -= gridDim.x) >= 0);
  }

  // One thread calls this, before the block synchronizes.
  __device__ __forceinline__ void init(AttentionMaps maps, int value_warps) {
    prefetch_map(maps.query), prefetch_map(maps.key), prefetch_map(maps.value);
    query_ring.init(1, 4 * C::groups);
    key_ring.init(C::key_bias ? 33 : 1, 4 * C::groups);
    value_ring.init(1, value_warps);
    fence_barrier_init();
  }

  template <int Stages, int Rows>
  static __device__ __forceinline__ void fill(T (&slots)[Stages][panels][Rows][panel], Ring<Stages>& ring, u32 count,
                                              const TensorMap& map, int batch, int head, int row) {
    Barrier& full = ring.full[count % Stages];
    full.arrive_expecting(sizeof(slots[0]));
#pragma unroll
    for (int p = 0; p < panels; ++p) load_tile(slots[count % Stages][p], map, full, panel * p, row, head, batch);
  }

  __device__ __forceinline__ void load_operands(AttentionMaps maps, const int* spans, const AttentionSizes& sizes) {
    u32 count = 0, tiles = 0;
    for_each_job(sizes, [&](Job job) {
      if constexpr (C::spans) job.sizes = sizes.of_batch<C>(spans, job.batch);
      const Keys range(C::spans ? job.sizes : sizes, job.row);
      query_ring.wait_empty(count);
      jobs[count % C::query_stages] = job;
      fill(query, query_ring, count++, maps.query, job.batch, job.head, job.row);
      const int key_head = u32(job.head) / sizes.group;
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        key_ring.wait_empty(tiles);
        fill(key, key_ring, tiles, maps.key, job.batch, key_head, first);
        value_ring.wait_empty(tiles);
        fill(value, value_ring, tiles, maps.value, job.batch, key_head, first);
      }
    });
  }

  // One warp adds the bias to the keys' ring. Most tiles of a padding mask are all zeros, and are marked as that.
  __device__ __forceinline__ void load_biases(Biases<BiasT> bias, const AttentionSizes& sizes) {
    constexpr int each = (keys + 31) / 32;
    const int lane = threadIdx.x % 32;
    u32 tiles = 0;
    for_each_job(sizes, [&](Job job) {
      const BiasT* from = bias.keys.row(job.batch, job.head, 0) + lane * bias.key_stride;
      const int end_key = Keys(sizes, job.row).end;
#pragma unroll 1
      for (int first = 0; first < end_key; first += keys, ++tiles) {
        BiasT biases[each];
#pragma unroll
        for (int i = 0; i < each; ++i)
          biases[i] = first + 32 * i + lane < end_key ? from[(first + 32 * i) * bias.key_stride] : BiasT{};
        key_ring.wait_empty(tiles);
        bool is_biased = false;
#pragma unroll
        for (int i = 0; i < each; ++i) {
          is_biased |= float(biases[i]) != 0.0f;
          if (32 * i + lane < keys) exponents[tiles % C::stages][32 * i + lane] = bias_exponent(biases[i]);
        }
        is_biased = __any_sync(~0u, is_biased);
        if (lane == 0) biased[tiles % C::stages] = is_biased;
        key_ring.full[tiles % C::stages].arrive();
      }
    });
  }

  // The work of the block's first two warps.
  __device__ __forceinline__ void load(AttentionMaps maps, Biases<BiasT> bias, const int* spans,
                                       const AttentionSizes& sizes) {
    if (threadIdx.x == 0) load_operands(maps, spans, sizes);
    if (C::key_bias && threadIdx.x / 32 == 1) load_biases(bias, sizes);
  }

  // Reading a job is quicker than working it out.
  __device__ __forceinline__ Job wait_for_job(u32 count, const AttentionSizes& sizes) {
    query_ring.wait_full(count);
    Job job = jobs[count % C::query_stages];
    if constexpr (!C::spans) job.sizes = sizes;
    return job;
  }

  // As `mask_scores`, for the tile of keys in `stage`.
  __device__ __forceinline__ float mask(float (&scores)[keys / 2], ScoreTile tile, const AttentionSizes& sizes,
                                        const BiasTile<C, keys / 2>& bias, u32 stage, bool is_biased) const {
    const float factor = mask_scores<C>(scores, tile, sizes, bias, exponents[stage], is_biased);
    if (C::spans && tile.key < 0) {
#pragma unroll
      for (int i = 0; i < keys / 2; ++i) {
        if (tile.key + i / 4 * 8 + i % 2 + int(threadIdx.x % 4 * 2) < 0) scores[i] = minus_infinity();
      }
    }
    return factor;
  }
};

// Runs a block of `Kernel`, whose first warpgroup supplies what the others compute with.
template <class Kernel, class BiasT = typename Kernel::BiasT, class T = typename Kernel::Feed::T>
__device__ __forceinline__ void run_attention(AttentionMaps maps, Biases<BiasT> bias, const int* spans, Heads<T> output,
                                              AttentionSizes sizes) {
  constexpr int groups = Kernel::Feed::rows / 64;
  // What a thread of each warpgroup starts with, in sum.
  constexpr int registers = 512 / (groups + 1) / 8 * 8 * (groups + 1);
  release_dependents();
  if (blockIdx.x >= Kernel::Feed::job_count(sizes)) return wait_for_inputs();
  auto& kernel = *reinterpret_cast<Kernel*>(dynamic_shared());
  if (threadIdx.x == 0) kernel.init(maps);
  __syncthreads();
  wait_for_inputs();
  if (threadIdx.x < 128) {
    if constexpr (groups > 1) shrink_registers<Kernel::supply_registers>();
    kernel.supply(maps, bias, spans, sizes);
  } else {
    if constexpr (groups > 1) grow_registers<(registers - Kernel::supply_registers) / groups / 8 * 8>();
    kernel.compute(bias, output, sizes);
  }
}

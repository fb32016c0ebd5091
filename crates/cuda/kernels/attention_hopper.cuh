// Fused attention in half types for Hopper. Blocks are persistent: one warpgroup feeds rings of tiles through the
// tensor copy engine, and each of the others takes 64 queries, so that one's softmax runs beside another's products.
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

template <class C>
struct GroupAttention {
  using T = typename C::T;
  using BiasT = typename C::BiasT;
  static constexpr int threads = 128 * (C::groups + 1), rows = 64 * C::groups, keys = C::tile_keys;
  // A tile is stored as panels of 64 columns, swizzled. The copy engine pads them with zeros.
  static constexpr int width = (C::head_size + 15) / 16 * 16, panels = (width + 63) / 64;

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
  static_assert(!C::spans || (!C::key_bias && !C::tiled_bias));

  struct Shared {
    T query[C::query_stages][panels][rows][64], key[C::stages][panels][keys][64], value[C::stages][panels][keys][64];
    uint4 output[rows][8];
    float exponents[C::stages][keys];
    int biased[C::stages];
    Job jobs[C::query_stages];
    Ring<C::query_stages> query_ring;
    Ring<C::stages> key_ring, value_ring;
  };
  static constexpr int shared_bytes = sizeof(Shared);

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

  template <int Stages, int Rows>
  static __device__ __forceinline__ void fill(T (&slots)[Stages][panels][Rows][64], Ring<Stages>& ring, u32 count,
                                              const TensorMap& map, int batch, int head, int row) {
    Barrier& full = ring.full[count % Stages];
    full.arrive_expecting(sizeof(slots[0]));
#pragma unroll
    for (int p = 0; p < panels; ++p) load_tile(slots[count % Stages][p], map, full, 64 * p, row, head, batch);
  }

  static __device__ __forceinline__ void load_operands(Shared& shared, const TensorMap& query, const TensorMap& key,
                                                       const TensorMap& value, const int* spans,
                                                       const AttentionSizes& sizes) {
    u32 jobs = 0, tiles = 0;
    for_each_job(sizes, [&](Job job) {
      if constexpr (C::spans) job.sizes = sizes.of_batch<C>(spans, job.batch);
      const Keys range(C::spans ? job.sizes : sizes, job.row);
      shared.query_ring.wait_empty(jobs);
      shared.jobs[jobs % C::query_stages] = job;
      fill(shared.query, shared.query_ring, jobs++, query, job.batch, job.head, job.row);
      const int key_head = u32(job.head) / sizes.group;
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        shared.key_ring.wait_empty(tiles);
        fill(shared.key, shared.key_ring, tiles, key, job.batch, key_head, first);
        shared.value_ring.wait_empty(tiles);
        fill(shared.value, shared.value_ring, tiles, value, job.batch, key_head, first);
      }
    });
  }

  // One warp adds the bias to the keys' ring. Most tiles of a padding mask are all zeros, and are marked as that.
  static __device__ __forceinline__ void load_biases(Shared& shared, Biases<BiasT> bias, const AttentionSizes& sizes) {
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
        shared.key_ring.wait_empty(tiles);
        bool biased = false;
#pragma unroll
        for (int i = 0; i < each; ++i) {
          biased |= float(biases[i]) != 0.0f;
          if (32 * i + lane < keys) shared.exponents[tiles % C::stages][32 * i + lane] = bias_exponent(biases[i]);
        }
        biased = __any_sync(~0u, biased);
        if (lane == 0) shared.biased[tiles % C::stages] = biased;
        shared.key_ring.full[tiles % C::stages].arrive();
      }
    });
  }

  // Writes a warp's 16 rows, a panel at a time through shared memory.
  static __device__ __forceinline__ void write_rows(Shared& shared, const float (&sums)[width / 2],
                                                    const float (&inverses)[2], T* to, i64 stride, int valid_rows) {
    const int lane = threadIdx.x % 32;
    if (valid_rows <= 0) return;
    const u32 kept[2] = {is_zeroed<C>(inverses[0]) - 1u, is_zeroed<C>(inverses[1]) - 1u};
    auto* staged = shared.output + (threadIdx.x / 32 - 4) * 16;
    to += lane / 8 * stride + lane % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < width; panel += 64) {
#pragma unroll
      for (int n = panel; n < panel + 64 && n < width; n += 16) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = sums + n / 2 + 2 * i;
          words[i] = pack<T>(pair[0] * inverses[i % 2], pair[1] * inverses[i % 2]) & kept[i % 2];
        }
        store_matrices(&staged[lane % 16][(n % 64 / 8 + lane / 16) ^ lane % 8], words);
      }
      __syncwarp();
      uint4 chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) chunks[i] = staged[4 * i + lane / 8][lane % 8 ^ (4 * i + lane / 8) % 8];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (4 * i + lane / 8 < valid_rows && panel + lane % 8 * 8 < C::head_size) {
          *reinterpret_cast<uint4*>(to + 4 * i * stride + panel) = chunks[i];
        }
      }
    }
  }

  static __device__ __forceinline__ void start_scores(float (&scores)[keys / 2], const void* query, const void* key) {
    const u64 a = tile_descriptor(query), b = tile_descriptor(key);
#pragma unroll
    for (int k = 0; k < width; k += 16) {
      wgmma<T>(scores, a + (k / 64 * rows * 8 + k % 64 / 8), b + (k / 64 * keys * 8 + k % 64 / 8), k > 0);
    }
    commit_wgmma();
  }

  static __device__ __forceinline__ void start_sums(float (&sums)[width / 2], const u32 (&weights)[keys / 16][4],
                                                    const void* value, bool accumulate) {
    const u64 b = tile_descriptor(value, keys * 128);
#pragma unroll
    for (int k = 0; k < keys; k += 16) wgmma<T, true>(sums, weights[k / 16], b + k * 8, k > 0 || accumulate);
    commit_wgmma();
  }

  // Turns scores into the weights of the next product. Finding a tile's largest scores would take a third of the time,
  // so later tiles go by the earlier largest, and start again only if a weight then comes near the end of T's range.
  static __device__ __forceinline__ void weigh(u32 (&weights)[keys / 16][4], float (&sums)[width / 2],
                                               RunningSoftmax& softmax, const float (&scores)[keys / 2], float factor,
                                               bool is_first) {
    float added[2];
#pragma unroll 1
    for (bool raise = is_first;; raise = true) {
      if (raise) {
        float shrink[2];
        softmax.raise(scores, factor, shrink);
        if (!is_first) {
#pragma unroll
          for (int i = 0; i < width / 2; ++i) sums[i] *= shrink[i / 2 % 2];
        }
      }
#pragma unroll
      for (int i = 0; i < keys / 2; i += 2) {
        const int half = i / 2 % 2;
        const float low = softmax.weight(scores[i], factor, half), high = softmax.weight(scores[i + 1], factor, half);
        weights[i / 8][i / 2 % 4] = pack<T>(low, high);
        added[half] = i < 4 ? low + high : added[half] + (low + high);
      }
      if (raise || !__any_sync(~0u, fmaxf(added[0], added[1]) > 32768.0f)) break;
    }
    softmax.sum[0] += added[0], softmax.sum[1] += added[1];
  }

  // The tiles of all jobs form one stream, in which the product with the values lags by a tile. Ahead of the first
  // tile, that product reads whatever is in the ring, and its result is dropped.
  static __device__ __forceinline__ void compute(Shared& shared, Biases<BiasT> bias, Heads<T> output,
                                                 const AttentionSizes& sizes) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0), group = warp / 4;
    float sums[width / 2] = {}, inverses[2] = {};
    u32 weights[keys / 16][4] = {}, jobs = 0, tiles = 0;
    T* finished = output.data;
    int finished_rows = 0;
    bool accumulate = false;
    // The groups start their products in turn, each at a barrier of its own, which keeps them out of step.
    if (C::groups > 1 && group == C::groups - 1) arrive_named(1, 256);
    for_each_job(sizes, [&](Job) {
      // Reading the job is quicker than working it out.
      shared.query_ring.wait_full(jobs);
      const Job job = shared.jobs[jobs % C::query_stages];
      const AttentionSizes own_sizes = C::spans ? job.sizes : sizes;
      const Keys range(own_sizes, job.row);
      const int row = job.row + 16 * warp;
      RunningSoftmax softmax;
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        const u32 stage = tiles % C::stages;
        const ScoreTile tile = {job.batch, job.head, row, first};
        BiasTile<C, keys / 2> tiled;
        tiled.fetch(bias, tile, sizes);
        float scores[keys / 2];
        shared.key_ring.wait_full(tiles);
        if (tiles > 0) shared.value_ring.wait_full(tiles - 1);
        const bool biased = C::key_bias && shared.biased[stage];
        if (C::groups > 1) sync_named(1 + group, 256);
        pin_registers(sums);
        begin_wgmma();
        start_sums(sums, weights, shared.value[(tiles - 1) % C::stages], accumulate);
        start_scores(scores, shared.query[jobs % C::query_stages][0][64 * group], shared.key[stage]);
        if (C::groups > 1) arrive_named(1 + (group + 1) % C::groups, 256);
        wait_for_wgmma<1>();
        pin_registers(sums);
        if (tiles > 0) shared.value_ring.release(tiles - 1);
        accumulate = first > range.first;
        if (!accumulate) write_rows(shared, sums, inverses, finished, output.row_stride, finished_rows);
        wait_for_wgmma<0>();
        pin_registers(scores);
        const float factor = mask_scores<C>(scores, tile, own_sizes, tiled, shared.exponents[stage], biased);
        if (C::spans && first < 0) {
#pragma unroll
          for (int i = 0; i < keys / 2; ++i) {
            if (first + i / 4 * 8 + i % 2 + int(threadIdx.x % 4 * 2) < 0) scores[i] = minus_infinity();
          }
        }
        __syncwarp();
        shared.key_ring.release(tiles);
        if (first + keys >= range.end) shared.query_ring.release(jobs);
        if (row < sizes.queries) weigh(weights, sums, softmax, scores, factor, !accumulate);
      }
      inverses[0] = quick_reciprocal(softmax.total(0)), inverses[1] = quick_reciprocal(softmax.total(1));
      finished = output.row(job.batch, job.head, row), finished_rows = sizes.queries - row;
      ++jobs;
    });
    shared.value_ring.wait_full(tiles - 1);
    pin_registers(sums);
    begin_wgmma();
    start_sums(sums, weights, shared.value[(tiles - 1) % C::stages], accumulate);
    wait_for_wgmma<0>();
    pin_registers(sums);
    write_rows(shared, sums, inverses, finished, output.row_stride, finished_rows);
  }

  // The maps are over [batch, head, row, column], with boxes of 64 columns by `rows` queries or `keys` keys.
  static __device__ __forceinline__ void run_block(const TensorMap& query, const TensorMap& key, const TensorMap& value,
                                                   Biases<BiasT> bias, const int* spans, Heads<T> output,
                                                   AttentionSizes sizes) {
    release_dependents();
    if (blockIdx.x >= job_count(sizes)) return wait_for_inputs();
    auto& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    if (threadIdx.x == 0) {
      prefetch_map(query), prefetch_map(key), prefetch_map(value);
      shared.query_ring.init(1, 4 * C::groups);
      shared.key_ring.init(C::key_bias ? 33 : 1, 4 * C::groups);
      shared.value_ring.init(1, 4 * C::groups);
      fence_barrier_init();
    }
    __syncthreads();
    wait_for_inputs();
    if (threadIdx.x < 128) {
      if constexpr (C::groups > 1) shrink_registers<C::groups == 2 ? 40 : 32>();
      if (threadIdx.x == 0) load_operands(shared, query, key, value, spans, sizes);
      if (C::key_bias && threadIdx.x / 32 == 1) load_biases(shared, bias, sizes);
    } else {
      if constexpr (C::groups > 1) grow_registers<C::groups == 2 ? 232 : C::groups == 3 ? 160 : 112>();
      compute(shared, bias, output, sizes);
    }
  }
};

// Fused attention in float32 for Hopper, as a kernel of `run_attention`. `C` has one further constant:
//   tf32    whether operands may be rounded to TF32, which the copy engine then does
//
// `wgmma` can't read floats transposed, so two warps turn each tile of values. In true float32 they also write the
// rests of the keys and values.
#pragma once
#include "attention_feed_hopper.cuh"
#include "split_floats_hopper.cuh"

// Its members are the block's shared memory.
template <class C>
struct FloatAttention {
  using BiasT = typename C::BiasT;
  using Feed = AttentionFeed<C>;
  static constexpr bool exact = !C::tf32;
  static constexpr int keys = Feed::keys, width = Feed::width, panels = Feed::panels;
  static constexpr int key_slices = (C::head_size + 7) / 8, supply_registers = 56;
  static_assert(keys % 32 == 0);

  using Queries = float[panels][Feed::rows][32];

  // A row for each column of the values, in panels of 32 keys. Of each eight keys the even ones come first, so that a
  // thread's scores are the weights that `wgmma` wants from it.
  using Turned = uint4[keys / 32][32 * panels][8];

  // The turned values, and in true float32 their rests and those of the keys.
  Turned prepared[C::stages][exact ? 3 : 1];
  Feed feed;
  Ring<C::stages> turned_ring;
  Barrier has_key_rests[C::stages];

  __device__ __forceinline__ void init(AttentionMaps maps) {
    turned_ring.init(2, 4 * C::groups);
    for (Barrier& barrier : has_key_rests) barrier.init(2);
    feed.init(maps, 2);
  }

  // Each of 64 threads takes four keys by four columns of every 32 by 32. Eight lanes read and write in different
  // banks.
  __device__ __forceinline__ void turn_values(u32 stage, int thread) {
    const int chunk = thread % 8, quad = (chunk & 6) ^ thread / 8, first_key = chunk / 2 * 8 + chunk % 2;
#pragma unroll 1
    for (int block = 0; block < panels * keys / 32; ++block) {
      const int panel = u32(block) % panels, key_panel = u32(block) / panels;
      Vector<u32, 4> words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = first_key + 2 * i;
        words[i] =
            bit_cast<Vector<u32, 4>>(load<4>(&feed.value[stage][panel][32 * key_panel + key][4 * (quad ^ key % 8)]));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = 4 * quad + j;
        const uint4 column = {words[0].at[j], words[1].at[j], words[2].at[j], words[3].at[j]};
        auto& values = prepared[stage];
        values[0][key_panel][32 * panel + row][chunk ^ row % 8] = column;
        if constexpr (exact) values[1][key_panel][32 * panel + row][chunk ^ row % 8] = tf32_rests(column);
      }
    }
  }

  __device__ __forceinline__ void supply(AttentionMaps maps, Biases<BiasT> bias, const int* spans,
                                         const AttentionSizes& sizes) {
    if (threadIdx.x < 64) return feed.load(maps, bias, spans, sizes);
    u32 tiles = 0;
    Feed::for_each_job(sizes, [&](typename Feed::Job job) {
      const typename Feed::Keys range(sizes.of_batch<C>(spans, job.batch), job.row);
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        const u32 stage = tiles % C::stages;
        if constexpr (exact) {
          feed.key_ring.wait_full(tiles);
          write_rests<sizeof(Turned), 64>(prepared[stage][2], feed.key[stage], threadIdx.x - 64);
          publish(has_key_rests[stage]);
        }
        feed.value_ring.wait_full(tiles);
        turned_ring.wait_empty(tiles);
        turn_values(stage, threadIdx.x - 64);
        publish(turned_ring.full[stage]);
        feed.value_ring.release(tiles);
      }
    });
  }

  // How far a descriptor moves to a slice of a tile whose panels have `rows` rows.
  static __device__ constexpr int offset(int slice, int rows) { return slice / 4 * rows * 8 + slice % 4 * 2; }

  template <int N>
  static __device__ __forceinline__ void finish(float (&sums)[N]) {
    commit_wgmma();
    wait_for_wgmma<0>();
    pin_registers(sums);
  }

  // sums = left * right^T, where the right operand's panels have `Rows` rows. The corrections come first, while the
  // sums are small: the tensor cores cut each sum that they round.
  template <int Rows, int N, int Slices>
  static __device__ __forceinline__ void multiply_exactly(float (&sums)[N], const SplitFloats (&left)[Slices],
                                                          u64 parts, u64 rests) {
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < Slices; ++i) {
      wgmma<f32>(sums, left[i].rests, parts + offset(i, Rows), i > 0);
      wgmma<f32>(sums, left[i].parts, rests + offset(i, Rows));
    }
#pragma unroll
    for (int i = 0; i < Slices; ++i) wgmma<f32>(sums, left[i].parts, parts + offset(i, Rows));
    finish(sums);
  }

  // The part of the scores that at most two panels give, from `First` on.
  template <int First>
  __device__ __forceinline__ void score_exactly(float (&scores)[keys / 2], const Queries& queries, int warp,
                                                u32 stage) {
    constexpr int slices = key_slices - 4 * First < 8 ? key_slices - 4 * First : 8;
    SplitFloats left[slices];
#pragma unroll
    for (int i = 0; i < slices; ++i) {
      u32 words[4];
      read_slice(words, queries[First + i / 4][16 * warp], i % 4);
      left[i].set(words);
    }
    const u64 rests = tile_descriptor(prepared[stage][2]) + offset(4 * First, keys);
    multiply_exactly<keys>(scores, left, tile_descriptor(feed.key[stage][First]), rests);
  }

  // The queries are read anew for each tile. Registers that only `wgmma` reads must not outlive a trip of a loop: the
  // assembler of CUDA 13 may give them away.
  __device__ __forceinline__ void score(float (&scores)[keys / 2], const Queries& queries, int warp, u32 stage) {
    if constexpr (exact) {
      score_exactly<0>(scores, queries, warp, stage);
      if constexpr (panels > 2) {
        float more[keys / 2];
        score_exactly<2>(more, queries, warp, stage);
#pragma unroll
        for (int i = 0; i < keys / 2; ++i) scores[i] += more[i];
      }
    } else {
      const u64 left = tile_descriptor(queries[0][warp / 4 * 64]), right = tile_descriptor(feed.key[stage]);
      begin_wgmma();
#pragma unroll
      for (int i = 0; i < key_slices; ++i)
        wgmma<f32>(scores, left + offset(i, Feed::rows), right + offset(i, keys), i > 0);
      finish(scores);
    }
  }

  // Adds a tile's weighted values to the sums, after shrinking those.
  __device__ __forceinline__ void add_values(float (&sums)[width / 2], const float (&shrink)[2],
                                             const float (&weights)[keys / 2], u32 tiles) {
    SplitFloats left[keys / 8];
#pragma unroll
    for (int slice = 0; slice < keys / 8; ++slice) {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(weights[4 * slice + i % 2 * 2 + i / 2]);
      if constexpr (exact) {
        left[slice].set(words);
      } else {
        // Should this rounding lose a NaN, the sum of the weights keeps it.
#pragma unroll
        for (int i = 0; i < 4; ++i) left[slice].parts[i] = words[i] + 0x1000;
      }
    }
    const u64 values = tile_descriptor(prepared[tiles % C::stages]);
    turned_ring.wait_full(tiles);
    if constexpr (exact) {
      float terms[width / 2];
      multiply_exactly<32 * panels>(terms, left, values, tile_descriptor(prepared[tiles % C::stages][1]));
#pragma unroll
      for (int i = 0; i < width / 2; ++i) sums[i] = fmaf(sums[i], shrink[i / 2 % 2], terms[i]);
    } else {
#pragma unroll
      for (int i = 0; i < width / 2; ++i) sums[i] *= shrink[i / 2 % 2];
      pin_registers(sums);
      begin_wgmma();
#pragma unroll
      for (int i = 0; i < keys / 8; ++i) wgmma<f32>(sums, left[i].parts, values + offset(i, 32 * panels));
      finish(sums);
    }
  }

  // Writes a warp's 16 rows.
  static __device__ __forceinline__ void write_rows(const float (&sums)[width / 2], const RunningSoftmax& softmax,
                                                    float* to, i64 stride, int valid_rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
      const float inverse = quick_reciprocal(softmax.total(half));
      const auto result = [&](int i) { return is_zeroed<C>(inverse) ? 0.0f : sums[i + 2 * half] * inverse; };
#pragma unroll
      for (int n = 0; n < C::head_size; n += 8) {
        if (row < valid_rows && n + column < C::head_size)
          store<2>(to + row * stride + n + column, {result(n / 2), result(n / 2 + 1)});
      }
    }
  }

  __device__ __forceinline__ void compute(Biases<BiasT> bias, Heads<float> output, const AttentionSizes& sizes) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0);
    u32 jobs = 0, tiles = 0;
    Feed::for_each_job(sizes, [&](typename Feed::Job) {
      const auto job = feed.wait_for_job(jobs, sizes);
      const typename Feed::Keys range(job.sizes, job.row);
      const int row = job.row + 16 * warp, group_row = job.row + warp / 4 * 64;
      const int seen = group_row < sizes.queries ? job.sizes.template visible_keys<C>(group_row + 64) : range.first;
      RunningSoftmax softmax;
      float sums[width / 2] = {};
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        const u32 stage = tiles % C::stages;
        const ScoreTile tile = {job.batch, job.head, row, first};
        BiasTile<C, keys / 2> tiled;
        tiled.fetch(bias, tile, sizes);
        feed.key_ring.wait_full(tiles);
        if constexpr (exact) has_key_rests[stage].wait(tiles / C::stages & 1);
        const auto release_keys = [&] {
          __syncwarp();
          feed.key_ring.release(tiles);
          if (first + keys >= range.end) feed.query_ring.release(jobs);
        };
        if (first < seen) {
          float scores[keys / 2], shrink[2];
          const bool biased = C::key_bias && feed.biased[stage];
          score(scores, feed.query[jobs % C::query_stages], warp, stage);
          const float factor = feed.mask(scores, tile, job.sizes, tiled, stage, biased);
          release_keys();
          softmax.update(scores, factor, shrink);
          add_values(sums, shrink, scores, tiles);
        } else {
          release_keys();
          turned_ring.wait_full(tiles);
          __syncwarp();
        }
        turned_ring.release(tiles);
      }
      write_rows(sums, softmax, output.row(job.batch, job.head, row), output.row_stride, sizes.queries - row);
      ++jobs;
    });
  }
};

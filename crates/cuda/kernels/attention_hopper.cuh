// Fused attention in half types for Hopper, as a kernel of `run_attention`.
#pragma once
#include "attention_feed_hopper.cuh"

// Its members are the block's shared memory.
template <class C>
struct HalfAttention {
  using T = typename C::T;
  using BiasT = typename C::BiasT;
  using Feed = AttentionFeed<C>;
  static constexpr int rows = Feed::rows, keys = Feed::keys, width = Feed::width;
  static constexpr int supply_registers = C::groups == 2 ? 40 : 32;

  uint4 results[rows][8];
  Feed feed;

  __device__ __forceinline__ void init(AttentionMaps maps) { feed.init(maps, 4 * C::groups); }

  __device__ __forceinline__ void supply(AttentionMaps maps, Biases<BiasT> bias, const int* spans,
                                         const AttentionSizes& sizes) {
    feed.load(maps, bias, spans, sizes);
  }

  // Writes a warp's 16 rows, a panel at a time through shared memory.
  __device__ __forceinline__ void write_rows(const float (&sums)[width / 2], const float (&inverses)[2], T* to,
                                             i64 stride, int valid_rows) {
    const int lane = threadIdx.x % 32;
    if (valid_rows <= 0) return;
    const u32 kept[2] = {is_zeroed<C>(inverses[0]) - 1u, is_zeroed<C>(inverses[1]) - 1u};
    auto* staged = results + (threadIdx.x / 32 - 4) * 16;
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
  __device__ __forceinline__ void compute(Biases<BiasT> bias, Heads<T> output, const AttentionSizes& sizes) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0), group = warp / 4;
    float sums[width / 2] = {}, inverses[2] = {};
    u32 weights[keys / 16][4] = {}, jobs = 0, tiles = 0;
    T* finished = output.data;
    int finished_rows = 0;
    bool accumulate = false;
    // The groups start their products in turn, each at a barrier of its own, which keeps them out of step.
    if (C::groups > 1 && group == C::groups - 1) arrive_named(1, 256);
    Feed::for_each_job(sizes, [&](typename Feed::Job) {
      const auto job = feed.wait_for_job(jobs, sizes);
      const typename Feed::Keys range(job.sizes, job.row);
      const int row = job.row + 16 * warp;
      RunningSoftmax softmax;
#pragma unroll 1
      for (int first = range.first; first < range.end; first += keys, ++tiles) {
        const u32 stage = tiles % C::stages;
        const ScoreTile tile = {job.batch, job.head, row, first};
        BiasTile<C, keys / 2> tiled;
        tiled.fetch(bias, tile, sizes);
        float scores[keys / 2];
        feed.key_ring.wait_full(tiles);
        if (tiles > 0) feed.value_ring.wait_full(tiles - 1);
        const bool biased = C::key_bias && feed.biased[stage];
        if (C::groups > 1) sync_named(1 + group, 256);
        pin_registers(sums);
        begin_wgmma();
        start_sums(sums, weights, feed.value[(tiles - 1) % C::stages], accumulate);
        start_scores(scores, feed.query[jobs % C::query_stages][0][64 * group], feed.key[stage]);
        if (C::groups > 1) arrive_named(1 + (group + 1) % C::groups, 256);
        wait_for_wgmma<1>();
        pin_registers(sums);
        if (tiles > 0) feed.value_ring.release(tiles - 1);
        accumulate = first > range.first;
        if (!accumulate) write_rows(sums, inverses, finished, output.row_stride, finished_rows);
        wait_for_wgmma<0>();
        pin_registers(scores);
        const float factor = feed.mask(scores, tile, job.sizes, tiled, stage, biased);
        __syncwarp();
        feed.key_ring.release(tiles);
        if (first + keys >= range.end) feed.query_ring.release(jobs);
        if (row < sizes.queries) weigh(weights, sums, softmax, scores, factor, !accumulate);
      }
      inverses[0] = quick_reciprocal(softmax.total(0)), inverses[1] = quick_reciprocal(softmax.total(1));
      finished = output.row(job.batch, job.head, row), finished_rows = sizes.queries - row;
      ++jobs;
    });
    feed.value_ring.wait_full(tiles - 1);
    pin_registers(sums);
    begin_wgmma();
    start_sums(sums, weights, feed.value[(tiles - 1) % C::stages], accumulate);
    wait_for_wgmma<0>();
    pin_registers(sums);
    write_rows(sums, inverses, finished, output.row_stride, finished_rows);
  }
};

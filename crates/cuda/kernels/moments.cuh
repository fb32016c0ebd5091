// The statistics of each channel of `[batch, pixels, Channels]` over its pixels: by pieces as `Op::Moments` defines
// them, or on the way to `Op::Standardize`.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

// A thread's sums for each of `V` channels: of its pixels, of their differences from the median of three, and of the
// squares of those. That median is near enough to the mean that little cancels.
template <class T, int Channels, int V>
struct PixelSums {
  static constexpr int ahead = 8;
  float sums[3][V] = {};

  // Adds every `step`th of `count` pixels.
  INLINE void add(const T* x, u32 start, u32 step, u32 count) {
    const auto sample = [&](u32 pixel) { return load<V>(x + i64(pixel) * Channels); };
    const auto first = sample(0), middle = sample(count / 2), last = sample(count - 1);
    float median[V];
#pragma unroll
    for (int c = 0; c < V; ++c) {
      const float a = float(first.at[c]), b = float(middle.at[c]);
      median[c] = fmaxf(fminf(a, b), fminf(fmaxf(a, b), float(last.at[c])));
    }
#pragma unroll 1
    for (u32 pixel = start; pixel < count; pixel += ahead * step) {
      Vector<T, V> values[ahead];
#pragma unroll
      for (int i = 0; i < ahead; ++i) values[i] = sample(min(pixel + i * step, count - 1));
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        // Behind a branch, each load would wait for the one before.
        const bool inside = pixel + i * step < count;
#pragma unroll
        for (int c = 0; c < V; ++c) {
          const float value = inside ? float(values[i].at[c]) : 0, difference = inside ? value - median[c] : 0;
          sums[0][c] += value, sums[1][c] += difference, sums[2][c] += difference * difference;
        }
      }
    }
  }
};

// The sum of squares around the mean of `count` pixels, given their three sums.
INLINE float centred_squares(const float (&sums)[3], u32 count) {
  return op::max(sums[2] - sums[1] * (sums[1] / float(max(count, 1u))), 0.0f);
}

// A block takes one piece of `Across` vectors of `V` channels, and reads it once.
template <class T, int Channels, int V, int Across, int Threads>
struct Moments {
  static constexpr int down = Threads / Across, width = Across * V, slabs = (Channels - 1) / width + 1;

  static INLINE void run(const T* x, float* moments, u32 batch, u32 pixels, u32 pieces) {
    __shared__ float partial[Threads / 32][3][width];
    release_dependents();
    // Backwards, since the cache holds the end of what the kernel before wrote, and the one after starts at the front.
    const u32 block = gridDim.x - 1 - blockIdx.x;
    const u32 slab = block % slabs * width, piece = block / slabs % pieces, image = block / slabs / pieces;
    const u32 length = (pixels - 1) / pieces + 1, start = min(piece * length, pixels),
              count = min(length, pixels - start);
    const u32 own = threadIdx.x % Across * V;
    PixelSums<T, Channels, V> pixel_sums;
    wait_for_inputs();
    if (count > 0 && slab + own < Channels)
      pixel_sums.add(x + (i64(image) * pixels + start) * Channels + slab + own, threadIdx.x / Across, down, count);
#pragma unroll
    for (int i = 0; i < 3 * V; ++i) {
      const float sum = lane_sum<32 / Across, Across>(pixel_sums.sums[i / V][i % V]);
      if (threadIdx.x % 32 < Across) partial[threadIdx.x / 32][i / V][own + i % V] = sum;
    }
    __syncthreads();

    if (threadIdx.x >= width || slab + threadIdx.x >= Channels) return;
    float totals[3] = {};
#pragma unroll
    for (int i = 0; i < Threads / 32 * 3; ++i) totals[i % 3] += partial[i / 3][i % 3][threadIdx.x];
    const i64 plane = i64(batch) * Channels * pieces;
    moments += (i64(image) * Channels + slab + threadIdx.x) * pieces + piece;
    moments[0] = float(count);
    moments[plane] = totals[0];
    moments[2 * plane] = centred_squares(totals, count);
  }
};

// The blocks that share a slab: one, or on Hopper a `SlabCluster`.
struct SlabBlock {
  static constexpr int blocks = 1;
  static INLINE void publish() { __syncthreads(); }
  static INLINE float total(float* own) { return *own; }
  static INLINE void finish() {}
};

// A team takes one slab, which is all pixels of `Width` channels in whole groups. It reads the slab for its statistics
// and then again, from the cache, for its results.
template <class T, int Channels, int Group, int V, int Width, int Threads, class Team>
struct Standardize {
  static constexpr int across = Width / V, down = Threads / across, step = down * Team::blocks;
  static_assert(Width <= Threads);

  struct Shared {
    float partial[down][3][Width], totals[3][Width];
    float means[Width], squares[Width], centres[Width / Group], factors[Width / Group];
  };

  // Leaves each group's centre and factor in shared memory, given each thread's sums there.
  static INLINE void combine(Shared& shared, u32 pixels, float epsilon) {
    for (u32 i = threadIdx.x; i < 3 * Width; i += Threads) {
      float total = 0;
#pragma unroll 16
      for (int row = 0; row < down; ++row) total += shared.partial[row][i / Width][i % Width];
      shared.totals[i / Width][i % Width] = total;
    }
    Team::publish();
    if (threadIdx.x < Width) {
      float sums[3];
#pragma unroll
      for (int i = 0; i < 3; ++i) sums[i] = Team::total(&shared.totals[i][threadIdx.x]);
      shared.means[threadIdx.x] = sums[0] / float(pixels);
      shared.squares[threadIdx.x] = centred_squares(sums, pixels) / float(pixels);
    }
    __syncthreads();
    if (threadIdx.x < Width / Group) {
      const float *const means = shared.means + threadIdx.x * Group, *const squares =
                                                                         shared.squares + threadIdx.x * Group;
      float mean = 0, variance = 0;
      for (int c = 0; c < Group; ++c) mean += means[c];
      mean /= Group;
      for (int c = 0; c < Group; ++c) variance += squares[c] + (means[c] - mean) * (means[c] - mean);
      shared.centres[threadIdx.x] = mean;
      shared.factors[threadIdx.x] = 1 / sqrtf(variance / Group + epsilon);
    }
    __syncthreads();
  }

  template <class Epilogue>
  static INLINE void run(const T* x, u32 pixels, float epsilon, Epilogue epilogue) {
    __shared__ Shared shared;
    release_dependents();
    const u32 slab = blockIdx.x / Team::blocks, image = slab / (Channels / Width);
    const u32 row = threadIdx.x / across, own = threadIdx.x % across * V,
              channel = slab % (Channels / Width) * Width + own;
    const u32 start = row < down ? blockIdx.x % Team::blocks * down + row : pixels;
    x += i64(image) * pixels * Channels + channel;
    wait_for_inputs();
    PixelSums<T, Channels, V> pixel_sums;
    pixel_sums.add(x, start, step, pixels);
#pragma unroll
    for (int i = 0; i < 3 * V; ++i) {
      if (row < down) shared.partial[row][i / V][own + i % V] = pixel_sums.sums[i / V][i % V];
    }
    __syncthreads();
    combine(shared, pixels, epsilon);

    float centres[V], factors[V];
#pragma unroll
    for (int c = 0; c < V; ++c)
      centres[c] = shared.centres[(own + c) / Group], factors[c] = shared.factors[(own + c) / Group];
    constexpr int ahead = sizeof(Pending<Epilogue>) > 160 ? 2 : 4;
#pragma unroll 1
    for (u32 first = start; first < pixels; first += ahead * step) {
      Vector<T, V> values[ahead];
      Pending<Epilogue> pending[ahead];
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        const u32 pixel = min(first + i * step, pixels - 1);
        values[i] = load<V>(x + i64(pixel) * Channels);
        pending[i].start(epilogue, i64(image) * pixels + pixel, i64(channel), first + i * step < pixels);
      }
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        float results[V];
#pragma unroll
        for (int c = 0; c < V; ++c) results[c] = (float(values[i].at[c]) - centres[c]) * factors[c];
        pending[i].end(results);
      }
    }
    Team::finish();
  }
};

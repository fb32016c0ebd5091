// The statistics of each channel of `[batch, pixels, Channels]` over its pixels: by pieces as `Op::Moments` defines
// them, or on the way to `Op::Standardize`.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

// A thread's sums for each of `V` channels: of its pixels, of their differences from the median of three, and of the
// squares of those. That median is near enough to the mean that little cancels.
template <class T, int Channels, int V>
struct PixelSums {
  float median[V], sums[3][V] = {};

  // For the `count` pixels at `x`.
  INLINE void find_median(const T* x, u32 count) {
    const auto first = load<V>(x), middle = load<V>(x + i64(count / 2) * Channels),
               last = load<V>(x + i64(count - 1) * Channels);
#pragma unroll
    for (int c = 0; c < V; ++c) {
      const float a = float(first.at[c]), b = float(middle.at[c]);
      median[c] = fmaxf(fminf(a, b), fminf(fmaxf(a, b), float(last.at[c])));
    }
  }

  // Adds `read(round)` for each of `rounds`, with `Ahead` reads under way.
  template <int Ahead, class Read>
  INLINE void add(u32 rounds, Read read) {
#pragma unroll 1
    for (u32 round = 0; round < rounds; round += Ahead) {
      Vector<T, V> values[Ahead];
#pragma unroll
      for (int i = 0; i < Ahead; ++i) values[i] = read(min(round + i, rounds - 1));
#pragma unroll
      for (int i = 0; i < Ahead; ++i) {
        // Behind a branch, each load would wait for the one before.
        const bool inside = round + i < rounds;
#pragma unroll
        for (int c = 0; c < V; ++c) {
          const float value = inside ? float(values[i].at[c]) : 0, difference = inside ? value - median[c] : 0;
          sums[0][c] += value, sums[1][c] += difference, sums[2][c] += difference * difference;
        }
      }
    }
  }
};

// How many of `count` pixels a thread has that takes every `step`th from `start`.
INLINE u32 rounds_of(u32 start, u32 step, u32 count) { return start < count ? (count - 1 - start) / step + 1 : 0; }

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
    if (count > 0 && slab + own < Channels) {
      const u32 row = threadIdx.x / Across;
      x += (i64(image) * pixels + start) * Channels + slab + own;
      pixel_sums.find_median(x, count);
      pixel_sums.template add<8>(rounds_of(row, down, count),
                                 [&](u32 round) { return load<V>(x + i64(row + round * down) * Channels); });
    }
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

// A team takes one slab, which is all pixels of `Width` channels in whole groups. A thread keeps its first `Held`
// vectors in shared memory between the statistics and the results, and reads any others twice.
template <class T, int Channels, int Group, int Width, int Threads, int Held, class Team>
struct Standardize {
  static constexpr int V = 16 / sizeof(T), across = Width / V, down = Threads / across, step = down * Team::blocks;
  static_assert(Width <= Threads);

  struct Shared {
    Vector<T, V> held[Held][Threads];
    float partial[down][3][Width], totals[3][Width];
    float means[Width], squares[Width], centres[Width], factors[Width];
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
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    release_dependents();
    const u32 slab = blockIdx.x / Team::blocks, image = slab / (Channels / Width);
    const u32 row = threadIdx.x / across, own = threadIdx.x % across * V,
              channel = slab % (Channels / Width) * Width + own;
    const u32 start = row < down ? blockIdx.x % Team::blocks * down + row : pixels;
    const u32 rounds = rounds_of(start, step, pixels);
    x += i64(image) * pixels * Channels + channel;
    const auto find = [&](u32 round) { return x + i64(start + round * step) * Channels; };
    const auto read = [&](u32 round) {
      return pixels <= Held * step || round < Held ? load<V>(shared.held[round][threadIdx.x].at) : load<V>(find(round));
    };
    wait_for_inputs();
#pragma unroll
    for (int round = 0; round < Held; ++round) {
      if (round < rounds) copy_async(&shared.held[round][threadIdx.x], find(round));
    }
    commit_copies();
    PixelSums<T, Channels, V> pixel_sums;
    pixel_sums.find_median(x, pixels);
    wait_for_copies<0>();
    pixel_sums.template add<3>(rounds, read);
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
    constexpr int ahead = sizeof(Pending<Epilogue>) > 160 ? 2 : 3;
#pragma unroll 1
    for (u32 first = 0; first < rounds; first += ahead) {
      Vector<T, V> values[ahead];
      Pending<Epilogue> pending[ahead];
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        const u32 round = min(first + i, rounds - 1);
        values[i] = read(round);
        pending[i].start(epilogue, i64(image) * pixels + start + round * step, i64(channel), first + i < rounds);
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

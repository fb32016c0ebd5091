// The statistics of each channel of `[batch, pixels, Channels]` over pieces of its pixels, as `Op::Moments` defines
// them.
#pragma once
#include "reduce.cuh"

// A block takes one piece of `Across` vectors of `V` channels, and reads it once. Squares are taken around the median
// of three of the piece's pixels, which is near enough to its mean that little cancels.
template <class T, int Channels, int V, int Across, int Threads>
struct Moments {
  static constexpr int down = Threads / Across, width = Across * V, slabs = (Channels - 1) / width + 1;
  static constexpr int ahead = 8;

  // For each channel: the sum, and those of the differences from the median and of their squares.
  using Sums = float[3][V];

  static INLINE void add_pixels(Sums& sums, const T* x, u32 count) {
    const auto sample = [&](u32 pixel) { return load<V>(x + i64(pixel) * Channels); };
    const auto first = sample(0), middle = sample(count / 2), last = sample(count - 1);
    float median[V];
#pragma unroll
    for (int c = 0; c < V; ++c) {
      const float a = float(first.at[c]), b = float(middle.at[c]);
      median[c] = fmaxf(fminf(a, b), fminf(fmaxf(a, b), float(last.at[c])));
    }
#pragma unroll 1
    for (u32 pixel = threadIdx.x / Across; pixel < count; pixel += ahead * down) {
      Vector<T, V> values[ahead];
#pragma unroll
      for (int i = 0; i < ahead; ++i) values[i] = sample(min(pixel + i * down, count - 1));
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        // Behind a branch, each load would wait for the one before.
        const bool inside = pixel + i * down < count;
#pragma unroll
        for (int c = 0; c < V; ++c) {
          const float value = inside ? float(values[i].at[c]) : 0, difference = inside ? value - median[c] : 0;
          sums[0][c] += value, sums[1][c] += difference, sums[2][c] += difference * difference;
        }
      }
    }
  }

  static INLINE void run(const T* x, float* moments, u32 batch, u32 pixels, u32 pieces) {
    __shared__ float partial[Threads / 32][3][width];
    release_dependents();
    // Backwards, since the cache holds the end of what the kernel before wrote, and the one after starts at the front.
    const u32 block = gridDim.x - 1 - blockIdx.x;
    const u32 slab = block % slabs * width, piece = block / slabs % pieces, image = block / slabs / pieces;
    const u32 length = (pixels - 1) / pieces + 1, start = min(piece * length, pixels),
              count = min(length, pixels - start);
    const u32 own = threadIdx.x % Across * V;
    Sums sums = {};
    wait_for_inputs();
    if (count > 0 && slab + own < Channels)
      add_pixels(sums, x + (i64(image) * pixels + start) * Channels + slab + own, count);
#pragma unroll
    for (int i = 0; i < 3 * V; ++i) {
      const float sum = lane_sum<32 / Across, Across>(sums[i / V][i % V]);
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
    moments[2 * plane] = op::max(totals[2] - totals[1] * (totals[1] / float(max(count, 1u))), 0.0f);
  }
};

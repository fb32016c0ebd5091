// Combines one value from each of the threads that share a row, always in the same order.
#pragma once
#include "math.cuh"

// Shuffles take no type narrower than an int, which the plus widens.
template <class T>
INLINE T from_lane_xor(T x, int mask) {
  return T(__shfl_xor_sync(~0u, +x, mask));
}

// Gives `Lanes` lanes of a warp, whose numbers lie `Apart`, the combination of their values. Both are powers of two.
template <int Lanes, int Apart = 1, class T, class Combine>
INLINE T across_lanes(T x, Combine combine) {
#pragma unroll
  for (int mask = Apart; mask < Lanes * Apart && mask < 32; mask *= 2) x = combine(x, from_lane_xor(x, mask));
  return x;
}

template <int Lanes, int Apart = 1>
INLINE float lane_sum(float x) {
  return across_lanes<Lanes, Apart>(x, [](float a, float b) { return a + b; });
}

template <int Lanes>
INLINE float lane_max(float x) {
  return across_lanes<Lanes>(x, [](float a, float b) { return fmaxf(a, b); });
}

// Every thread of a block of `Threads` gets the result for its row. A row belongs to `Sharing` threads whose numbers
// lie `Apart`; both are powers of two.
template <int Threads, int Sharing, int Apart, class T, class Combine>
INLINE T reduce_row(T x, Combine combine) {
  constexpr int span = Sharing * Apart;
  x = across_lanes<Sharing, Apart>(x, combine);
  if constexpr (span > 32 && Sharing > 1) {
    constexpr int step = Apart > 32 ? Apart : 32;
    __shared__ T partial[Threads];
    __syncthreads();
    partial[threadIdx.x] = x;
    __syncthreads();
    const T* own = partial + threadIdx.x / span * span + threadIdx.x % Apart;
    x = own[0];
#pragma unroll
    for (int i = step; i < span; i += step) x = combine(x, own[i]);
  }
  return x;
}

// Combines one value from each of the threads that share a row, always in the same order.
#pragma once
#include "math.cuh"

template <class T>
INLINE T from_lane_xor(T x, int mask) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_xor_sync(~0u, i32(x), mask));
  } else {
    return __shfl_xor_sync(~0u, x, mask);
  }
}

// Every thread of a block of `Threads` gets the result for its row. A row belongs to `Sharing` threads whose numbers
// lie `Apart`; both are powers of two.
template <int Threads, int Sharing, int Apart, class T, class Combine>
INLINE T reduce_row(T x, Combine combine) {
  constexpr int span = Sharing * Apart;
#pragma unroll
  for (int mask = Apart; mask < span && mask < 32; mask *= 2) x = combine(x, from_lane_xor(x, mask));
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

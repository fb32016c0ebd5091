// Zeroes memory in which the blocks of later kernels meet.
#pragma once
#include "types.cuh"

template <int Each>
INLINE void clear_words(u64* words, i64 count) {
  release_dependents();
  const i64 first = i64(blockIdx.x) * blockDim.x * Each + threadIdx.x;
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < Each; ++i) {
    if (first + i * blockDim.x < count) words[first + i * blockDim.x] = 0;
  }
}

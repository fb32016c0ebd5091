// Zeroes memory in which the blocks of later kernels meet.
#pragma once
#include "types.cuh"

INLINE void clear_words(u64* words, i64 count) {
  release_dependents();
  const i64 word = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_inputs();
  if (word < count) words[word] = 0;
}

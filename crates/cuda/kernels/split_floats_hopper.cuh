// Splits tiles of floats for `wgmma`. A tile has rows of 128 bytes, swizzled by the tensor copy engine.
#pragma once
#include "ptx_hopper.cuh"
#include "split_floats.cuh"

// Reads the left operand of a warp, whose 16 rows start at `rows`, for one of their four slices.
__device__ __forceinline__ void read_slice(u32 (&words)[4], const void* rows, int slice) {
  const int lane = threadIdx.x % 32;
  load_matrices(words, static_cast<const uint4*>(rows) + lane % 16 * 8 + ((2 * slice + lane / 16) ^ lane % 8));
}

__device__ __forceinline__ uint4 tf32_rests(uint4 x) {
  return {tf32_rest(x.x), tf32_rest(x.y), tf32_rest(x.z), tf32_rest(x.w)};
}

// The share of `thread` among `Threads` in writing the rests of a right operand.
template <int Bytes, int Threads, int AtOnce = 4>
__device__ __forceinline__ void write_rests(void* rests, const void* tile, int thread) {
  constexpr int count = Bytes / 16;
  const uint4* from = static_cast<const uint4*>(tile) + thread;
  uint4* to = static_cast<uint4*>(rests) + thread;
  const auto is_inside = [&](int at) { return at + Threads <= count || (at < count && at + thread < count); };
#pragma unroll
  for (int first = 0; first < count; first += AtOnce * Threads) {
    uint4 chunks[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (is_inside(first + i * Threads)) chunks[i] = from[first + i * Threads];
    }
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (is_inside(first + i * Threads)) to[first + i * Threads] = tf32_rests(chunks[i]);
    }
  }
}

// Arrives once for a warp whose stores to shared memory `wgmma` will read.
__device__ __forceinline__ void publish(Barrier& written) {
  fence_async_reads();
  __syncwarp();
  if (threadIdx.x % 32 == 0) written.arrive();
}

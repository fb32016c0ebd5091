// The least or greatest of 0 and the floats that a kernel's threads see. On either side of 0, floats are ordered as
// their bits are, so an integer atomic finds it, with the same result in any order. The result must start as 0.
#pragma once
#include "math.cuh"

template <bool Greatest>
struct Extreme {
  f32* const result;
  f32 own = 0;

  template <int N>
  INLINE void see(const f32 (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) own = Greatest ? op::max(own, values[i]) : op::min(own, values[i]);
  }

  INLINE ~Extreme() {
    const u32 magnitude = __reduce_max_sync(~0u, __float_as_uint(own) & 0x7fffffff);
    if (threadIdx.x % 32 != 0 || magnitude == 0) return;
    u32* const word = reinterpret_cast<u32*>(result);
    const u32 bits = Greatest ? magnitude : magnitude | 0x80000000;
    // Atomics on one word queue up, so in a large grid it pays to look first. A stale value only costs an atomic.
    if (gridDim.x <= 256 || bits > *word) atomicMax(word, bits);
  }
};

// Shows `count` floats to the extremes. Each thread takes `Runs` vectors.
template <int Runs, class... Extremes>
INLINE void find_extremes(const f32* x, i64 count, Extremes*... extremes) {
  release_dependents();
  wait_for_inputs();
  Vector<f32, 4> runs[Runs];
#pragma unroll
  for (int i = 0; i < Runs; ++i) {
    const i64 at = ((i64(blockIdx.x) * Runs + i) * blockDim.x + threadIdx.x) * 4;
    runs[i] = at + 4 <= count ? load<4>(x + at) : Vector<f32, 4>{};
  }
  if (blockIdx.x == 0 && threadIdx.x < count % 4) (extremes->see({x[count - 1 - threadIdx.x]}), ...);
#pragma unroll
  for (int i = 0; i < Runs; ++i) (extremes->see(runs[i].at), ...);
}

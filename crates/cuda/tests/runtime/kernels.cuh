// Small kernels for programs that are written by hand. Each test's source is this file and one entry point.
#include "types.cuh"

__device__ int position() {
  release_dependents();
  wait_for_inputs();
  return blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ void add(const f32* a, const f32* b, f32* sum, int count) {
  int i = position();
  if (i < count) sum[i] = a[i] + b[i];
}

// Needs 16-byte alignment, and can't work in place.
__device__ void reverse_fours(const f32* from, f32* to, int count) {
  int i = 4 * position();
  if (i < count) store(to + count - 4 - i, load<4>(from + i));
}

__device__ void refuse_negatives(const f32* from, f32* to, int count, u32* fault) {
  int i = position();
  if (i >= count) return;
  if (from[i] < 0) *fault = 1;
  to[i] = from[i];
}

// The coordinates of a bit mask's true elements.
#pragma once
#include "scan.cuh"

// A thread has one word of the mask. The block lists its true bits in shared memory, so that neighbouring threads
// write neighbouring coordinates whatever the density. `ends` holds the running count of each block.
template <int Threads, class Position, int Rank>
INLINE void write_coordinates(const u32* words, const i64* ends, i64* coordinates, i64 count,
                              const Position (&shape)[Rank]) {
  __shared__ u16 bits[Threads * 32];
  release_dependents();
  wait_for_inputs();
  u32 word = words[i64(blockIdx.x) * Threads + threadIdx.x];
  const i64 start = blockIdx.x == 0 ? 0 : ends[blockIdx.x - 1];
  const int found = ends[blockIdx.x] - start;
  if (found == 0) return;

  int slot = exclusive_prefix<Threads>(__popc(word), 0, [](int a, int b) { return a + b; });
  for (; word != 0; word &= word - 1) bits[slot++] = threadIdx.x * 32 + __ffs(word) - 1;
  __syncthreads();

  for (int i = threadIdx.x; i < found; i += Threads) {
    Position rest = Position(blockIdx.x) * (Threads * 32) + bits[i];
#pragma unroll
    for (int axis = Rank - 1; axis > 0; --axis) {
      coordinates[axis * count + start + i] = rest % shape[axis];
      rest /= shape[axis];
    }
    coordinates[start + i] = rest;
  }
}

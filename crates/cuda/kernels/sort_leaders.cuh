// The start of each row's sorted order. A block finds, byte by byte, the entry that the leaders end with, and sorts
// only those. No two entries are equal, so the order in which it gathers them doesn't matter.
#pragma once
#include "scan.cuh"
#include "sort.cuh"

// `Run` is a power of two from `count` up to twice `Threads`. `key(row, column)` gives the keys.
template <int Threads, int Run, class KeyAt>
INLINE void sort_leaders(i64* to, u32 columns, u32 count, KeyAt key) {
  static_assert(Threads >= 256);
  __shared__ Entry<u32> entries[2 * Threads];
  __shared__ u32 tallies[256], chosen, passed, gathered;
  __shared__ bool is_found;
  release_dependents();
  const i64 row = blockIdx.x;
  const auto bits = [&](u32 column) { return u64(key(row, column)) << 32 | column; };
  wait_for_inputs();

  // The last leader starts with `prefix`, and is the `rank`th of those that do.
  u64 prefix = 0;
  int shift = 64;
  for (u32 rank = count;;) {
    shift -= 8;
    if (threadIdx.x < 256) tallies[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (u32 column = threadIdx.x; column < columns; column += Threads) {
      const u64 start = bits(column) >> shift;
      if (start >> 8 == prefix) atomicAdd(&tallies[start % 256], 1u);
    }
    __syncthreads();
    const u32 own = threadIdx.x < 256 ? tallies[threadIdx.x] : 0;
    const u32 before = exclusive_prefix<Threads>(own, 0u, [](u32 a, u32 b) { return a + b; });
    if (before < rank && rank <= before + own) {
      chosen = threadIdx.x, passed = before, gathered = 0, is_found = rank == before + own;
    }
    __syncthreads();
    prefix = prefix << 8 | chosen, rank -= passed;
    if (is_found) break;
  }

  for (u32 slot = count + threadIdx.x; slot < 2 * Threads; slot += Threads) entries[slot] = {~0u, ~0u};
#pragma unroll 4
  for (u32 column = threadIdx.x; column < columns; column += Threads) {
    const u64 entry = bits(column);
    if (entry >> shift <= prefix) entries[atomicAdd(&gathered, 1u)] = bit_cast<Entry<u32>>(entry);
  }
  sort_shared<Run>(entries);
  for (u32 slot = threadIdx.x; slot < count; slot += Threads) put(to + row * count + slot, entries[slot]);
}

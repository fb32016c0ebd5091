// Running sums and products along rows, combined in the same order on every run.
#pragma once
#include "math.cuh"

constexpr int kScanItems = 8;

template <class T>
INLINE T from_lane_below(T x, int distance, int width) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_up_sync(~0u, i32(x), distance, width));
  } else {
    return __shfl_up_sync(~0u, x, distance, width);
  }
}

// Combines the `x` of the earlier threads in a group of `Sharing`: a part of a warp, or the whole block.
template <int Sharing, class T, class Combine>
INLINE T exclusive_prefix(T x, T identity, Combine combine) {
  constexpr int width = Sharing < 32 ? Sharing : 32;
  const int lane = threadIdx.x % width;
#pragma unroll
  for (int distance = 1; distance < width; distance *= 2) {
    const T below = from_lane_below(x, distance, width);
    if (lane >= distance) x = combine(below, x);
  }
  const T below = from_lane_below(x, 1, width), in_warp = lane == 0 ? identity : below;
  if constexpr (Sharing > 32) {
    __shared__ T totals[32];
    if (lane == 31) totals[threadIdx.x / 32] = x;
    __syncthreads();
    const T earlier_warps = exclusive_prefix<32>(lane < Sharing / 32 ? totals[lane] : identity, identity, combine);
    return combine(T(__shfl_sync(~0u, +earlier_warps, threadIdx.x / 32)), in_warp);
  } else {
    return in_warp;
  }
}

// Rows are cut into tiles, each scanned by `Sharing` threads, whose accesses are `Lanes` elements wide. `TotalsOnly`
// stores just each tile's total. `ends` is null, or else the running totals of the tiles along each row.
template <int Threads, int Sharing, int Lanes, bool TotalsOnly, class T, class Combine>
INLINE void scan_tiles(const T* from, T* to, const T* ends, i64 rows, i64 columns, i64 tiles_per_row, T identity,
                       Combine combine) {
  release_dependents();
  const i64 tile = i64(blockIdx.x) * (Threads / Sharing) + threadIdx.x / Sharing;
  const i64 row = tile / tiles_per_row, tile_in_row = tile % tiles_per_row;
  const i64 column = (tile_in_row * Sharing + threadIdx.x % Sharing) * kScanItems, start = row * columns + column;
  const i64 count = row < rows ? columns - column : 0;
  wait_for_inputs();

  T running[kScanItems], total = identity;
#pragma unroll
  for (int i = 0; i < kScanItems; i += Lanes) {
    Vector<T, Lanes> items = {};
    if (i < count) items = load<Lanes>(from + start + i);
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      running[i + lane] = total = combine(total, i < count ? items.at[lane] : identity);
    }
  }
  T before = exclusive_prefix<Sharing>(total, identity, combine);
  if constexpr (TotalsOnly) {
    if (row < rows && threadIdx.x % Sharing == Sharing - 1) to[tile] = combine(before, total);
  } else {
    if (ends && row < rows && tile_in_row > 0) before = combine(ends[tile - 1], before);
#pragma unroll
    for (int i = 0; i < kScanItems; i += Lanes) {
      Vector<T, Lanes> items;
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) items.at[lane] = combine(before, running[i + lane]);
      if (i < count) store(to + start + i, items);
    }
  }
}

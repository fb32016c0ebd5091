// Combines weighted pixels, as `Expr::blend` defines it. Most taps of a small region are absent, and are skipped.
#pragma once
#include "convert.cuh"

// The taps `[regions, bins, count]` along one axis.
template <class Weight>
struct Taps {
  const i64* indices;
  const Weight* weights;
  i64 bins, count;
};

// A thread combines `Lanes` channels of one bin.
template <int Lanes, class Position, class T, class Weight, class Combine>
INLINE void blend_bins(const T* image, Weight* sums, Taps<Weight> rows, Taps<Weight> columns, Position regions,
                       Position width, Position channels, Weight identity, Combine combine) {
  release_dependents();
  const Position first = (Position(blockIdx.x) * blockDim.x + threadIdx.x) * Lanes, bin = first / channels;
  const Position strip = bin / Position(columns.bins), region = strip / Position(rows.bins);
  const i64 down = strip * rows.count, across = (region * columns.bins + bin % Position(columns.bins)) * columns.count;
  wait_for_inputs();
  if (region >= regions) return;

  const Weight* weights = columns.weights + across;
  int used = columns.count;
  while (used > 0 && weights[used - 1] < 0) --used;
  Weight sum[Lanes];
  for (Weight& lane : sum) lane = identity;
  for (int i = 0; i < rows.count; ++i) {
    const Weight row_weight = rows.weights[down + i];
    if (row_weight < 0) continue;
    const T* row = image + rows.indices[down + i] * width * channels + first % channels;
#pragma unroll 4
    for (int j = 0; j < used; ++j) {
      const Vector<T, Lanes> pixel = load<Lanes>(row + Position(columns.indices[across + j]) * channels);
      const Weight weight = row_weight * weights[j];
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) {
        if (weights[j] >= 0) sum[lane] = combine(sum[lane], weight == 0 ? Weight(0) : weight * Weight(pixel.at[lane]));
      }
    }
  }
  store_as(sums + first, sum);
}

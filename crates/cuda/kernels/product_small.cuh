// Batches of small products, of any sizes and alignment. Epilogues (see product.cuh) get one column at a time.
#pragma once
#include "convert.cuh"

// A block makes a square of results, one for each thread, and goes through k in stages.
constexpr int small_side = 16, small_depth = 128, small_threads = small_side * small_side;

// The rows of `a` or the columns of `b`, each of which is a line along k. `Dense` says that a line's elements are
// neighbours, and lines `leading` apart; otherwise it is the other way round.
template <class T, bool Dense>
struct SmallOperand {
  static constexpr int loads = small_side * small_depth / small_threads;
  // The padding spreads the lines over the banks.
  using Stage = Vector<float, 4>[small_side][small_depth / 4 + 1];
  const T* data;
  i64 leading, batch_stride;
  int lines;
  float held[loads];

  static __device__ __forceinline__ int line(int load) {
    return Dense ? (load * small_threads + threadIdx.x) / small_depth : threadIdx.x % small_side;
  }

  static __device__ __forceinline__ int step(int load) {
    return Dense ? threadIdx.x % small_depth : load * small_side + threadIdx.x / small_side;
  }

  __device__ __forceinline__ void fetch(int batch, int first_line, int first_step, int k) {
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int across = first_line + line(i), along = first_step + step(i);
      const i64 at = batch * batch_stride + (Dense ? across * leading + along : along * leading + across);
      held[i] = across < lines && along < k ? float(data[at]) : 0.0f;
    }
  }

  __device__ __forceinline__ void put(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < loads; ++i) stage[line(i)][step(i) / 4].at[step(i) % 4] = held[i];
  }
};

template <class A, class B, class Epilogue>
__device__ __forceinline__ void small_product(A a, B b, int k, Epilogue epilogue) {
  __shared__ typename A::Stage rows, columns;
  const u32 down = (a.lines + small_side - 1) / small_side, across = (b.lines + small_side - 1) / small_side;
  const int left = blockIdx.x % across * small_side, top = blockIdx.x / across % down * small_side;
  const int batch = blockIdx.x / across / down, row = threadIdx.x / small_side, column = threadIdx.x % small_side;
  const auto fetch = [&](int first) {
    a.fetch(batch, top, first, k);
    b.fetch(batch, left, first, k);
  };
  release_dependents();
  wait_for_inputs();
  fetch(0);
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < k; first += small_depth) {
    a.put(rows);
    b.put(columns);
    __syncthreads();
    fetch(first + small_depth);
#pragma unroll 8
    for (int i = 0; i < small_depth / 4; ++i) {
      const Vector<float, 4> x = rows[row][i], y = columns[column][i];
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] = fmaf(x.at[e], y.at[e], sums[e]);
    }
    __syncthreads();
  }
  if (top + row < a.lines && left + column < b.lines) {
    const float sum[1] = {(sums[0] + sums[1]) + (sums[2] + sums[3])};
    epilogue(batch * a.lines + top + row, left + column)(sum);
  }
}

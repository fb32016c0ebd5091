// The product of one row with a matrix, at the speed of memory. Epilogues (see product.cuh) get one column at a time.
#pragma once
#include "product.cuh"
#include "reduce.cuh"

// out[n] = x[k] * matrix[n, k]^T. `Lanes` threads share a row of the matrix, each with `Loads` loads of V elements in
// flight. V divides k and the stride.
template <class T, int V, int Threads, int Lanes, int Loads, class Epilogue>
__device__ __forceinline__ void gemv_rows(const T* x, const T* matrix, i64 stride, int n, int k, Epilogue epilogue) {
  release_dependents();
  const int lane = threadIdx.x % Lanes, column = blockIdx.x * (Threads / Lanes) + threadIdx.x / Lanes;
  const T* row = matrix + min(column, n - 1) * stride;
  Vector<T, V> weights[Loads];
  const auto fetch = [&](int i, u32 at) {
    if (at >= k) return;
    if constexpr (sizeof(T) * V == 16) {
      weights[i] = bit_cast<Vector<T, V>>(load_early(row + at));
    } else {
      weights[i] = load<V>(row + at);
    }
  };
#pragma unroll
  for (int i = 0; i < Loads; ++i) fetch(i, (i * Lanes + lane) * V);
  wait_for_inputs();
  Pending<Epilogue> pending;
  pending.template start<1>(epilogue, 0, column, 1, n);

  float sum[1] = {};
#pragma unroll 1
  for (u32 first = lane * V; first < k; first += Loads * Lanes * V) {
    Vector<T, V> values[Loads];
#pragma unroll
    for (int i = 0; i < Loads; ++i) values[i] = load<V>(x + min(first + i * Lanes * V, u32(k - V)));
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      float part = 0;
#pragma unroll
      for (int e = 0; e < V; ++e) part = fmaf(float(weights[i].at[e]), float(values[i].at[e]), part);
      if (first + i * Lanes * V < k) sum[0] += part;
      fetch(i, first + (Loads + i) * Lanes * V);
    }
  }

  sum[0] = reduce_row<Threads, Lanes, 1>(sum[0], [](float a, float b) { return a + b; });
  if (lane == 0) pending.end(sum);
}

// out[n] = x[k] * matrix[k, n]. A block takes `Lanes` times V columns, and divides k among the rest of its threads. V
// divides n and the stride.
template <class T, int V, int Threads, int Lanes, int Loads, class Epilogue>
__device__ __forceinline__ void gemv_columns(const T* x, const T* matrix, i64 stride, int n, int k, Epilogue epilogue) {
  static_assert(Lanes <= 32 && Lanes * V <= Threads);
  constexpr int height = Threads / Lanes;
  release_dependents();
  const int left = blockIdx.x * Lanes * V, lane = threadIdx.x % Lanes;
  const T* columns = matrix + min(left + lane * V, n - V);
  wait_for_inputs();

  float sums[V] = {};
#pragma unroll 1
  for (u32 first = threadIdx.x / Lanes; first < k; first += Loads * height) {
    Vector<T, V> weights[Loads];
    T values[Loads];
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      const u32 at = min(first + i * height, k - 1u);
      weights[i] = load<V>(columns + at * stride);
      values[i] = x[at];
    }
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
#pragma unroll
      for (int e = 0; e < V; ++e) {
        sums[e] = first + i * height < k ? fmaf(float(weights[i].at[e]), float(values[i]), sums[e]) : sums[e];
      }
    }
  }

  __shared__ float warp_sums[Threads / 32][Lanes * V];
#pragma unroll
  for (int e = 0; e < V; ++e) {
    sums[e] = lane_sum<32 / Lanes, Lanes>(sums[e]);
    if (threadIdx.x % 32 < Lanes) warp_sums[threadIdx.x / 32][lane * V + e] = sums[e];
  }
  __syncthreads();
  if (threadIdx.x < Lanes * V && left + threadIdx.x < n) {
    float sum[1] = {};
#pragma unroll
    for (int warp = 0; warp < Threads / 32; ++warp) sum[0] += warp_sums[warp][threadIdx.x];
    epilogue(0, left + threadIdx.x)(sum);
  }
}

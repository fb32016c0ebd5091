// What the kernels for out[m, n] = a[m, k] * b[n, k]^T share.
//
// A generated epilogue finishes V neighbouring columns of a row in two steps. `epilogue(row, column)` loads what it
// needs besides the sums, and returns a function that takes the sums, computes and stores. A kernel takes the first
// step early, to hide the loads. It reads `b` before `wait_for_inputs`: if `b` is no weight, its caller waits first.
#pragma once
#include "convert.cuh"
#include "ptx_mma.cuh"
#include "split_floats.cuh"

// What products of T are summed in, and the type of `b`: bytes of either signedness are multiplied by signed ones.
template <class T, bool Bytes = sizeof(T) == 1>
struct ProductTypes {
  using Sum = float;
  using Weight = T;
};

template <class T>
struct ProductTypes<T, true> {
  using Sum = i32;
  using Weight = i8;
};

struct Corner {
  int row, column;
};

// Tiles go down a strip of 8 before they go across, so that those in flight share both operands in the cache.
__device__ __forceinline__ Corner tile_corner(u32 tile, u32 down, u32 across) {
  const u32 top = tile / (8 * across) * 8, height = min(8u, down - top), within = tile - top * across;
  return {int(top + within % height), int(within / height)};
}

// An epilogue between its two steps.
template <class Epilogue>
struct Pending {
  using Finish = decltype((*static_cast<Epilogue*>(nullptr))(0, 0));
  union {
    Finish finish;
  };
  bool inside;

  __device__ Pending() {}

  template <class Index>
  __device__ __forceinline__ void start(Epilogue& epilogue, Index row, Index column, bool is_inside) {
    inside = is_inside;
    new (&finish) Finish(epilogue(row, column));
  }

  // A place outside the output loads from the nearest one inside, which keeps the loads free of branches.
  template <int V>
  __device__ __forceinline__ void start(Epilogue& epilogue, int row, int column, int m, int n) {
    start(epilogue, min(row, m - 1), min(column, n - V), row < m && column < n);
  }

  template <class Sum, int V>
  __device__ __forceinline__ void end(const Sum (&sums)[V]) {
    if (inside) finish(sums);
  }
};

// The SiLU of one product times another.
__device__ __forceinline__ float gated(float gate, float other) { return gate * quick::sigmoid(gate) * other; }

template <int V>
__device__ __forceinline__ void apply_gate(float (&gate)[V], const float (&other)[V]) {
#pragma unroll
  for (int i = 0; i < V; ++i) gate[i] = gated(gate[i], other[i]);
}

// Unless an operand of `mma` is to stay `Exact`, its floats are rounded to TF32.
template <class T, bool Exact>
__device__ __forceinline__ void round_operand(u32 (&words)[4]) {
  if constexpr (same_type<T, f32> && !Exact) {
#pragma unroll
    for (u32& word : words) word = round_to_tf32(__uint_as_float(word));
  }
}

// As `mma`. If `Exact`, the result is the `corrected` sums.
template <class T, bool Exact, class Sum>
__device__ __forceinline__ void add_product(Sum (&sums)[4], Sum (&corrections)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (Exact) {
    SplitFloats left;
    left.set(a);
    float terms[4] = {};
    mma<T>(terms, left.parts, b0, b1);
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[e] += terms[e];
    mma<T>(corrections, left.rests, b0, b1);
    mma<T>(corrections, left.parts, tf32_rest(b0), tf32_rest(b1));
  } else {
    mma<T>(sums, a, b0, b1);
  }
}

// Runs an epilogue over `count` sums, in rows of n, that another kernel has stored.
template <int V, int Runs, class Index, class Sum, class Epilogue>
__device__ __forceinline__ void finish_sums(const Sum* sums, Index count, Index n, Epilogue epilogue) {
  release_dependents();
  wait_for_inputs();
  Pending<Epilogue> pending[Runs];
  Vector<Sum, V> values[Runs];
#pragma unroll
  for (int i = 0; i < Runs; ++i) {
    const Index wanted = ((Index(blockIdx.x) * Runs + i) * blockDim.x + threadIdx.x) * V;
    const Index at = wanted < count ? wanted : 0;
    values[i] = load<V>(sums + at);
    pending[i].start(epilogue, at / n, at % n, wanted < count);
  }
#pragma unroll
  for (int i = 0; i < Runs; ++i) pending[i].end(values[i].at);
}

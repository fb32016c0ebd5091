// Recurrent layers. A block takes one sequence of one layer through all its steps, with the hidden state in shared
// memory and the weights coming from the second-level cache.
#pragma once
#include "math.cuh"

// An operand `[layers, steps, batch, hidden]` with any strides.
template <class T>
struct CellOperand {
  const T* data;
  i64 strides[4];

  INLINE T operator()(const i64 (&at)[4]) const {
    return data[at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3]];
  }
};

// `initial` is `[States, layers, batch, Hidden]`, `weights` `[layers, Hidden, Products, Hidden]` and `result`
// `[States, layers, steps, batch, Hidden]`. `formula(values, at)` turns the states at the front of `values`, which the
// products follow, into the next ones.
template <int States, int Products, int Hidden, int Threads, class T, class Formula>
INLINE void run_cell(T* result, const T* initial, const T* weights, i64 layers, i64 steps, i64 batch, Formula formula) {
  constexpr int width = Products * Hidden, owned = (Hidden + Threads - 1) / Threads;
  T* const hidden = reinterpret_cast<T*>(dynamic_shared());
  T* const products = hidden + Hidden;
  const i64 layer = blockIdx.x / batch, sequence = blockIdx.x % batch;
  release_dependents();
  wait_for_inputs();

  T values[owned][States + Products];
  const auto for_each_unit = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < owned; ++i) {
      const int unit = i * Threads + threadIdx.x;
      if (unit < Hidden) visit(unit, values[i]);
    }
    __syncthreads();
  };
  for_each_unit([&](int unit, T(&own)[States + Products]) {
    for (int s = 0; s < States; ++s) own[s] = initial[((s * layers + layer) * batch + sequence) * Hidden + unit];
    hidden[unit] = own[0];
  });
  for (i64 step = 0; step < steps; ++step) {
    for (int column = threadIdx.x; column < width; column += Threads) {
      const T* const weight = weights + layer * Hidden * width + column;
      T sum = 0;
#pragma unroll 16
      for (int k = 0; k < Hidden; ++k) sum += hidden[k] * weight[k * width];
      products[column] = sum;
    }
    __syncthreads();
    for_each_unit([&](int unit, T(&own)[States + Products]) {
      for (int p = 0; p < Products; ++p) own[States + p] = products[p * Hidden + unit];
      const i64 at[4] = {layer, step, sequence, unit};
      formula(own, at);
      for (int s = 0; s < States; ++s) {
        result[(((s * layers + layer) * steps + step) * batch + sequence) * Hidden + unit] = own[s];
      }
      hidden[unit] = own[0];
    });
  }
}

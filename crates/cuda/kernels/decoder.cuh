// What the decoders' kernels share.
//
// A generated reader gives V neighbouring elements of a row of an operand, in three steps: `reader(row, column)` loads
// weights and may precede `wait_for_inputs`, a call of its result loads the rest, and a call of that computes a
// `Vector`.
#pragma once
#include "convert.cuh"
#include "ptx_decoder.cuh"
#include "reduce.cuh"

// A step of a reader, kept for later. Unlike a lambda, it can be an array's element.
template <class Step>
struct Kept {
  union {
    Step step;
  };

  __device__ Kept() {}
  INLINE void keep(Step value) { new (&step) Step(value); }
};

// Brings the vector that `Lanes` neighbouring lanes hold to length 1. Lanes that are not `inside` hold none of it.
template <int Lanes, int N>
INLINE void normalize(float (&values)[N], bool inside = true) {
  static_assert(Lanes <= 32);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) squares = fmaf(values[i], values[i], squares);
  squares = lane_sum<Lanes>(inside ? squares : 0);
  const float inverse = squares == 0 ? 0 : rsqrtf(squares);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= inverse;
}

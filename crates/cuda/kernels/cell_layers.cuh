// What the kernels of recurrent layers share: where their tensors lie.
//
// A unit's values are its states, products and operands. The generated `fetch(values, at)` loads the operands, and
// `formula(values)` replaces the states by the next ones.
#pragma once
#include "math.cuh"

// An operand `[steps, batch, layers, hidden]` with any strides.
template <class T>
struct CellOperand {
  const T* data;
  i64 strides[4];

  INLINE T operator()(const i64 (&at)[4]) const {
    return data[at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3]];
  }
};

template <class T, int States, int Products, int Operands, int Hidden>
struct CellLayers {
  using Element = T;
  static constexpr int kStates = States, kProducts = Products, kValues = States + Products + Operands;
  static constexpr int kHidden = Hidden, kPitch = (Hidden + 3) / 4 * 4;

  // `result` is `[States, steps, batch, layers, Hidden]`, `initial` `[States, layers, batch, Hidden]` and `weights`
  // `[layers, Products, Hidden, kPitch]`. `backwards` has a bit for each layer.
  T* result;
  const T *initial, *weights;
  i64 steps, batch, layers;
  u32 backwards;
  bool are_weights_constant;

  // The place in the sequences that a layer's step takes.
  INLINE i64 time(i64 layer, i64 step) const { return backwards >> layer & 1 ? steps - 1 - step : step; }

  INLINE T* result_row(int state, i64 time, i64 sequence, i64 layer) const {
    return result + (((state * steps + time) * batch + sequence) * layers + layer) * Hidden;
  }

  INLINE const T* initial_row(int state, i64 sequence, i64 layer) const {
    return initial + ((state * layers + layer) * batch + sequence) * Hidden;
  }

  // Units past the end repeat the last one.
  INLINE const T* weight_row(i64 layer, int product, int unit) const {
    return weights + ((layer * Products + product) * Hidden + min(unit, Hidden - 1)) * kPitch;
  }
};

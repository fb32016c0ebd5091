// True float32 products on tensor cores, which see only the TF32 part of a float.
//
// Each operand is a TF32 part and a rest, and the two products of a part with a rest correct that of the parts. Tensor
// cores round their sums towards zero, a bias that would grow layer by layer. So chains of the parts' products are kept
// short and summed outside them, and both splits lean the other way.
#pragma once
#include "types.cuh"

inline constexpr u32 TF32_BITS = 0xffffe000;

// The share of a float that is added to it before it is cut to TF32. With this one, products of normally distributed
// operands show no bias on an H100.
inline constexpr float TF32_LEAN = 0x1.8p-12f;

// The parts of a left operand are rounded, so that the product of the two rests, which is left out, has either sign.
__device__ __forceinline__ void split_float(u32 word, u32& part, u32& rest) {
  const float value = __uint_as_float(word);
  // An addition that rounds towards zero keeps the largest floats finite.
  part = __float_as_uint(__fmaf_rz(value, TF32_LEAN, value)) & TF32_BITS;
  rest = __float_as_uint(value - __uint_as_float(part));
}

// A thread's share of the left operand of `mma` or `wgmma`.
struct SplitFloats {
  u32 parts[4], rests[4];

  __device__ __forceinline__ void set(const u32 (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_float(words[i], parts[i], rests[i]);
  }
};

// The right operand is its own part, as the tensor cores cut it. Its rest is rounded away from zero, where that can't
// overflow.
__device__ __forceinline__ u32 tf32_rest(u32 word) {
  const float value = __uint_as_float(word);
  return __float_as_uint(value - __uint_as_float(word & TF32_BITS)) + (fabsf(value) < 0x1p127f ? ~TF32_BITS : 0);
}

// An infinite operand makes the correction NaN, and leaves the right answer in the sum of the parts.
__device__ __forceinline__ float corrected(float sum, float correction) {
  return fabsf(sum) <= 3.4028235e38f ? sum + correction : sum;
}

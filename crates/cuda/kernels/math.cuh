// The elementwise operations of the graph, as generated kernels call them. `Unary` and `Binary` in the `ir` crate
// define what each means; integers wrap around, so their arithmetic is done unsigned.
#pragma once
#include "types.cuh"

#define INLINE __device__ __forceinline__

template <class T>
inline constexpr bool is_float = same_type<T, f32> || same_type<T, f64>;
template <class T>
inline constexpr bool is_signed = T(-1) < T(0);

namespace op {

template <class T>
INLINE auto wrapping(T x) {
  if constexpr (is_float<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x);
  }
}

#define FLOAT_FUNCTION(name, function)              \
  INLINE f32 name(f32 x) { return function##f(x); } \
  INLINE f64 name(f64 x) { return ::function(x); }

FLOAT_FUNCTION(floor, floor)
FLOAT_FUNCTION(ceil, ceil)
FLOAT_FUNCTION(round, rint)
FLOAT_FUNCTION(sqrt, sqrt)
FLOAT_FUNCTION(exp, exp)
FLOAT_FUNCTION(expm1, expm1)
FLOAT_FUNCTION(log, log)
FLOAT_FUNCTION(log1p, log1p)
FLOAT_FUNCTION(erf, erf)
FLOAT_FUNCTION(sin, sin)
FLOAT_FUNCTION(cos, cos)
FLOAT_FUNCTION(tan, tan)
FLOAT_FUNCTION(asin, asin)
FLOAT_FUNCTION(acos, acos)
FLOAT_FUNCTION(atan, atan)
FLOAT_FUNCTION(sinh, sinh)
FLOAT_FUNCTION(cosh, cosh)
FLOAT_FUNCTION(tanh, tanh)
FLOAT_FUNCTION(asinh, asinh)
FLOAT_FUNCTION(acosh, acosh)
FLOAT_FUNCTION(atanh, atanh)
FLOAT_FUNCTION(abs, fabs)

template <class T>
INLINE T neg(T x) {
  return T(-wrapping(x));
}

template <class T>
INLINE T abs(T x) {
  return x < T(0) ? neg(x) : x;
}

template <class T>
INLINE T bit_not(T x) {
  return T(~x);
}
INLINE bool bit_not(bool x) { return !x; }

INLINE u32 countones(u32 x) { return __popc(x); }

// The exponent is never positive, so tiny results keep their precision.
template <class T>
INLINE T sigmoid(T x) {
  const T power = exp(-abs(x));
  return (x < T(0) ? power : T(1)) / (T(1) + power);
}

#define WRAPPING_OPERATOR(name, sign)       \
  template <class T>                        \
  INLINE T name(T a, T b) {                 \
    return T(wrapping(a) sign wrapping(b)); \
  }

WRAPPING_OPERATOR(add, +)
WRAPPING_OPERATOR(sub, -)
WRAPPING_OPERATOR(mul, *)
WRAPPING_OPERATOR(bit_and, &)
WRAPPING_OPERATOR(bit_or, |)
WRAPPING_OPERATOR(bit_xor, ^)

template <class T>
INLINE T div(T a, T b) {
  if constexpr (is_float<T>) {
    return a / b;
  } else {
    return b == T(0) ? T(0) : is_signed<T> && b == T(-1) ? neg(a) : T(a / b);
  }
}

template <class T>
INLINE T rem(T a, T b) {
  return b == T(0) || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}
INLINE f32 rem(f32 a, f32 b) { return fmodf(a, b); }
INLINE f64 rem(f64 a, f64 b) { return fmod(a, b); }

template <class T>
INLINE T pow(T base, T exponent) {
  if (exponent < T(0) && abs(base) != T(1)) return T(0);
  T power = 1;
  for (auto rest = wrapping(exponent); rest != 0; rest >>= 1, base = mul(base, base)) {
    if (rest & 1) power = mul(power, base);
  }
  return power;
}
INLINE f32 pow(f32 a, f32 b) { return powf(a, b); }
INLINE f64 pow(f64 a, f64 b) { return ::pow(a, b); }

template <class T>
INLINE T min(T a, T b) {
  return a < b || a != a ? a : b;
}
INLINE f32 min(f32 a, f32 b) { return min_or_nan(a, b); }

template <class T>
INLINE T max(T a, T b) {
  return a > b || a != a ? a : b;
}
INLINE f32 max(f32 a, f32 b) { return max_or_nan(a, b); }

template <class T>
INLINE T shiftleft(T a, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(wrapping(a) << count) : T(0);
}

template <class T>
INLINE T shiftright(T a, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(a >> count) : T(a < T(0) ? -1 : 0);
}

template <class T>
INLINE bool equal(T a, T b) {
  return a == b;
}

template <class T>
INLINE bool less(T a, T b) {
  return a < b;
}

template <class T>
INLINE bool lessorequal(T a, T b) {
  return a <= b;
}

// Has the absolute error that float32 gives to `1 + erf(x)`. The polynomial is a minimax fit of log2 of the normal
// distribution's tail on [0, 6], and falls until the tail is flushed to zero.
INLINE f32 gelu(f32 x) {
  const f32 t = fminf(fabsf(x), 14.0f);
  f32 p = fmaf(fmaf(fmaf(2.7e-5f, t, -7.14247417e-4f), t, 7.89395728e-3f), t, -5.3112696e-2f);
  p = fmaf(fmaf(fmaf(p, t, -0.459002191f), t, -1.15112473f), t, -1.00000062f);
  const f32 tail = quick_exp2(p);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// `round(x / scale)`, bounded so that with `zero` added it is a `T`, plus 1.5 * 2^23. That sum has the integer in its
// low bits. With the nearest float to 1 / scale, one correction gives the quotient of a true division.
template <class T>
INLINE f32 offset_steps(f32 x, f32 scale, f32 inverse, i32 zero) {
  constexpr i32 span = 1 << 8 * sizeof(T), least = is_signed<T> ? -span / 2 : 0;
  const f32 bounded = fminf(fmaxf(x, f32(least - zero) * scale), f32(least + span - 1 - zero) * scale);
  const f32 estimate = bounded * inverse;
  return fmaf(fmaf(-estimate, scale, bounded), inverse, estimate) + 0x1.8p23f;
}

template <class T>
INLINE T quantize(f32 x, f32 scale, f32 inverse, i32 zero) {
  return T(__float_as_uint(offset_steps<T>(x, scale, inverse, zero)) + zero);
}

// The same less `zero`, as a float.
template <class T>
INLINE f32 quantize_centred(f32 x, f32 scale, f32 inverse, i32 zero) {
  return offset_steps<T>(x, scale, inverse, zero) - 0x1.8p23f;
}

}  // namespace op

// Good to about 20 bits: for kernels whose results are all rounded to a half type.
namespace quick {

INLINE f32 exp(f32 x) { return quick_exp2(x * 1.44269504f); }

INLINE f32 expm1(f32 x) { return fabsf(x) < 0.03125f ? fmaf(fmaf(x, 1.0f / 6, 0.5f), x * x, x) : exp(x) - 1.0f; }

INLINE f32 sigmoid(f32 x) { return quick_reciprocal(1.0f + exp(-x)); }

}  // namespace quick

// Rounds down, for a numerator that may be negative and a positive divisor.
template <class T>
INLINE T floor_divide(T a, T b) {
  return a < 0 ? ~(~a / b) : a / b;
}

// An index into an axis of `size`, counted from the end if negative. One out of range reports `code` and reads element
// 0.
template <class Index>
INLINE Index checked_index(i64 index, Index size, bool is_used, u32* fault, u32 code) {
  const u64 position = index < 0 ? u64(index) + u64(size) : u64(index);
  if (position < u64(size)) return Index(position);
  if (is_used) *fault = code;
  return 0;
}

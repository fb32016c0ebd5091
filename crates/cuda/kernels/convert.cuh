// Conversions between the types that kernels compute in, and to the types that they store.
#pragma once
#include "math.cuh"

// As `Op::Cast` defines it. The GPU's conversions of a float to an integer saturate; C++ leaves that undefined.
template <class To, class From>
INLINE To convert(From x) {
  if constexpr (is_float<From> && !is_float<To> && !same_type<To, bool>) {
    if constexpr (sizeof(To) < 4) {
      return To(convert<i32>(x));
    } else if constexpr (same_type<From, f32> && same_type<To, i32>) {
      return __float2int_rz(x);
    } else {
      constexpr To most = To(is_signed<To> ? ~0ull >> (65 - 8 * sizeof(To)) : ~0ull), least = To(~most);
      return x != x ? To(0) : x >= From(most) ? most : x <= From(least) ? least : To(x);
    }
  } else {
    return To(x);
  }
}

// The float32 that rounds to a narrower float as `x` itself would: cut towards zero, its last bit set if any were lost.
template <class From>
INLINE f32 sticky(From x) {
  const f32 nearest = f32(x);
  if (f64(nearest) == f64(x) || x != x) return nearest;
  return __uint_as_float((__float_as_uint(nearest) - (op::abs(f64(nearest)) > op::abs(f64(x)))) | 1);
}

template <class Narrow>
INLINE f32 round_to(f32 x) {
  return f32(Narrow(x));
}

// The low `Bits` of `x` as an element of a type narrower than a byte, held in a `T`.
template <class T, int Bits>
INLINE T low_bits(u32 x) {
  return is_signed<T> ? T(i32(x << (32 - Bits)) >> (32 - Bits)) : T(x & ((1 << Bits) - 1));
}

// Two floats rounded to a half type. `low` lands in the lower half of the word.
template <class T>
INLINE u32 pack(float low, float high) {
  return same_type<T, f16> ? pack_f16(low, high) : pack_bf16(low, high);
}

// Rounds neighbouring values to `T` and stores them in one access.
template <class T, class From, int N>
INLINE void store_as(T* to, const From (&values)[N]) {
  if constexpr (N > 1 && (same_type<T, f16> || same_type<T, bf16>)) {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const f32 low = values[2 * i], high = values[2 * i + 1];
      pairs.at[i] = pack<T>(low, high);
    }
    store(reinterpret_cast<u32*>(to), pairs);
  } else {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; ++i) vector.at[i] = T(values[i]);
    store(to, vector);
  }
}

// Stores whole bytes of elements that are `Bits` wide.
template <int Bits, class From, int N>
INLINE void store_packed(u8* to, const From (&values)[N]) {
  Vector<u8, N * Bits / 8> bytes = {};
#pragma unroll
  for (int i = 0; i < N; ++i) bytes.at[i * Bits / 8] |= low_bits<u8, Bits>(values[i]) << (i * Bits % 8);
  store(to, bytes);
}

// The element types as they lie in memory, and vector loads and stores of them.
#pragma once
#include "ptx.cuh"

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

// The half types only store: arithmetic converts to float first.
struct f16 {
  u16 bits;
  f16() = default;
  __device__ explicit f16(float value) : bits(float_to_f16_bits(value)) {}
  __device__ explicit operator float() const { return f16_bits_to_float(bits); }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  __device__ explicit bf16(float value) : bits(float_to_bf16_bits(value)) {}
  __device__ explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <class A, class B>
inline constexpr bool same_type = false;
template <class A>
inline constexpr bool same_type<A, A> = true;

template <class To, class From>
__device__ __forceinline__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// N neighbouring elements that move in one access. Its address must be a multiple of its size, at most 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

template <int Bytes>
struct Word;
template <>
struct Word<1> {
  using type = u8;
};
template <>
struct Word<2> {
  using type = u16;
};
template <>
struct Word<4> {
  using type = u32;
};
template <>
struct Word<8> {
  using type = uint2;
};
template <>
struct Word<16> {
  using type = uint4;
};

// Going through a built-in word keeps the compiler from splitting the access.
template <int N, class T>
__device__ __forceinline__ Vector<T, N> load(const T* from) {
  using W = typename Word<sizeof(T) * N>::type;
  return bit_cast<Vector<T, N>>(*reinterpret_cast<const W*>(from));
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, Vector<T, N> vector) {
  using W = typename Word<sizeof(T) * N>::type;
  *reinterpret_cast<W*>(to) = bit_cast<W>(vector);
}

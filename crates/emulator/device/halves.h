// Conversions between float and the bits of the two half types, rounding to the nearest, ties to even.
#pragma once

namespace emulator {

inline float from_f16(unsigned short bits) {
  unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  if (rest >= 0x7c00u << 13) return __builtin_bit_cast(float, sign | rest | 0x7f800000u);
  if (rest >= 0x400u << 13) return __builtin_bit_cast(float, sign | (rest + (112u << 23)));
  return (sign ? -0x1p-24f : 0x1p-24f) * (bits & 0x3ff);
}

inline unsigned short to_f16(float value) {
  unsigned bits = __builtin_bit_cast(unsigned, value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (value != value) return 0x7fff;
  if (rest >= 0x477ff000) return sign | 0x7c00;
  // Adding a half leaves a subnormal's rounded bits at the bottom of the sum.
  if (rest < 113u << 23) return sign | (__builtin_bit_cast(unsigned, __builtin_fabsf(value) + 0.5f) & 0x7ff);
  return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }

inline unsigned short to_bf16(float value) {
  unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

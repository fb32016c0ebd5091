// The twin of the kernels' ptx.cuh.
#pragma once

inline void wait_for_inputs() {}
inline void release_dependents() {}

inline float f16_bits_to_float(unsigned short bits) { return emulator::from_f16(bits); }
inline unsigned short float_to_f16_bits(float value) { return emulator::to_f16(value); }
inline unsigned short float_to_bf16_bits(float value) { return emulator::to_bf16(value); }
inline unsigned pack_f16(float low, float high) {
  return emulator::to_f16(low) | unsigned(emulator::to_f16(high)) << 16;
}
inline unsigned pack_bf16(float low, float high) {
  return emulator::to_bf16(low) | unsigned(emulator::to_bf16(high)) << 16;
}

// The instructions order -0 below +0.
inline float max_or_nan(float a, float b) { return a != a || a > b || (a == b && signbit(b)) ? a : b; }
inline float min_or_nan(float a, float b) { return a != a || a < b || (a == b && signbit(a)) ? a : b; }

inline float flush_subnormal(float x) { return fabsf(x) < __FLT_MIN__ ? copysignf(0, x) : x; }
inline float quick_exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float quick_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

inline unsigned char* dynamic_shared() { return emulator::dynamic_shared(); }

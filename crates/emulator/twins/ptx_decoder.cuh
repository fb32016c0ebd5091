// The twin of the kernels' ptx_decoder.cuh.
#pragma once
#include "ptx_mma.cuh"

template <class T>
u32 load_bits_early(const T* from) {
  emulator::check_alignment(from, sizeof(T));
  return bit_cast<typename Word<sizeof(T)>::type>(*from);
}

template <int Bytes = 16>
void copy_ahead(void* to, const void* from, bool valid) {
  copy_async<Bytes>(to, from, valid);
}

template <class T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  float x[2], y[2], z[2];
  emulator::unpack<T>(x, a), emulator::unpack<T>(y, b), emulator::unpack<T>(z, c);
  return T(fmaf(x[0], y[0], z[0])).bits | u32(T(fmaf(x[1], y[1], z[1])).bits) << 16;
}

inline u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

// The inline PTX of the decoders' kernels: loads of weights, and arithmetic on pairs of halves.
#pragma once
#include "ptx_mma.cuh"

// As `load_early`, for one element of up to 4 bytes. Returns its bits.
template <class T>
__device__ __forceinline__ u32 load_bits_early(const T* from) {
  u32 bits;
  if constexpr (sizeof(T) == 1) {
    asm volatile("ld.relaxed.gpu.global.u8 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  }
  return bits;
}

// As `copy_async`, and also brings the 256 bytes around `from` into the L2 cache: memory is slow in narrower pieces.
template <int Bytes = 16>
__device__ __forceinline__ void copy_ahead(void* to, const void* from, bool valid) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                 "n"(Bytes), "r"(valid ? Bytes : 0)
                 : "memory");
  }
}

// a * b + c on both halves of a word.
template <class T>
__device__ __forceinline__ u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (same_type<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// (word & mask) | bits. Spelled in C++ with two constants, it takes two instructions.
__device__ __forceinline__ u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

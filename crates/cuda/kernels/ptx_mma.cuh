// The inline PTX of tensor-core kernels on every GPU: asynchronous copies, matrix loads and warp-wide products.
#pragma once
#include "types.cuh"

__device__ __forceinline__ u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `valid`, it writes zeros and doesn't read `from`.
template <int Bytes = 16>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool valid = true) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(Bytes),
                 "r"(valid ? Bytes : 0)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `Pending` groups. Other threads see the data after a barrier.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads 16 bytes. Unlike a plain load, it sees other blocks' stores, and is never moved below `wait_for_inputs`.
__device__ __forceinline__ uint4 load_early(const void* from) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from)
               : "memory");
  return v;
}

// Loads four matrices of 8 rows by 16 bytes from shared memory. Lane `8 * i + r` passes the address of row r of matrix
// i. Lane `4 * r + c` gets word c of row r, or if `Transposed`, the 16-bit element r of rows 2c and 2c + 1.
template <bool Transposed = false>
__device__ __forceinline__ void load_matrices(u32 (&to)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#define MMA(shape_and_types)                                                                                 \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sum[16, 8] += a[16, k] * b[8, k]^T, where k is 32 bytes of T, that is 8 words. f32 is truncated to TF32.
// Lane `4 * r + c` holds the words (r, c), (r + 8, c), (r, c + 4), (r + 8, c + 4) of a; (r, c), (r, c + 4) of b; and
// the elements (r, 2c), (r, 2c + 1), (r + 8, 2c), (r + 8, 2c + 1) of sum.
template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (same_type<T, f16>) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (same_type<T, bf16>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    static_assert(same_type<T, f32>);
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef MMA

#define MMA(a_type)                                            \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." a_type          \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                      \
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// The same, exactly, for `a` of u8 or i8 and `b` of i8.
template <class T>
__device__ __forceinline__ void mma(i32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (same_type<T, u8>) {
    MMA("u8");
  } else {
    MMA("s8");
  }
}

#undef MMA

// The nearest value with 10 bits of fraction, by the rule for ties that takes this GPU the fewest instructions. The
// largest finite values round to infinity.
__device__ __forceinline__ u32 round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

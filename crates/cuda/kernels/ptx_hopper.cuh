// The inline PTX of Hopper's (sm_90a) kernels: barriers in shared memory, the tensor copy engine and warpgroup
// products.
#pragma once
#include "ptx_mma.cuh"

// A phase of the barrier ends when all arrivals and all expected bytes have come. Phases alternate in parity, from 0.
struct Barrier {
  u64 state;

  // Call `fence_barrier_init` and synchronize before any use.
  __device__ __forceinline__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ __forceinline__ void arrive_in_block(u32 rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::
            "r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  // Arrives, and makes the phase wait for `bytes` more of tile loads.
  __device__ __forceinline__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of stages, with the parity of its barriers there.
template <int Stages>
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  __device__ __forceinline__ void next() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip(u32 steps) {
    parity ^= (stage + steps) / Stages & 1;
    stage = (stage + steps) % Stages;
  }
};

// The block's dynamic shared memory. The shuffle keeps the assembler from working the address out again, from a slow
// special register, at each use.
template <class Shared>
__device__ __forceinline__ Shared& block_memory() {
  return *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(dynamic_shared()), 0)));
}

__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Goes between a thread's stores to shared memory and the barrier after which `wgmma` reads them.
__device__ __forceinline__ void fence_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders the copy engine's next loads after the plain accesses, to any memory, that this thread has synchronized with.
__device__ __forceinline__ void fence_async_copies() { asm volatile("fence.proxy.async;" ::: "memory"); }

// Barriers 1 to 15 among `threads` threads of the block, counting those that wait and those that only arrive.
__device__ __forceinline__ void sync_named(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_named(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders only what `fence_barrier_init` has released.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A barrier of the cluster after which each of its threads sees what the others wrote before it.
__device__ __forceinline__ void sync_cluster_memory() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// The twin of a place in shared memory in a block of the cluster.
template <class T>
__device__ __forceinline__ T* in_block(T* own, u32 rank) {
  T* twin;
  asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(own), "r"(rank));
  return twin;
}

// These move registers between whole warpgroups. The kernel needs `__launch_bounds__(threads, 1)`.
template <int Count>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// The driver's CUtensorMap. A kernel takes it as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define LOAD_TILE(rank, operands, ...)                                                                   \
  asm volatile("cp.async.bulk.tensor." rank                                                              \
               ".shared::cluster.global.mbarrier::complete_tx::bytes" operands::"r"(shared_address(to)), \
               "l"(&map), "r"(shared_address(&done)), __VA_ARGS__                                        \
               : "memory")

// One thread starts a copy of the map's box at these coordinates, innermost first. Whatever lies outside the tensor
// reads as zero, and `done` counts the bytes of the whole box.
__device__ __forceinline__ void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  LOAD_TILE("2d", " [%0], [%1, {%3, %4}], [%2];", "r"(x), "r"(y));
}

__device__ __forceinline__ void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  LOAD_TILE("3d", " [%0], [%1, {%3, %4, %5}], [%2];", "r"(x), "r"(y), "r"(z));
}

__device__ __forceinline__ void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  LOAD_TILE("4d", " [%0], [%1, {%3, %4, %5, %6}], [%2];", "r"(x), "r"(y), "r"(z), "r"(w));
}

__device__ __forceinline__ void load_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w,
                                          int v) {
  LOAD_TILE("5d", " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];", "r"(x), "r"(y), "r"(z), "r"(w), "r"(v));
}

// The same, to `to` and `done` in each of a cluster's `Blocks` blocks. The cache gives up what is `Passing` first.
template <int Blocks, bool Passing>
__device__ __forceinline__ void share_tile(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w,
                                           int v) {
  constexpr u16 blocks = (1 << Blocks) - 1;
  u64 policy;
  if constexpr (Passing) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (Blocks > 1 && Passing) {
    LOAD_TILE("5d", ".multicast::cluster.L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8, %9;", "r"(x),
              "r"(y), "r"(z), "r"(w), "r"(v), "h"(blocks), "l"(policy));
  } else if constexpr (Blocks > 1) {
    LOAD_TILE("5d", ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;", "r"(x), "r"(y), "r"(z), "r"(w),
              "r"(v), "h"(blocks));
  } else if constexpr (Passing) {
    LOAD_TILE("5d", ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;", "r"(x), "r"(y), "r"(z), "r"(w),
              "r"(v), "l"(policy));
  } else {
    load_tile(to, map, done, x, y, z, w, v);
  }
}

// The same for a map of windows: loads a run of them from the one whose first pixel is `corner` in `image`, and of each
// the pixel that lies `shift` further. Both start with the innermost of `Rank` spatial axes.
template <int Rank>
__device__ __forceinline__ void load_windows(void* to, const TensorMap& map, Barrier& done, int channel,
                                             const int (&corner)[3], int image, const u16 (&shift)[3]) {
  if constexpr (Rank == 1) {
    LOAD_TILE("3d", ".im2col [%0], [%1, {%3, %4, %5}], [%2], {%6};", "r"(channel), "r"(corner[0]), "r"(image),
              "h"(shift[0]));
  } else if constexpr (Rank == 2) {
    LOAD_TILE("4d", ".im2col [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};", "r"(channel), "r"(corner[0]),
              "r"(corner[1]), "r"(image), "h"(shift[0]), "h"(shift[1]));
  } else {
    LOAD_TILE("5d", ".im2col [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};", "r"(channel), "r"(corner[0]),
              "r"(corner[1]), "r"(corner[2]), "r"(image), "h"(shift[0]), "h"(shift[1]), "h"(shift[2]));
  }
}

#undef LOAD_TILE

// Brings a box into the L2 cache.
__device__ __forceinline__ void prefetch_tile(const TensorMap& map, int x, int y, int z, int w, int v) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(z), "r"(w), "r"(v));
}

// Writes four values at the twin of `to` in a block of the cluster, where the twin of `done` counts their 16 bytes.
template <class T>
__device__ __forceinline__ void send_to_block(u32 rank, void* to, Barrier& done, const T (&values)[4]) {
  const auto words = bit_cast<uint4>(Vector<T, 4>{{values[0], values[1], values[2], values[3]}});
  asm volatile(
      "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 done, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [done]; }" ::"r"(rank),
      "r"(shared_address(to)), "r"(shared_address(&done)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

// True in one lane of the warp. Unlike a test of the lane's index, it tells the assembler that only one goes on.
__device__ __forceinline__ bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// The inverse of `load_matrices`.
__device__ __forceinline__ void store_matrices(void* row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Describes to `wgmma` a tile whose rows are `RowBytes` (32, 64 or 128) long, with the swizzle of that width, and which
// starts at a multiple of 8 rows' bytes. Adding `bytes / 16` to a descriptor moves its start.
// A plain operand has k along its rows, and a step in k adds 32 bytes. A transposed one has a row per k, so that a step
// adds 16 rows; if it is wider than a row, its next columns lie `panel_bytes` further.
template <int RowBytes = 128>
__device__ __forceinline__ u64 tile_descriptor(const void* tile, u32 panel_bytes = 16) {
  constexpr u64 swizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  const u32 low = (shared_address(tile) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16;
  return low | u64(8 * RowBytes >> 4) << 32 | swizzle << 62;
}

// Goes before a batch of `wgmma` whose registers other instructions have touched.
__device__ __forceinline__ void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest `Pending` batches. Call `pin_registers` on their sums next.
template <int Pending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int N>
__device__ __forceinline__ void pin_registers(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
__device__ __forceinline__ void pin_registers(i32 (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// The pieces of the instruction's text that depend on the operands' type.
template <class T>
struct WgmmaText;
template <>
struct WgmmaText<f16> {
  static constexpr char types[] = "k16.f32.f16.f16", plain[] = ", 0", transposed[] = ", 1";
};
template <>
struct WgmmaText<bf16> {
  static constexpr char types[] = "k16.f32.bf16.bf16", plain[] = ", 0", transposed[] = ", 1";
};
template <>
struct WgmmaText<f32> {
  static constexpr char types[] = "k8.f32.tf32.tf32", plain[] = "";
};
template <>
struct WgmmaText<u8> {
  static constexpr char types[] = "k32.s32.u8.s8";
};
template <>
struct WgmmaText<i8> {
  static constexpr char types[] = "k32.s32.s8.s8";
};

template <class T, bool Transposed>
__device__ constexpr const char* wgmma_order() {
  if constexpr (Transposed) {
    return WgmmaText<T>::transposed;
  } else {
    return WgmmaText<T>::plain;
  }
}

// wgmma<T, TransposedB>(sum, a, b, accumulate) starts sum[64, n] = a[64, k] * b[n, k]^T (+ sum) on a warpgroup, where k
// is 32 bytes of T, n is twice the length of `sum` and a multiple of 16, and f32 is truncated to TF32. `b` is a
// descriptor, and `a` is one too or four registers. Warp w holds rows 16w to 16w + 15 as for `mma`, with columns 8j to
// 8j + 7 in sum[4j] to sum[4j + 3]. Only 16-bit types can be transposed. If T is u8 or i8, `b` is i8 and the sums are
// i32. An n above 64 needs ptx_wide_hopper.cuh.
// clang-format off
#define WGMMA(n, i0, i1, i2, i3, i4, i5, i6, i7) \
  template <class T> \
  __device__ __forceinline__ void wgmma(i32 (&sum)[n / 2], u64 a, u64 b, bool accumulate = true) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "%" #i3 \
                 " {" NAMES_##n "}, %" #i0 ", %" #i1 ", p; }" \
                 : SUMS_##n("+r") \
                 : "l"(a), "l"(b), "r"(int(accumulate)), "C"(WgmmaText<T>::types)); \
  } \
  template <class T, bool TransposedB = false> \
  __device__ __forceinline__ void wgmma(float (&sum)[n / 2], u64 a, u64 b, bool accumulate = true) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "%" #i3 \
                 " {" NAMES_##n "}, %" #i0 ", %" #i1 ", p, 1, 1%" #i4 "%" #i5 "; }" \
                 : SUMS_##n("+f") \
                 : "l"(a), "l"(b), "r"(int(accumulate)), "C"(WgmmaText<T>::types), "C"(WgmmaText<T>::plain), \
                   "C"(wgmma_order<T, TransposedB>())); \
  } \
  template <class T, bool TransposedB = false> \
  __device__ __forceinline__ void wgmma(float (&sum)[n / 2], const u32 (&a)[4], u64 b, bool accumulate = true) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "%" #i6 \
                 " {" NAMES_##n "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, 1, 1%" #i7 "; }" \
                 : SUMS_##n("+f") \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "C"(WgmmaText<T>::types), \
                   "C"(wgmma_order<T, TransposedB>())); \
  }
#define SUMS(r, i) r(sum[i]), r(sum[i + 1]), r(sum[i + 2]), r(sum[i + 3]), \
                r(sum[i + 4]), r(sum[i + 5]), r(sum[i + 6]), r(sum[i + 7])
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_16(r) SUMS(r, 0)
#define SUMS_32(r) SUMS_16(r), SUMS(r, 8)
#define SUMS_48(r) SUMS_32(r), SUMS(r, 16)
#define SUMS_64(r) SUMS_48(r), SUMS(r, 24)
WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
// clang-format on

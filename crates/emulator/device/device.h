// CUDA C++'s built-in names for g++. It includes no system header, which keeps a kernel's compile time short.
#pragma once
#include "fibers.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : emulator::fault("a false assumption"))
// A static without an initializer is shared memory, and each block finds garbage in it.
#define __shared__ static

using size_t = unsigned long;
constexpr int warpSize = 32;
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;
extern "C" int printf(const char*, ...);
inline void* operator new(size_t, void* place) noexcept { return place; }

#define EMULATOR_VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(char, signed char)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(short, short)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(longlong, long long)
EMULATOR_VECTORS(ulonglong, unsigned long long)
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)

#include "arithmetic.h"
#include "cooperation.h"
#include "halves.h"

#define EMULATOR_LOAD(name) \
  template <class T>        \
  T name(const T* from) {   \
    return *from;           \
  }
#define EMULATOR_STORE(name)  \
  template <class T>          \
  void name(T* to, T value) { \
    *to = value;              \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldca)
EMULATOR_LOAD(__ldcg)
EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldcv)
EMULATOR_LOAD(__ldlu)
EMULATOR_STORE(__stcg)
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stwb)
EMULATOR_STORE(__stwt)

inline void __trap() { emulator::fault("trap"); }

namespace emulator {

// Runs `thread`, a closure that calls a kernel, without the driver. Returns null or the fault.
template <class F>
const char* launch(dim3 grid, dim3 block, unsigned dynamic_shared_bytes, F thread) {
  return run({grid, block, dynamic_shared_bytes, [](void* thread) { (*static_cast<F*>(thread))(); }, &thread});
}

}  // namespace emulator

// Barriers, warp operations and atomics. Atomics on floats are left out: their sums differ from run to run.
#pragma once

namespace emulator {

inline int thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
inline int lane() { return thread() % 32; }

// Calls `Combine` once for the warp, with a pointer to each lane's `mine` to read and write; absent lanes are null.
template <class T, void (*Combine)(T* const* lanes)>
void warp_combine(T& mine, unsigned mask = ~0u) {
  warp_meet(mask, &mine, [](void* const* lanes) { Combine(reinterpret_cast<T* const*>(lanes)); });
}

template <class T>
struct Lanes {
  T at[32];
  unsigned present;
  const T& operator[](int lane) const { return at[lane]; }
};

// Gives every lane the values of all lanes. Simpler and slower than `warp_combine`.
template <class T>
Lanes<T> warp_exchange(const T& value, unsigned mask = ~0u) {
  Lanes<T> mine;
  mine.at[lane()] = value;
  warp_meet(mask, &mine, [](void* const* lanes) {
    Lanes<T> all = {};
    for (int i = 0; i < 32; i++) {
      if (lanes[i]) all.at[i] = static_cast<Lanes<T>*>(lanes[i])->at[i], all.present |= 1u << i;
    }
    for (int i = 0; i < 32; i++) {
      if (lanes[i]) *static_cast<Lanes<T>*>(lanes[i]) = all;
    }
  });
  return mine;
}

template <class T>
T shuffle(unsigned mask, T value, int source) {
  struct Lane {
    T sent, received;
    int source;
  } mine{value, value, source};
  warp_meet(mask, &mine, [](void* const* untyped) {
    auto lanes = reinterpret_cast<Lane* const*>(untyped);
    for (int i = 0; i < 32; i++) {
      if (!lanes[i]) continue;
      if (Lane* from = lanes[lanes[i]->source]) {
        lanes[i]->received = from->sent;
      } else {
        fill_with_garbage(&lanes[i]->received, sizeof(T));
      }
    }
  });
  return mine.received;
}

template <class T, class F>
T warp_reduce(unsigned mask, T value, F combine) {
  Lanes<T> all = warp_exchange(value, mask);
  for (int i = 0; i < 32; i++) {
    if (all.present >> i & 1 && i != lane()) value = combine(value, all[i]);
  }
  return value;
}

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(0, 0); }
inline int __syncthreads_count(int vote) { return emulator::barrier(0, 0, vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(0, 0, vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(0, 0, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::warp_meet(mask, &mask, nullptr); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emulator::yield(); }

// Unary plus promotes small types as CUDA's overloads do, and refuses structs as they do.
template <class T>
auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, +value, (emulator::lane() & -width) + (source & (width - 1)));
}

template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = emulator::lane();
  return emulator::shuffle(mask, +value, lane % width >= delta ? lane - delta : lane);
}

template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = emulator::lane();
  return emulator::shuffle(mask, +value, lane % width + delta < unsigned(width) ? lane + delta : lane);
}

template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  int lane = emulator::lane();
  return emulator::shuffle(mask, +value, (lane ^ flip) / width <= lane / width ? lane ^ flip : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned mine = vote != 0;
  emulator::warp_meet(mask, &mine, [](void* const* lanes) {
    unsigned votes = 0;
    for (int i = 0; i < 32; i++) votes |= lanes[i] ? *static_cast<unsigned*>(lanes[i]) << i : 0;
    for (int i = 0; i < 32; i++) {
      if (lanes[i]) *static_cast<unsigned*>(lanes[i]) = votes;
    }
  });
  return mine;
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  auto all = emulator::warp_exchange(value, mask);
  unsigned same = 0;
  for (int i = 0; i < 32; i++) same |= unsigned(all[i] == value) << i;
  return same & all.present;
}

// `result` combines the integers `a` and `b`.
#define EMULATOR_REDUCE(name, result)                                                               \
  template <class T>                                                                                \
  T name(unsigned mask, T value) {                                                                  \
    static_assert(sizeof(T) == 4 && T(0.5) == 0, "only 32-bit integers reduce in one instruction"); \
    return emulator::warp_reduce(mask, value, [](T a, T b) { return result; });                     \
  }
EMULATOR_REDUCE(__reduce_add_sync, a + b)
EMULATOR_REDUCE(__reduce_min_sync, min(a, b))
EMULATOR_REDUCE(__reduce_max_sync, max(a, b))
EMULATOR_REDUCE(__reduce_or_sync, a | b)

#define EMULATOR_ATOMIC(name, result)                            \
  template <class T>                                             \
  T name(T* at, decltype(T() | T()) b) {                         \
    static_assert(sizeof(T) >= 4, "atomics take 32 or 64 bits"); \
    T a = *at;                                                   \
    *at = result;                                                \
    return a;                                                    \
  }
EMULATOR_ATOMIC(atomicAdd, a + b)
EMULATOR_ATOMIC(atomicSub, a - b)
EMULATOR_ATOMIC(atomicExch, b)
EMULATOR_ATOMIC(atomicMin, min(a, b))
EMULATOR_ATOMIC(atomicMax, max(a, b))
EMULATOR_ATOMIC(atomicAnd, a& b)
EMULATOR_ATOMIC(atomicOr, a | b)
EMULATOR_ATOMIC(atomicXor, a ^ b)
EMULATOR_ATOMIC(atomicInc, a >= b ? 0 : a + 1)

template <class T>
T atomicCAS(T* at, decltype(T() | T()) expected, decltype(T() | T()) value) {
  T old = *at;
  if (old == T(expected)) *at = value;
  return old;
}

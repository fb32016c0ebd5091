// Blocks all over the GPU as the team of a recurrent layer that is too large for a cluster. They must all be resident
// at once. The hidden state travels through the result, which starts out marked as missing, so a step needs no barrier.
#pragma once
#include "cell.cuh"

u32 bits_of(f32);
u64 bits_of(f64);
template <class T>
using Bits = decltype(bits_of(T()));

// The mark is the NaN with every bit set.
template <class T>
INLINE bool is_missing(T x) {
  return bit_cast<Bits<T>>(x) == Bits<T>(-1);
}

template <class T>
INLINE void mark_missing(T* states, i64 count) {
  wait_for_inputs();
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    states[i] = bit_cast<T>(Bits<T>(-1));
}

template <int Blocks, int Split>
struct GridTeam {
  static constexpr int kBlocks = Blocks, kSplit = Split;
  static constexpr bool kIsPersistent = true;

  INLINE void start(u32) {}
  INLINE void finish(i64) { __syncthreads(); }

  template <int Sequences, class T>
  INLINE void share(i64, T*, T) {}

  template <class T>
  static INLINE void keep(T* to, T value) {
    *static_cast<volatile T*>(to) = is_missing(value) ? bit_cast<T>(Bits<T>(-1) >> 1) : value;
  }

  // A thread asks for all its elements of a few sequences at once, and again until it has them.
  template <int Sequences, int Hidden, int Row, int Threads, class T, class Source>
  INLINE void wait(i64 step, T* hidden, Source source) {
    constexpr int kOwn = (Hidden + Threads - 1) / Threads, kMost = kOwn <= 2 ? 8 : kOwn <= 4 ? 4 : 1;
    constexpr int kAtOnce = Sequences < kMost ? Sequences : kMost;
#pragma unroll 1
    for (int first = 0; step > 0 && first < Sequences; first += kAtOnce) {
      T values[kAtOnce * kOwn];
      for (bool is_complete = false; !is_complete;) {
#pragma unroll
        for (int i = 0; i < kAtOnce * kOwn; ++i) {
          const volatile T* const row = source(first + i / kOwn);
          values[i] = row[min(i % kOwn * Threads + int(threadIdx.x), Hidden - 1)];
        }
        is_complete = true;
#pragma unroll
        for (const T value : values) is_complete &= !is_missing(value);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kOwn; ++i) {
        const int unit = i % kOwn * Threads + threadIdx.x;
        if (unit < Hidden) hidden[(first + i / kOwn) * Row + unit] = values[i];
      }
    }
    __syncthreads();
  }
};

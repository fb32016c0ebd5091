// Blocks all over the GPU as the team of a recurrent layer that is too large for a cluster. They must all be resident
// at once. The hidden state travels through the result, which starts out marked as missing, so a step needs no barrier.
#pragma once
#include "cell.cuh"
#include "ptx_mma.cuh"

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

  // A thread asks for several vectors at once, and again until it has all their elements.
  template <int Sequences, int Hidden, int Row, int Threads, class T, class Source>
  INLINE void wait(i64 step, T* hidden, Source source) {
    constexpr int kLanes = Hidden * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1, kCount = Sequences * Hidden / kLanes;
    constexpr int kOwn = (kCount + Threads - 1) / Threads, kMost = Threads > 256 ? 2 : 8;
    constexpr int kAtOnce = kOwn < kMost ? kOwn : kMost;
    using Part = Vector<T, kLanes>;
#pragma unroll 1
    for (int first = threadIdx.x; step > 0 && first < kCount; first += kAtOnce * Threads) {
      const auto place = [&](int i) { return u32(min(first + i * Threads, kCount - 1)) * kLanes; };
      Part parts[kAtOnce];
      for (bool is_complete = false; !is_complete;) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const T* const from = source(place(i) / Hidden) + place(i) % Hidden;
          if constexpr (kLanes == 1) {
            parts[i].at[0] = *static_cast<const volatile T*>(from);
          } else {
            parts[i] = bit_cast<Part>(load_early(from));
          }
        }
        is_complete = true;
#pragma unroll
        for (int i = 0; i < kAtOnce * kLanes; ++i) is_complete &= !is_missing(parts[i / kLanes].at[i % kLanes]);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * Threads < kCount) store<kLanes>(hidden + place(i) / Hidden * Row + place(i) % Hidden, parts[i]);
      }
    }
    __syncthreads();
  }
};

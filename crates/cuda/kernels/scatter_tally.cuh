// Scatters with about as many updates as elements, or more. Each element has a *tally* of `kWords` cleared words, which
// its updates change by integer atomics that give the same result in any order. `settle` then applies the tally.
#pragma once
#include "scatter.cuh"

// Keeps the update of the greatest rank, which `Rank` finds from its value and its number. It has at most 32 bits.
template <class Rank, class Combine>
struct Winner {
  static constexpr int kWords = 1;
  Rank rank;
  Combine combine;

  template <class T>
  INLINE void count(u64* words, T update, u32 step) const {
    atomicMax(words, u64(rank(+update, step)) << 32 | bit_cast<u32>(+update));
  }

  template <class T>
  INLINE T settle(const u64* words, T element) const {
    return *words == 0 ? element : combine(element, T(bit_cast<decltype(+element)>(u32(*words))));
  }
};

template <class Rank, class Combine>
INLINE auto winner(Rank rank, Combine combine) {
  return Winner<Rank, Combine>{rank, combine};
}

INLINE auto last_update() {
  return winner([](auto, u32 step) { return step + 1; }, [](auto, auto b) { return b; });
}

INLINE auto greatest_update() {
  return winner([](auto x, u32) { return sort_key<u32>(x); }, [](auto a, auto b) { return op::max(a, b); });
}

INLINE auto least_update() {
  return winner([](auto x, u32) { return x != x ? ~0u : ~sort_key<u32>(x); },
                [](auto a, auto b) { return op::min(a, b); });
}

struct IntegerSum {
  static constexpr int kWords = 1;

  template <class T>
  INLINE void count(u64* words, T update, u32) const {
    atomicAdd(words, u64(update));
  }

  template <class T>
  INLINE T settle(const u64* words, T element) const {
    return op::add(element, T(*words));
  }
};

// The exact sum of fewer than 2^23 floats. Each word but the last adds up those of 17 exponents as integers, and the
// last has a bit for each kind of float that is not finite.
struct FloatSum {
  static constexpr int kWords = 16, kExponents = 17;
  static constexpr u64 kAbove = 1, kBelow = 2, kNeither = kAbove | kBelow;

  INLINE void count(u64* words, f32 update, u32) const {
    const u32 bits = __float_as_uint(update), field = bits >> 23 & 255, exponent = field == 0 ? 1 : field;
    if (field == 255) {
      atomicOr(words + kWords - 1, update > 0 ? kAbove : update < 0 ? kBelow : kNeither);
    } else {
      const u64 magnitude = u64((bits & 0x7fffff) | u32(field != 0) << 23) << exponent % kExponents;
      atomicAdd(words + exponent / kExponents, bits >> 31 ? -magnitude : magnitude);
    }
  }

  INLINE f32 settle(const u64* words, f32 element) const {
    Vector<u64, 2> pairs[kWords / 2];
#pragma unroll
    for (int i = 0; i < kWords / 2; ++i) pairs[i] = load<2>(words + 2 * i);
    // From the greatest down, so that what cancels there doesn't take the rest along.
    f64 sum = 0, unit = 0x1p88;
#pragma unroll
    for (int i = kWords - 2; i >= 0; --i, unit /= 1 << kExponents) sum += f64(i64(pairs[i / 2].at[i % 2])) * unit;
    const u64 kinds = pairs[kWords / 2 - 1].at[1];
    const f32 infinity = __uint_as_float(0x7f800000);
    if (kinds != 0) return element + (kinds & kAbove ? infinity : 0) - (kinds & kBelow ? infinity : 0);
    return sum == 0 ? element : f32(sum + element);
  }
};

template <class Computed, class Position, class Given, class T, class Tally>
INLINE void count_updates(Scatter<Position, Given> scatter, const T* updates, u64* words, Tally tally) {
  const auto at = scatter.begin(scatter.count, scatter.inner);
  if (!at.exists) return;
  const Position element = scatter.in_data(at, scatter.target(at.line, at.step));
  tally.count(words + element * Tally::kWords, Computed(updates[scatter.in_updates(at, at.step)]), at.step);
}

template <class Computed, class T, class Tally>
INLINE void settle_tallies(const T* from, T* to, i64 count, const u64* words, Tally tally) {
  release_dependents();
  const i64 element = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_inputs();
  if (element < count) to[element] = T(tally.settle(words + element * Tally::kWords, Computed(from[element])));
}

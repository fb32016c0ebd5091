// Scatters with about as many updates as elements, or more. Each element has a *tally* of `kWords` cleared words, which
// its updates change by integer atomics that give the same result in any order. `settle` then applies the tally.
#pragma once
#include "scatter.cuh"

// The words of one tally.
struct Words {
  u64* first;
  u32 apart;

  INLINE u64& operator[](u32 word) const { return first[word * apart]; }
};

// Most updates go to a few of a tally's words. Those of many elements lie together, so that they stay in the cache,
// and those of few lie apart, so that their atomics don't queue.
template <class Tally>
INLINE Words tally_of(u64* words, u32 element, u32 elements) {
  return elements > 16384 ? Words{words + element, elements} : Words{words + element * Tally::kWords, 1};
}

// Keeps the update of the greatest rank, which `Rank` finds from its value and its number. It has at most 32 bits.
template <class Rank, class Combine>
struct Winner {
  static constexpr int kWords = 1;
  Rank rank;
  Combine combine;

  template <class T>
  INLINE void count(Words words, T update, u32 step) const {
    atomicMax(&words[0], u64(rank(+update, step)) << 32 | bit_cast<u32>(+update));
  }

  template <class T>
  INLINE T settle(Words words, T element) const {
    return words[0] == 0 ? element : combine(element, T(bit_cast<decltype(+element)>(u32(words[0]))));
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
  INLINE void count(Words words, T update, u32) const {
    atomicAdd(&words[0], u64(update));
  }

  template <class T>
  INLINE T settle(Words words, T element) const {
    return op::add(element, T(words[0]));
  }
};

// The exact sum of fewer than 2^23 floats. Each word but the last adds up those of 17 exponents as integers, and the
// last has a bit for each kind of float that is not finite.
struct FloatSum {
  static constexpr int kWords = 16, kExponents = 17;
  static constexpr u64 kAbove = 1, kBelow = 2, kNeither = kAbove | kBelow;

  INLINE void count(Words words, f32 update, u32) const {
    const u32 bits = __float_as_uint(update), field = bits >> 23 & 255, exponent = field == 0 ? 1 : field;
    if (field == 255) {
      atomicOr(&words[kWords - 1], update > 0 ? kAbove : update < 0 ? kBelow : kNeither);
    } else {
      const u64 magnitude = u64((bits & 0x7fffff) | u32(field != 0) << 23) << exponent % kExponents;
      atomicAdd(&words[exponent / kExponents], bits >> 31 ? -magnitude : magnitude);
    }
  }

  INLINE f32 settle(Words words, f32 element) const {
    // From the greatest down, so that what cancels there doesn't take the rest along.
    f64 sum = 0, unit = 0x1p88;
#pragma unroll
    for (int i = kWords - 2; i >= 0; --i, unit /= 1 << kExponents) sum += f64(i64(words[i])) * unit;
    const u64 kinds = words[kWords - 1];
    const f32 infinity = __uint_as_float(0x7f800000);
    if (kinds != 0) return element + (kinds & kAbove ? infinity : 0) - (kinds & kBelow ? infinity : 0);
    return sum == 0 ? element : f32(sum + element);
  }
};

// In both kernels a thread takes `Turns` places, a block's width apart, and loads them all first.
template <int Turns, class Computed, class Position, class Given, class T, class Tally>
INLINE void count_updates(Scatter<Position, Given> scatter, const T* updates, u64* words, Tally tally) {
  release_dependents();
  const auto [indices, outer, size, count, inner, varying, fault, code] = scatter;
  const Position first = Position(blockIdx.x) * blockDim.x * Turns + threadIdx.x, end = outer * count * inner;
  wait_for_inputs();
  Given given[Turns];
  T values[Turns];
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    const Position place = op::min<Position>(first + turn * blockDim.x, end - 1);
    given[turn] = indices[varying == 1 ? place / inner : place], values[turn] = updates[place];
  }
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    const Position place = first + turn * blockDim.x, row = place / inner;
    if (place >= end) return;
    const Position target = checked_index<Position>(given[turn], size, true, fault, code);
    const Position element = (row / count * size + target) * inner + place % inner;
    tally.count(tally_of<Tally>(words, element, outer * size * inner), Computed(values[turn]), row % count);
  }
}

template <int Turns, class Computed, class T, class Tally>
INLINE void settle_tallies(const T* from, T* to, u32 count, u64* words, Tally tally) {
  release_dependents();
  const u32 first = blockIdx.x * blockDim.x * Turns + threadIdx.x;
  wait_for_inputs();
  Computed results[Turns];
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    const u32 element = op::min(first + turn * blockDim.x, count - 1);
    results[turn] = tally.settle(tally_of<Tally>(words, element, count), Computed(from[element]));
  }
#pragma unroll
  for (int turn = 0; turn < Turns; ++turn) {
    if (first + turn * blockDim.x < count) to[first + turn * blockDim.x] = T(results[turn]);
  }
}

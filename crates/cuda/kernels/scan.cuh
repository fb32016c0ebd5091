// Running sums and products along an axis, combined in the same order on every run.
#pragma once
#include "reduce.cuh"

template <class T>
INLINE T from_lane_below(T x, int distance, int width) {
  return T(__shfl_up_sync(~0u, +x, distance, width));
}

template <class T>
INLINE T from_lane(T x, int lane) {
  return T(__shfl_sync(~0u, +x, lane));
}

// Combines the `x` of the earlier threads among `Sharing` whose numbers lie `Apart`. Both are powers of two, and
// `Apart` is at most 32.
template <int Sharing, int Apart = 1, class T, class Combine>
INLINE T exclusive_prefix(T x, T identity, Combine combine) {
  constexpr int span = Sharing * Apart, width = span < 32 ? span : 32;
  const int lane = threadIdx.x % width;
  T before = identity;
  if constexpr (Apart < width) {
#pragma unroll
    for (int distance = Apart; distance < width; distance *= 2) {
      const T below = from_lane_below(x, distance, width);
      if (lane >= distance) x = combine(below, x);
    }
    const T below = from_lane_below(x, Apart, width);
    if (lane >= Apart) before = below;
  }
  if constexpr (span > 32) {
    __shared__ T totals[32][Apart];
    const int warp = threadIdx.x / 32;
    if (lane >= 32 - Apart) totals[warp][lane % Apart] = x;
    __syncthreads();
#pragma unroll
    for (int back = 1; back < span / 32; ++back) {
      if (back <= warp % (span / 32)) before = combine(totals[warp - back][lane % Apart], before);
    }
  }
  return before;
}

// Carries one value between blocks. Each word has 32 of its bits and a mark that they have come, so no fence is needed.
template <class T>
struct Slot {
  static constexpr int kWords = (sizeof(T) + 3) / 4;
  volatile u64 words[kWords];

  INLINE void send(T value) {
    u32 parts[kWords] = {};
    memcpy(parts, &value, sizeof(T));
    for (int i = 0; i < kWords; ++i) words[i] = 1ull << 32 | parts[i];
  }

  INLINE T receive() const {
    u32 parts[kWords];
    for (int i = 0; i < kWords; ++i) {
      u64 word = words[i];
      while (word == 0) word = words[i];
      parts[i] = u32(word);
    }
    T value;
    memcpy(&value, parts, sizeof(T));
    return value;
  }
};

// What the tiles before `tile` come to, given its own `total` in the line's last thread. The tiles are the leaves of a
// tree with `Radix` branches at each node. Each sends the total of the largest subtree that it ends, and receives
// those to the left of its path. They come from blocks that started earlier, so the wait is finite.
template <int Sharing, int Apart, int Radix, class Position, class T, class Combine>
INLINE T earlier_tiles(Slot<T>* slots, Position stride, bool exists, Position tile, T total, T identity,
                       Combine combine) {
  const Position part = threadIdx.x / Apart;
  bool is_due = exists && part == Sharing - 1;
  T before = identity;
  for (Position node = tile, leaves = 1;; node /= Radix, leaves *= Radix) {
    const Position branch = node % Radix;
    if (is_due && branch != Radix - 1) {
      slots[tile * stride].send(total);
      is_due = false;
    }
    if (node == 0) return before;
    const Position last_leaf = (node - branch + part + 1) * leaves - 1;
    T left = exists && part < branch ? slots[last_leaf * stride].receive() : identity;
    left = reduce_row<Sharing * Apart, Sharing, Apart>(left, combine);
    before = combine(left, before);
    total = combine(left, total);
  }
}

// The same for a block that has one line. Each warp waits for one level of the tree, so that they don't wait in turn.
template <int Threads, class Position, class T, class Combine>
INLINE T earlier_tiles_at_once(Slot<T>* slots, Position stride, Position tile, T total, T identity, Combine combine) {
  constexpr int levels = 7;
  static_assert(levels < Threads / 32);
  __shared__ T lefts[levels];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto left = [&](u32 level) {
    const u32 node = tile >> 5 * level, branch = node % 32;
    const Position last_leaf = (Position(node - branch + lane + 1) << 5 * level) - 1;
    return across_lanes<32>(lane < branch ? slots[last_leaf * stride].receive() : identity, combine);
  };
  if (warp == Threads / 32 - 1) {
    for (u32 level = 0; (tile >> 5 * level) % 32 == 31; ++level) total = combine(left(level), total);
    if (lane == 31) slots[tile * stride].send(total);
  } else if (warp < levels) {
    const T own = left(warp);
    if (lane == 0) lefts[warp] = own;
  }
  __syncthreads();
  T before = identity;
  for (int level = 0; level < levels; ++level) before = combine(lefts[level], before);
  return before;
}

// Scans the middle axis of `[lines / inner, length, inner]`. `Sharing` threads take a tile of a line, each `Items`
// elements in accesses `Lanes` wide. Where a warp has one line, its threads take those accesses in turn, so that
// each is contiguous. `slots` is null if a line is one tile, and else cleared for `[tiles, lines]`.
template <int Threads, int Sharing, int Apart, int Items, int Lanes, bool Backward, bool Exclusive, class Position,
          class T, class Stored, class Combine>
INLINE void scan_tiles(const Stored* from, Stored* to, u64* slots, Position lines, Position length, Position inner,
                       T identity, Combine combine) {
  release_dependents();
  constexpr int per_block = Threads / Sharing;
  const Position blocks = (lines + per_block - 1) / per_block, tile = blockIdx.x / blocks;
  const Position line = blockIdx.x % blocks * per_block + threadIdx.x / (Sharing * Apart) * Apart + threadIdx.x % Apart;
  constexpr int run = Apart == 1 && Sharing >= 32 ? Lanes : Items;
  const Position part = threadIdx.x / Apart % Sharing;
  const Position step = (tile * Sharing + part) * Items - part % 32 * (Items - run);
  const auto place = [](int item) { return item / run * 32 * run + item % run; };
  const Position start = (line / inner * length + (Backward ? length - Lanes - step : step)) * inner + line % inner;
  const auto address = [&](int item) { return Backward ? start - place(item) * inner : start + place(item) * inner; };
  const auto lane = [](int item) { return Backward ? Lanes - 1 - item % Lanes : item % Lanes; };
  const Position count = line < lines && step < length ? length - step : 0;
  wait_for_inputs();

  Vector<Stored, Lanes> items[Items / Lanes] = {};
#pragma unroll
  for (int i = 0; i < Items; i += Lanes) {
    if (place(i) < count) items[i / Lanes] = load<Lanes>(from + address(i));
  }
  T running[Items], total = identity;
#pragma unroll
  for (int first = 0; first < Items; first += run) {
    T own = identity;
#pragma unroll
    for (int i = first; i < first + run; ++i) {
      const T next = combine(own, place(i) < count ? T(items[i / Lanes].at[lane(i)]) : identity);
      running[i] = Exclusive ? own : next;
      own = next;
    }
    if constexpr (run < Items) {
      const T before = combine(total, exclusive_prefix<32>(own, identity, combine));
#pragma unroll
      for (int i = first; i < first + run; ++i) running[i] = combine(before, running[i]);
      own = from_lane(combine(before, own), 31);
    }
    total = own;
  }
  // A warp's runs count once.
  if (run < Items && part % 32 != 31) total = identity;
  T before = exclusive_prefix<Sharing, Apart>(total, identity, combine);
  if (slots) {
    Slot<T>* own = reinterpret_cast<Slot<T>*>(slots) + line;
    total = combine(before, total);
    if constexpr (Sharing == Threads) {
      before = combine(earlier_tiles_at_once<Threads>(own, lines, tile, total, identity, combine), before);
    } else {
      constexpr int radix = Sharing < 32 ? Sharing : 32;
      before = combine(earlier_tiles<Sharing, Apart, radix>(own, lines, line < lines, tile, total, identity, combine),
                       before);
    }
  }
#pragma unroll
  for (int i = 0; i < Items; i += Lanes) {
#pragma unroll
    for (int j = i; j < i + Lanes; ++j) items[0].at[lane(j)] = Stored(combine(before, running[j]));
    if (place(i) < count) store(to + address(i), items[0]);
  }
}

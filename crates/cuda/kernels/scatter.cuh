// Writes or combines updates into a tensor. However many name one element, a single thread stores it, so the result is
// the same on every run.
#pragma once
#include "sort.cuh"

// Copies whole 16-byte words and then the rest, unless the result is updated in place.
INLINE void copy_unless_in_place(const u8* from, u8* to, i64 bytes) {
  release_dependents();
  wait_for_inputs();
  if (from == to) return;
  const i64 first = i64(blockIdx.x) * blockDim.x + threadIdx.x, step = i64(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (i64 word = first; word < bytes / 16; word += step) store(to + 16 * word, load<16>(from + 16 * word));
  if (first < bytes % 16) to[bytes - 1 - first] = from[bytes - 1 - first];
}

// Neighbouring elements of a row that moves as a whole, which pass for one element.
template <class T, int N>
struct alignas(sizeof(T) * N) Strip {
  T at[N];

  Strip() = default;

  template <class From>
  INLINE explicit Strip(Strip<From, N> from) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] = T(from.at[i]);
  }
};

template <class Combine>
INLINE auto for_strips(Combine combine) {
  return [=](auto a, auto b) {
#pragma unroll
    for (int i = 0; i < sizeof(a) / sizeof(a.at[0]); ++i) a.at[i] = combine(a.at[i], b.at[i]);
    return a;
  };
}

// The data is `[outer, size, inner]`, the updates `[outer, count, inner]` and the indices `[outer, count, varying]`,
// where `varying` is `inner`, or 1 if whole rows move together. The indices that may collide form a *line*.
template <class Position, class Given>
struct Scatter {
  const Given* indices;
  Position outer, size, count, inner, varying;
  u32* fault;
  u32 code;

  // One thread's element of an `[outer, extent, width]` tensor.
  struct Place {
    bool exists;
    Position outer, step, inner, line;
  };

  INLINE Place begin(Position extent, Position width) const {
    release_dependents();
    const Position flat = Position(blockIdx.x) * blockDim.x + threadIdx.x, row = flat / width;
    const Position i = flat % width, o = row / extent;
    wait_for_inputs();
    return {o < outer, o, row % extent, i, o * varying + (varying == 1 ? 0 : i)};
  }

  INLINE Position target(Position line, Position step) const {
    return checked_index<Position>(indices[(line / varying * count + step) * varying + line % varying], size, true,
                                   fault, code);
  }

  INLINE Position in_data(Place at, Position target) const { return (at.outer * size + target) * inner + at.inner; }
  INLINE Position in_updates(Place at, Position step) const { return (at.outer * count + step) * inner + at.inner; }

  // For data whose last axis is the line, and at most `Room` long. A warp holds it in shared memory and applies 32
  // updates at a time. Of those that name one element, the first applies them all in order.
  template <int Warps, int Room, class Computed, class T, class Combine>
  INLINE void by_warp(const T* from, T* to, const T* updates, Combine combine) const {
    constexpr int kAhead = 8;
    __shared__ Computed lines[Warps][Room];
    release_dependents();
    const Position lane = threadIdx.x % 32, line = Position(blockIdx.x) * Warps + threadIdx.x / 32;
    Computed* data = lines[threadIdx.x / 32];
    wait_for_inputs();
    if (line >= outer) return;

#pragma unroll 16
    for (Position i = lane; i < size; i += 32) data[i] = Computed(from[line * size + i]);
    for (Position start = 0; start < count; start += 32 * kAhead) {
      Given given[kAhead];
      T values[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const Position step = line * count + op::min(start + 32 * i + lane, count - 1);
        given[i] = indices[step], values[i] = updates[step];
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const Position own = checked_index<Position>(given[i], size, true, fault, code);
        u32 peers = __ballot_sync(~0u, start + 32 * i + lane < count);
#pragma unroll
        for (int bit = 1; bit < Room; bit *= 2) peers &= __ballot_sync(~0u, own & bit) ^ (own & bit ? 0 : ~0u);
        const bool is_first = __ffs(peers) == lane + 1;
        __syncwarp();
        Computed value = combine(data[own], Computed(values[i]));
        for (u32 rest = is_first ? peers & (peers - 1) : 0; __any_sync(~0u, rest); rest &= rest - 1) {
          const Computed next = Computed(__shfl_sync(~0u, +Computed(values[i]), __ffs(rest) - 1));
          if (rest) value = combine(value, next);
        }
        __syncwarp();
        if (is_first) data[own] = value;
      }
    }
    __syncwarp();
#pragma unroll 8
    for (Position i = lane; i < size; i += 32) to[line * size + i] = T(data[i]);
  }

  // For short lines: the first update of each element finds the others by looking at all.
  template <class Computed, class T, class Combine>
  INLINE void by_search(T* data, const T* updates, Combine combine) const {
    const Place at = begin(count, inner);
    if (!at.exists) return;
    const Position own = target(at.line, at.step);
    for (Position step = 0; step < at.step; ++step) {
      if (target(at.line, step) == own) return;
    }
    Computed value = Computed(data[in_data(at, own)]);
    for (Position step = at.step; step < count; ++step) {
      if (target(at.line, step) == own) value = combine(value, Computed(updates[in_updates(at, step)]));
    }
    data[in_data(at, own)] = T(value);
  }

  // For long lines whose last update wins, three passes over `last`, which is `[lines, size]`.
  INLINE void clear_claims(Position* last) const {
    const Place at = begin(count, varying);
    if (at.exists) last[at.line * size + target(at.line, at.step)] = 0;
  }

  INLINE void claim(Position* last) const {
    const Place at = begin(count, varying);
    if (at.exists) atomicMax(last + at.line * size + target(at.line, at.step), at.step);
  }

  template <class T>
  INLINE void by_claim(T* data, const T* updates, const Position* last) const {
    const Place at = begin(count, inner);
    if (!at.exists) return;
    const Position own = target(at.line, at.step);
    if (last[at.line * size + own] == at.step) data[in_data(at, own)] = updates[in_updates(at, at.step)];
  }

  // For long lines that combine. Once sorted, an element's updates are neighbours. A line is cut into chunks, so that
  // no thread walks a long run alone: `heads` is `[outer, chunks, inner]`, what each chunk's first run comes to.
  template <int Chunk, class Computed, class T, class Combine>
  INLINE Computed walk(Place at, const Entry<Position>* line, Position from, const T* updates, Combine combine,
                       Computed value, Position key) const {
    for (Position i = from; i < count && i % Chunk != 0 && line[i].key == key; ++i) {
      value = combine(value, Computed(updates[in_updates(at, line[i].position)]));
    }
    return value;
  }

  template <int Chunk, class Computed, class T, class Combine>
  INLINE void combine_heads(Computed* heads, const T* updates, const Entry<Position>* sorted, Combine combine) const {
    const Position chunks = (count + Chunk - 1) / Chunk;
    const Place at = begin(chunks, inner);
    if (!at.exists) return;
    const Entry<Position>*line = sorted + at.line * count, first = line[at.step * Chunk];
    const Computed value = Computed(updates[in_updates(at, first.position)]);
    heads[(at.outer * chunks + at.step) * inner + at.inner] =
        walk<Chunk>(at, line, at.step * Chunk + 1, updates, combine, value, first.key);
  }

  template <int Chunk, class Computed, class T, class Combine>
  INLINE void by_sort(T* data, const Computed* heads, const T* updates, const Entry<Position>* sorted,
                      Combine combine) const {
    const Position chunks = (count + Chunk - 1) / Chunk;
    const Place at = begin(count, inner);
    if (!at.exists) return;
    const Entry<Position>* line = sorted + at.line * count;
    const Position own = line[at.step].key;
    if (at.step > 0 && line[at.step - 1].key == own) return;
    Computed value = walk<Chunk>(at, line, at.step, updates, combine, Computed(data[in_data(at, own)]), own);
    for (Position chunk = (at.step + Chunk - 1) / Chunk; chunk < chunks && line[chunk * Chunk].key == own; ++chunk) {
      value = combine(value, heads[(at.outer * chunks + chunk) * inner + at.inner]);
    }
    data[in_data(at, own)] = T(value);
  }
};

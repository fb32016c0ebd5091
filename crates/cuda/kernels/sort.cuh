// Sorts rows: a bitonic network orders short runs in shared memory, and merges of neighbouring runs do the rest.
#pragma once
#include "math.cuh"

// The position breaks ties, which makes any way of sorting stable.
template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  Key position, key;

  INLINE bool operator<(Entry other) const {
    if constexpr (sizeof(Key) == 4) {
      return bit_cast<u64>(*this) < bit_cast<u64>(other);
    } else {
      return key != other.key ? key < other.key : position < other.position;
    }
  }
};

// A pass stores whole entries, or at last only their positions.
template <class Key>
INLINE void put(Entry<Key>* to, Entry<Key> entry) {
  *to = entry;
}

template <class Key>
INLINE void put(i64* to, Entry<Key> entry) {
  *to = entry.position;
}

// An unsigned number in the order of `x`. The two zeros are equal, and every NaN is the greatest value.
template <class Key, class T>
INLINE Key sort_key(T x) {
  constexpr Key top = Key(1) << (8 * sizeof(T) - 1);
  if constexpr (is_float<T>) {
    Key magnitude;
    if constexpr (sizeof(T) == 8) {
      magnitude = bit_cast<u64>(op::abs(x));
    } else {
      magnitude = bit_cast<u32>(op::abs(x));
    }
    return x != x ? ~Key(0) : x < 0 ? top - magnitude : top + magnitude;
  } else {
    return is_signed<T> ? Key(x) + top : Key(x);
  }
}

// Sorts each `Run`, a power of two, of a block's entries, of which there are two for each thread.
template <int Run, class Key>
INLINE void sort_shared(Entry<Key>* entries) {
  __syncthreads();
#pragma unroll
  for (int sorted = 1; sorted < Run; sorted *= 2) {
#pragma unroll
    for (int distance = sorted; distance > 0; distance /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      // Mirroring the first comparison lets every one of them put the lesser entry first.
      const int high = distance == sorted ? low ^ (2 * sorted - 1) : low + distance;
      const Entry<Key> a = entries[low], b = entries[high];
      if (b < a) entries[low] = b, entries[high] = a;
      // A warp keeps to its own 64 entries while this distance and the next are short.
      if ((distance == 1 ? 2 * sorted : distance) <= 32) {
        __syncwarp();
      } else {
        __syncthreads();
      }
    }
  }
  __syncthreads();
}

// Cuts each row into runs of `Run` entries, a power of two, and sorts each. `key(row, column)` gives the keys.
template <int Threads, int Run, class Key, class To, class KeyAt>
INLINE void sort_runs(To* to, i64 rows, i64 columns, i64 runs_per_row, KeyAt key) {
  __shared__ Entry<Key> entries[2 * Threads];
  release_dependents();
  i64 row[2], column[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int slot = half * Threads + threadIdx.x;
    const i64 run = i64(blockIdx.x) * (2 * Threads / Run) + slot / Run;
    row[half] = run / runs_per_row;
    column[half] = row[half] < rows ? run % runs_per_row * Run + slot % Run : columns;
  }
  wait_for_inputs();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool is_real = column[half] < columns;
    entries[half * Threads + threadIdx.x] = {Key(column[half]), is_real ? key(row[half], column[half]) : ~Key(0)};
  }
  sort_shared<Run>(entries);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (column[half] < columns) put(to + row[half] * columns + column[half], entries[half * Threads + threadIdx.x]);
  }
}

// Merges every `Ways` sorted runs of `run` entries, a power of two. A thread finds its entry's place by counting the
// lesser ones of each other run, in searches that go side by side.
template <int Ways, class Key, class To>
INLINE void merge_runs(const Entry<Key>* from, To* to, i64 rows, Key columns, Key run) {
  release_dependents();
  const i64 flat = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = flat / columns;
  const Key column = flat - row * columns, first = column & -(u64(run) * Ways);
  wait_for_inputs();
  if (row >= rows) return;

  const Entry<Key>*runs = from + row * columns + first, entry = from[flat];
  const Key own = (column - first) / run;
  Key starts[Ways - 1], lengths[Ways - 1], lesser[Ways - 1] = {};
#pragma unroll
  for (int way = 0; way < Ways - 1; ++way) {
    const u64 start = u64(run) * (way + (way >= own));
    starts[way] = start;
    lengths[way] = start < columns - first ? op::min<Key>(run, columns - first - start) : 0;
  }
  for (Key step = run; step > 0; step /= 2) {
#pragma unroll
    for (int way = 0; way < Ways - 1; ++way) {
      const bool fits = step <= lengths[way] - lesser[way];
      const Entry<Key> other = runs[fits ? starts[way] + lesser[way] + step - 1 : 0];
      if (fits && other < entry) lesser[way] += step;
    }
  }
  Key place = first + (column & (run - 1));
#pragma unroll
  for (int way = 0; way < Ways - 1; ++way) place += lesser[way];
  put(to + row * columns + place, entry);
}

// Sorts rows: a bitonic network orders short runs in shared memory, and merges of neighbouring runs do the rest.
#pragma once
#include "math.cuh"

constexpr int kMergeItems = 8;

// The position breaks ties, which makes any way of sorting stable.
template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  Key key, position;

  INLINE bool operator<(Entry other) const { return key != other.key ? key < other.key : position < other.position; }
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
    entries[half * Threads + threadIdx.x] = {is_real ? key(row[half], column[half]) : ~Key(0), Key(column[half])};
  }
  __syncthreads();

  for (int sorted = 1; sorted < Run; sorted *= 2) {
    for (int distance = sorted; distance > 0; distance /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (distance - 1));
      // Mirroring the first comparison lets every one of them put the lesser entry first.
      const int high = distance == sorted ? low ^ (2 * sorted - 1) : low + distance;
      const Entry<Key> a = entries[low], b = entries[high];
      if (b < a) entries[low] = b, entries[high] = a;
      __syncthreads();
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (column[half] < columns) put(to + row[half] * columns + column[half], entries[half * Threads + threadIdx.x]);
  }
}

// Merges each pair of sorted runs of `run` entries. A thread searches for where its few results begin in both.
template <class Key, class To>
INLINE void merge_runs(const Entry<Key>* from, To* to, i64 rows, i64 columns, i64 run) {
  release_dependents();
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, per_row = (columns + kMergeItems - 1) / kMergeItems;
  const i64 row = thread / per_row, column = thread % per_row * kMergeItems, pair = column & -(2 * run);
  wait_for_inputs();
  if (row >= rows) return;

  const i64 a_count = min(run, columns - pair), b_count = min(run, columns - pair - a_count), done = column - pair;
  const Entry<Key>*a = from + row * columns + pair, *b = a + a_count;
  i64 i = max(i64(0), done - b_count);
  for (i64 most = min(done, a_count); i < most;) {
    const i64 middle = (i + most) / 2;
    if (a[middle] < b[done - 1 - middle]) {
      i = middle + 1;
    } else {
      most = middle;
    }
  }
  i64 j = done - i;
  for (int item = 0; item < kMergeItems && column + item < columns; ++item) {
    const bool from_a = j == b_count || (i < a_count && a[i] < b[j]);
    put(to + row * columns + column + item, from_a ? a[i++] : b[j++]);
  }
}

// Writes rows into a cache [batch, heads, rows, size]. A cache that is updated in place is touched nowhere else.
#pragma once
#include "decoder.cuh"

// Copies one in every `stride` vectors of V elements, from `first` on, unless `is_new(head, row)`. `heads` counts
// those of all batch entries. Rows past the old cache's end become zeros.
template <int V, class T, class IsNew>
INLINE void carry_over(T* present, const T* past, u64 heads, u64 capacity, u64 past_rows, u64 size, u64 first,
                       u64 stride, IsNew is_new) {
  if (present == past) return;
#pragma unroll 1
  for (u64 at = first * V; at < heads * capacity * size; at += stride * V) {
    const u64 head = at / size / capacity, row = at / size % capacity;
    if (is_new(head, row)) continue;
    store(present + at, row < past_rows ? load<V>(past + (head * past_rows + row) * size + at % size) : Vector<T, V>{});
  }
}

template <int V, class T, class Start, class Reader>
INLINE void append_rows(T* present, const T* past, const Start* starts, Reader reader, u32 batch, u32 heads, u32 rows,
                        u32 size, i64 capacity, i64 past_rows, u32 block, u32 blocks, u32* fault, u32 code) {
  release_dependents();
  wait_for_inputs();
  const u32 first = block * blockDim.x + threadIdx.x, stride = blocks * blockDim.x;
#pragma unroll 1
  for (u32 number = first; number < batch * heads * rows * (size / V); number += stride) {
    const u32 row = number / (size / V), column = number % (size / V) * V, head = row / rows;
    const i64 start = starts[head / heads];
    const auto values = reader(row, column)()();
    if (start < 0 || start > capacity - rows) {
      *fault = code;
    } else {
      store_as(present + (head * capacity + start + row % rows) * size + column, values.at);
    }
  }
  const auto is_new = [&](u32 head, u64 row) { return row - u64(starts[head / heads]) < rows; };
  carry_over<V>(present, past, batch * heads, capacity, past_rows, size, first, stride, is_new);
}

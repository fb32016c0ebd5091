// Greedy non-maximum suppression, as `Op::Suppress` defines it.
#pragma once
#include "math.cuh"

template <class T>
struct alignas(16) Box {
  T low[2], high[2];

  INLINE T area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  INLINE bool overlaps(Box other, T threshold) const {
    T shared = 1;
    for (int axis = 0; axis < 2; ++axis) {
      shared *= op::max(op::min(high[axis], other.high[axis]) - op::max(low[axis], other.low[axis]), T(0));
    }
    return shared > 0 && shared / (area() + other.area() - shared) > threshold;
  }
};

// The block takes 32 candidates at a time. Each has a warp, which compares it with the boxes kept so far and with the
// candidates before it. The greedy choice among the 32 then only needs those bits.
template <class T>
INLINE void keep_boxes(const T* corners, const i64* order, const u8* passes, const i64* limit, const T* threshold,
                       i64* kept, i64 classes, i64 count) {
  __shared__ u32 rivals[32];
  release_dependents();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Box<T>* boxes = reinterpret_cast<const Box<T>*>(corners) + blockIdx.x / classes * count;
  order += blockIdx.x * count, passes += blockIdx.x * count, kept += blockIdx.x * count;
  wait_for_inputs();

  const i64 most = op::max(*limit, i64(0));
  const T allowed = *threshold;
  i64 found = 0;
  for (i64 start = 0; start < count && found < most; start += 32) {
    const i64 number = order[op::min(start + lane, count - 1)];
    const Box<T> own = boxes[__shfl_sync(~0u, number, warp)], neighbour = boxes[number];
    const u32 candidates = __ballot_sync(~0u, start + lane < count && passes[number]);
    if (candidates == 0) break;

    bool is_hidden = false;
#pragma unroll 4
    for (i64 i = lane; i < found; i += 32) is_hidden |= own.overlaps(boxes[kept[i]], allowed);
    // A candidate that is hidden already is marked as its own rival.
    const u32 own_rivals = __ballot_sync(~0u, lane < warp && own.overlaps(neighbour, allowed));
    is_hidden = __any_sync(~0u, is_hidden);
    if (lane == 0) rivals[warp] = own_rivals | u32(is_hidden) << warp;
    __syncthreads();

    u32 chosen = candidates;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (rivals[i] & chosen) chosen &= ~(1u << i);
    }
    const i64 place = found + __popc(chosen & ((1u << lane) - 1));
    if (warp == 0 && (chosen >> lane & 1) && place < most) kept[place] = number;
    found = op::min(found + __popc(chosen), most);
    __syncthreads();
  }
  for (i64 i = found + threadIdx.x; i < count; i += blockDim.x) kept[i] = -1;
}

// The windows of a convolution over a tensor `[batch, depth, height, width, channels]`. Absent axes have size 1.
#pragma once
#include "types.cuh"

template <int Taps, int Stride, int Dilation>
struct Axis {
  static constexpr int taps = Taps, stride = Stride, dilation = Dilation;
  const u32 size, count, before;
  const i64 pitch;

  // Wraps around to a large number in the padding before the input.
  __device__ __forceinline__ u32 position(u32 window, u32 tap) const {
    return window * Stride + tap * Dilation - before;
  }
};

struct Place {
  u32 image, d, h, w;
};

template <class Depth, class Height, class Width>
struct Windows {
  using D = Depth;
  using H = Height;
  using W = Width;
  const D d;
  const H h;
  const W w;
  const i64 image_pitch;

  // The window with this row-major number, where each line of windows is cut into `runs`.
  __device__ __forceinline__ Place window(u32 number, u32 runs) const {
    const u32 line = number / runs, plane = line / h.count;
    return {plane / d.count, plane % d.count, line % h.count, number % runs};
  }

  static __device__ __forceinline__ Place tap(u32 number) {
    return {0, number / (W::taps * H::taps), number / W::taps % H::taps, number % W::taps};
  }

  __device__ __forceinline__ Place pixel(Place window, Place tap) const {
    return {window.image, d.position(window.d, tap.d), h.position(window.h, tap.h), w.position(window.w, tap.w)};
  }

  __device__ __forceinline__ bool holds(Place pixel) const {
    return (pixel.d < d.size) & (pixel.h < h.size) & (pixel.w < w.size);
  }

  __device__ __forceinline__ i64 offset(Place pixel) const {
    return pixel.image * image_pitch + int(pixel.d) * d.pitch + int(pixel.h) * h.pitch + int(pixel.w) * w.pitch;
  }
};

// The first channel that a filter reads, if a group has this many `Channels` and `Filters`. One group has `Filters` 0.
template <int Channels, int Filters>
__device__ __forceinline__ u32 first_channel(u32 filter) {
  if constexpr (Filters > 0) return filter / Filters * Channels;
  return 0;
}

// For `MmaProduct`: a matrix with a row for each window, which holds a group's channels of one tap after another.
template <class T, int Channels, int Filters, class Geometry>
struct WindowRows {
  const T* const from;
  const Geometry windows;

  __device__ __forceinline__ WindowRows for_column(int column) const {
    return {from + first_channel<Channels, Filters>(column), windows};
  }

  __device__ __forceinline__ const T* find(u32 row, u32 x, bool& valid) const {
    const Place pixel = windows.pixel(windows.window(row, windows.w.count), windows.tap(x / Channels));
    valid &= windows.holds(pixel);
    return from + (valid ? windows.offset(pixel) + x % Channels : 0);
  }
};

// Feeds `HopperProduct` a convolution's windows, which the tensor copy engine gathers.
#pragma once
#include "ptx_hopper.cuh"
#include "windows.cuh"

// Each tap starts a new step. Its last one is filled up with zeros, which meet the next tap's weights.
template <class T, int Channels, int Rank, class Geometry>
struct WindowTiles {
  static constexpr u32 depth = 128 / sizeof(T), tap_steps = (Channels - 1) / depth + 1;
  const TensorMap& map;
  const Geometry windows;

  static __device__ __forceinline__ int start(u32 step) {
    return step / tap_steps * Channels + step % tap_steps * depth;
  }

  __device__ __forceinline__ void load(void* to, Barrier& done, u32 row, u32 step) const {
    const Place first = windows.pixel(windows.window(row, windows.w.count), {}), tap = windows.tap(step / tap_steps);
    const int corner[] = {int(first.w), int(first.h), int(first.d)};
    const u16 shift[] = {u16(tap.w * Geometry::W::dilation), u16(tap.h * Geometry::H::dilation),
                         u16(tap.d * Geometry::D::dilation)};
    load_windows<Rank>(to, map, done, step % tap_steps * depth, corner, first.image, shift);
  }
};

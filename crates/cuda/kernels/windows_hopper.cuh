// Feeds `HopperProduct` a convolution's windows, which the tensor copy engine gathers.
#pragma once
#include "product.cuh"
#include "ptx_hopper.cuh"
#include "windows.cuh"

// Each tap starts a new step. Its last one is filled up with zeros, which meet the next tap's weights. If there are
// several groups, each must be whole steps.
template <class T, int Channels, int Filters, int Rank, class Geometry>
struct WindowTiles {
  static constexpr u32 depth = 128 / sizeof(T), tap_steps = (Channels - 1) / depth + 1;
  const TensorMap& map;
  const Geometry windows;

  static __device__ __forceinline__ int start(u32 step) {
    return step / tap_steps * Channels + step % tap_steps * depth;
  }

  __device__ __forceinline__ void load(void* to, Barrier& done, Corner at, u32 step) const {
    const Place first = windows.pixel(windows.window(at.row, windows.w.count), {}), tap = windows.tap(step / tap_steps);
    const int corner[] = {int(first.w), int(first.h), int(first.d)};
    const u16 shift[] = {u16(tap.w * Geometry::W::dilation), u16(tap.h * Geometry::H::dilation),
                         u16(tap.d * Geometry::D::dilation)};
    const u32 channel = first_channel<Channels, Filters>(at.column) + step % tap_steps * depth;
    load_windows<Rank>(to, map, done, channel, corner, first.image, shift);
  }
};

// The products of projection_tiles.cuh by Hopper's warpgroups, for blocks whose warps all have rows of their own.
#pragma once
#include "projection_tiles.cuh"
#include "ptx_hopper.cuh"

// One half of a panel is multiplied while the next is dequantized.
struct WarpgroupProducts {
  // Each warp is done with a step once it has issued the next one's first half, but the others may not have yet.
  static constexpr int lag = 1;

  static INLINE void publish() { fence_async_reads(); }

  template <class T, int N>
  static INLINE void multiply(float (&sums)[N], const u32 (&weights)[2][4], const uint4 (*tile)[8], int half) {
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < 2; ++i) wgmma<T>(sums, weights[i], tile_descriptor(tile) + 2 * (2 * half + i));
    commit_wgmma();
    wait_for_wgmma<1>();
  }

  template <int N>
  static INLINE void finish(float (&sums)[N]) {
    wait_for_wgmma<0>();
    pin_registers(sums);
  }
};

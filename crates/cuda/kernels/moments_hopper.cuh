// A cluster as the team of a slab that is being standardized.
#pragma once
#include "moments.cuh"
#include "ptx_hopper.cuh"

template <int Blocks>
struct SlabCluster {
  static constexpr int blocks = Blocks;

  static INLINE void publish() { sync_cluster_memory(); }

  // The sum of a published number over the blocks, in the same order in each.
  static INLINE float total(float* own) {
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < Blocks; ++rank) sum += *in_block(own, rank);
    return sum;
  }

  // A block's shared memory must stay until the others have read it.
  static INLINE void finish() { sync_cluster(); }
};

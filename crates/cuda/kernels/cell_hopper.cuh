// A cluster as the team of a recurrent layer.
#pragma once
#include "cell.cuh"
#include "ptx_hopper.cuh"

template <int Blocks>
struct ClusterTeam {
  static constexpr int kBlocks = Blocks;
  static INLINE void sync() { sync_cluster_memory(); }
  template <class T>
  static INLINE void share(T* to, T value) {
    for (int rank = 0; rank < Blocks; ++rank) *in_block(to, rank) = value;
  }
};

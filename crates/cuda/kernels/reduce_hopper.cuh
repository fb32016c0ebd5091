// Combines one value from each thread of a cluster, whose blocks share one row.
#pragma once
#include "ptx_hopper.cuh"
#include "reduce.cuh"

template <int Threads, int Blocks, class T, class Combine>
INLINE T reduce_cluster(T x, Combine combine) {
  __shared__ T own;
  x = reduce_row<Threads, Threads, 1>(x, combine);
  if (threadIdx.x == 0) own = x;
  sync_cluster_memory();
  x = across_lanes<Blocks>(*in_block(&own, threadIdx.x % Blocks), combine);
  // A block's shared memory must stay until the others have read it.
  sync_cluster();
  return x;
}

// A cluster as the team of a recurrent layer. Each block counts the bytes of the hidden state as they arrive, which is
// much quicker than a barrier of the cluster.
#pragma once
#include "cell.cuh"
#include "ptx_hopper.cuh"

template <int Blocks>
struct ClusterTeam : OneBlock {
  static constexpr int kBlocks = Blocks;
  // One for each copy of the hidden state.
  Barrier* arrived;
  u32 state_bytes;

  INLINE void start(u32 bytes) {
    __shared__ Barrier barriers[2];
    arrived = barriers;
    state_bytes = bytes;
    if (threadIdx.x == 0) {
      for (Barrier& barrier : barriers) barrier.init(1);
      barriers[0].arrive();
      barriers[1].arrive_expecting(bytes);
      fence_barrier_init();
    }
    sync_cluster_memory();
  }

  // No warp can be two steps ahead of another, since each step needs a part from every one.
  template <int, int, int, int, class Source>
  INLINE void wait(i64 step, const void*, Source) {
    arrived[step & 1].wait(step >> 1 & 1);
    if (threadIdx.x == 0) arrived[step & 1].arrive_expecting(state_bytes);
  }

  // A block's shared memory must outlast what is sent to it.
  INLINE void finish(i64 steps) {
    arrived[steps & 1].wait(steps >> 1 & 1);
    sync_cluster();
  }

  // The lanes that have one sequence gather the warp's four units, and share out the blocks to send them to.
  template <int Sequences, class T>
  INLINE void share(i64 step, T* to, T value) {
    const int lane = threadIdx.x % 32;
    struct {
      T at[4];
    } units;
    for (int unit = 0; unit < 4; ++unit) units.at[unit] = __shfl_sync(~0u, value, unit * kSplit + lane % kSplit);
    struct Words {
      u32 at[sizeof(T) / 4][4];
    };
    const Words words = bit_cast<Words>(units);
    u32* const first = reinterpret_cast<u32*>(to - lane / kSplit);
#pragma unroll
    for (int base = 0; base < Blocks; base += 32 / Sequences) {
      const int rank = base + lane / Sequences;
      for (int i = 0; i < sizeof(T) / 4; ++i) {
        if (rank < Blocks) send_to_block(rank, first + 4 * i, arrived[step & 1], words.at[i]);
      }
    }
  }
};

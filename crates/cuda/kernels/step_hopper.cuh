// How the blocks of step.cuh hand over their partial results on Hopper: as a cluster, into each other's shared memory.
#pragma once
#include "ptx_hopper.cuh"
#include "step.cuh"

template <class Kernel>
struct ThroughCluster {
  struct Shared {
    typename Kernel::Partials partials;
    Barrier arrived;
  };

  typename Kernel::Element* output;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared() + sizeof(typename Kernel::Shared));

  INLINE void begin(const Kernel& kernel) const {
    if (threadIdx.x == 0) {
      shared.arrived.init(1);
      shared.arrived.arrive_expecting(kernel.own_queries() * sizeof(shared.partials[0]));
      fence_barrier_init();
    }
    sync_cluster();
  }

  INLINE void send(const Kernel& kernel, int query, int at, Vector<float, 4> values) const {
    send_to_block(query % Kernel::blocks, shared.partials[query / Kernel::blocks][kernel.part].values + at,
                  shared.arrived, values.at);
  }

  INLINE void end(const Kernel& kernel) const {
    if (kernel.own_queries() == 0) return;
    shared.arrived.wait(0);
    kernel.merge(shared.partials, output);
  }
};

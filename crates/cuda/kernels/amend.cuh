// The first kernel of a graph, which gives the later ones other grids and arguments. The host writes the table.
#pragma once
#include "types.cuh"

// The driver provides these when it loads the kernel.
extern "C" __device__ int cudaGraphKernelNodeSetParam(u64 node, u64 offset, const void* value, u64 bytes);
extern "C" __device__ int cudaGraphKernelNodeSetGridDim(u64 node, dim3 grid);

// As in the driver crate's `amendments.rs`.
struct alignas(32) Amendment {
  u64 node, value;
  // Among the node's parameters. With no bytes, `value` is the grid: 32, 16 and 16 bits.
  u32 offset, bytes;
};

// The table ends with at least as many entries without a node as there are threads.
extern "C" __global__ void amend(const Amendment* table) {
  const Amendment* place = table + blockIdx.x * blockDim.x + threadIdx.x;
  for (Amendment next = *place; next.node != 0;) {
    const Amendment entry = next;
    const u64 value = entry.value;
    // The table is in the host's memory, so the next entry travels meanwhile.
    next = *(place += gridDim.x * blockDim.x);
    const dim3 grid(u32(value), u16(value >> 32), u16(value >> 48));
    const int error = entry.bytes == 0 ? cudaGraphKernelNodeSetGridDim(entry.node, grid)
                                       : cudaGraphKernelNodeSetParam(entry.node, entry.offset, &value, entry.bytes);
    if (error != 0) __trap();
  }
}

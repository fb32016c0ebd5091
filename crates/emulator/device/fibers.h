// Runs a kernel's threads on one CPU thread, switching between them where they wait for each other.
#pragma once

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#pragma GCC visibility push(default)
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxSharedBytes = 163 * 1024;

struct Launch {
  dim3 grid, block;
  unsigned dynamic_shared_bytes;
  void (*thread)(void* context);
  void* context;
  // Static shared memory, which each block finds full of garbage.
  char *static_shared_begin = nullptr, *static_shared_end = nullptr;
};

// Runs the blocks in order. Returns null, or a description of the fault that ended the launch. Not reentrant.
const char* run(const Launch& launch);

// A pattern that reads as NaN in every float type and as a large integer.
void fill_with_garbage(void* memory, unsigned long bytes);

// Ends the launch with a fault.
[[noreturn]] void fault(const char* what);

unsigned char* dynamic_shared();

// Waits at barrier `id` (0 to 15) for `threads` threads, or with 0 for all that have not returned. Gives the number
// of them that passed a true `vote`.
int barrier(int id, int threads, bool vote = false);

// Waits for the lanes in `mask`, then calls `combine` once with each one's `mine`; absent lanes are null.
void warp_meet(unsigned mask, void* mine, void (*combine)(void* const* lanes));

// Lets the block's other threads run.
void yield();

}  // namespace emulator
#pragma GCC visibility pop

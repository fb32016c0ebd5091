// The scheduler behind fibers.h. Threads run one after another on one stack; only a thread that waits keeps its own.
#include "../device/fibers.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#ifndef __x86_64__
#error "the emulator switches stacks with x86-64 code"
#endif

extern "C" void emulator_switch_stack(void** save, void* resume);
asm(R"(
  .text
  .hidden emulator_switch_stack
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024, kPage = 4096, kSharedAlignment = 1024;

struct Thread {
  dim3 index;
  void* stack;
  int barrier;  // The one it waits at, or -1.
  int votes;
  unsigned mask;  // The lanes it waits for.
  void (*combine)(void* const*);
};

struct Warp {
  unsigned alive, waiting;
  void* lanes[32];
};

struct Barrier {
  int arrived, votes, expected;
};

const Launch* launch;
Thread threads[kMaxThreads];
Warp warps[kMaxThreads / 32];
Barrier barriers[16];
int thread_count, started, alive, current, stacks_used;
bool backwards;
int ready[kMaxThreads];
unsigned ready_begin, ready_end;
void* scheduler_stack;
char *stacks, *shared_end;
char message[512];
__thread bool running __attribute__((tls_model("initial-exec")));
struct sigaction earlier_handlers[NSIG];

// Memory between two pages that no access may touch.
char* map_guarded(size_t bytes) {
  char* memory = (char*)mmap(nullptr, bytes + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  mprotect(memory + kPage, bytes, PROT_READ | PROT_WRITE);
  return memory + kPage;
}

void on_signal(int signal, siginfo_t* info, void*) {
  if (!running) {
    sigaction(signal, &earlier_handlers[signal], nullptr);  // The instruction faults again, for that handler.
    return;
  }
  char what[64];
  snprintf(what, sizeof what, signal == SIGFPE ? "integer division by zero" : "stray access at %p", info->si_addr);
  fault(what);
}

void set_up() {
  stacks = map_guarded(kMaxThreads * kStackBytes);
  size_t shared = (kMaxSharedBytes + kPage - 1) / kPage * kPage;
  shared_end = map_guarded(shared) + shared;
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier_handlers[SIGSEGV]);
  sigaction(SIGFPE, &action, &earlier_handlers[SIGFPE]);
}

void wake(int thread) { ready[ready_end++ % kMaxThreads] = thread; }

void suspend() { emulator_switch_stack(&threads[current].stack, scheduler_stack); }

void open_if_complete(int id) {
  Barrier& barrier = barriers[id];
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : alive)) return;
  for (int i = 0; i < thread_count; i++) {
    int thread = backwards ? thread_count - 1 - i : i;
    if (threads[thread].barrier != id) continue;
    threads[thread].barrier = -1;
    threads[thread].votes = barrier.votes;
    wake(thread);
  }
  barrier = {};
}

void meet_if_complete(int thread) {
  Warp& warp = warps[thread / 32];
  const Thread& me = threads[thread];
  unsigned group = me.mask & warp.alive;
  if ((warp.waiting & group) != group) return;
  void* lanes[32];
  for (int lane = 0; lane < 32; lane++) {
    const Thread& other = threads[thread / 32 * 32 + lane];
    lanes[lane] = group >> lane & 1 ? warp.lanes[lane] : nullptr;
    if (lanes[lane] && (other.mask != me.mask || other.combine != me.combine)) return;
  }
  if (me.combine) me.combine(lanes);
  warp.waiting &= ~group;
  for (int i = 0; i < 32; i++) {
    int lane = backwards ? 31 - i : i;
    if (lanes[lane]) wake(thread / 32 * 32 + lane);
  }
}

// A thread that has returned no longer holds up those that wait.
void retire(int thread) {
  Warp& warp = warps[thread / 32];
  warp.alive &= ~(1u << thread % 32);
  alive--;
  for (int lane = 0; warp.waiting && lane < 32; lane++) {
    if (warp.waiting >> lane & 1) meet_if_complete(thread / 32 * 32 + lane);
  }
  open_if_complete(0);
}

[[noreturn]] void run_new_threads() {
  while (started < thread_count) {
    current = backwards ? thread_count - 1 - started : started;
    started++;
    threadIdx = threads[current].index;
    launch->thread(launch->context);
    retire(current);
  }
  suspend();
  __builtin_unreachable();
}

// What `emulator_switch_stack` pops: six registers and a return address. Stacks are staggered across cache sets.
void* new_stack() {
  stacks_used++;
  void** top = (void**)(stacks + stacks_used * kStackBytes - stacks_used % 61 * 320);
  top[-2] = (void*)run_new_threads;
  return top - 8;
}

void run_block() {
  fill_with_garbage(dynamic_shared(), launch->dynamic_shared_bytes);
  fill_with_garbage(launch->static_shared_begin, launch->static_shared_end - launch->static_shared_begin);
  for (int first = 0; first < thread_count; first += 32) {
    warps[first / 32].alive = thread_count - first >= 32 ? ~0u : (1u << (thread_count - first)) - 1;
    warps[first / 32].waiting = 0;
  }
  memset(barriers, 0, sizeof barriers);
  alive = thread_count;
  started = stacks_used = ready_begin = ready_end = 0;
  // Each order of threads hides other missing barriers, so blocks take turns.
  backwards = (blockIdx.x ^ blockIdx.y ^ blockIdx.z) & 1;
  while (alive && !message[0]) {
    if (started < thread_count) {
      emulator_switch_stack(&scheduler_stack, new_stack());
    } else if (ready_begin != ready_end) {
      current = ready[ready_begin++ % kMaxThreads];
      threadIdx = threads[current].index;
      emulator_switch_stack(&scheduler_stack, threads[current].stack);
    } else {
      snprintf(message, sizeof message, "block (%u, %u, %u): %d threads wait at barriers or warp operations for ever",
               blockIdx.x, blockIdx.y, blockIdx.z, alive);
    }
  }
}

}  // namespace

const char* run(const Launch& next) {
  if (!stacks) set_up();
  launch = &next;
  gridDim = next.grid;
  blockDim = next.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  if (thread_count > kMaxThreads || next.dynamic_shared_bytes > kMaxSharedBytes) return "the block is too large";
  for (unsigned i = 0; i < unsigned(thread_count); i++) {
    threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    threads[i].barrier = -1;
  }
  message[0] = 0;
  running = true;
  unsigned long blocks = 1ul * gridDim.x * gridDim.y * gridDim.z;
  for (unsigned long i = 0; i < blocks && !message[0]; i++) {
    blockIdx = dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
    run_block();
  }
  running = false;
  return message[0] ? message : nullptr;
}

void fill_with_garbage(void* memory, unsigned long bytes) {
  const unsigned long pattern = 0xfffafffafffafffa;
  unsigned long at = 0;
  for (; at + 8 <= bytes; at += 8) memcpy((char*)memory + at, &pattern, 8);
  if (at < bytes) memcpy((char*)memory + at, &pattern, bytes - at);
}

void fault(const char* what) {
  snprintf(message, sizeof message, "block (%u, %u, %u), thread (%u, %u, %u): %s", blockIdx.x, blockIdx.y, blockIdx.z,
           threadIdx.x, threadIdx.y, threadIdx.z, what);
  suspend();
  __builtin_unreachable();
}

unsigned char* dynamic_shared() {
  size_t bytes = (launch->dynamic_shared_bytes + kSharedAlignment - 1) / kSharedAlignment * kSharedAlignment;
  return (unsigned char*)shared_end - bytes;
}

int barrier(int id, int expected, bool vote) {
  threads[current].barrier = id;
  barriers[id].arrived++;
  barriers[id].votes += vote;
  barriers[id].expected = expected;
  open_if_complete(id);
  suspend();
  return threads[current].votes;
}

void warp_meet(unsigned mask, void* mine, void (*combine)(void* const*)) {
  int lane = current % 32;
  if (!(mask >> lane & 1)) fault("a lane is missing from the mask of its own warp operation");
  threads[current].mask = mask;
  threads[current].combine = combine;
  warps[current / 32].lanes[lane] = mine;
  warps[current / 32].waiting |= 1u << lane;
  meet_if_complete(current);
  suspend();
}

void yield() {
  wake(current);
  suspend();
}

}  // namespace emulator

// What g++ calls when -fsanitize=alignment finds a misaligned access.
struct SourceLocation {
  const char* file;
  unsigned line, column;
};

extern "C" __attribute__((visibility("default"))) void __ubsan_handle_type_mismatch_v1(SourceLocation* at, void* to) {
  char what[256];
  snprintf(what, sizeof what, "misaligned access to %p at %s:%u", to, at->file, at->line);
  emulator::fault(what);
}

// What the parts of the stand-in share. Numbers and layouts are those of cuda.h.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

#include "../device/fibers.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kIllegalAddress = 700,
  kOutOfResources = 701,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
};

// As `Counters` in src/lib.rs.
struct Counters {
  uint64_t calls, kernel_launches, library_calls, graph_launches, graphs_built, patches, allocations, copies,
      synchronizations, compilations;
};
extern thread_local Counters counters;

// Holds the one lock for the length of a call, and says whether the call may go on.
struct Call {
  explicit Call(Status failure_to_inject);
  std::lock_guard<std::recursive_mutex> lock;
  Status status;
};

// Opens a function that needs a current context. One that can fail on a real GPU names how, for tests to provoke.
#define ENTER(failure_to_inject) \
  Call call(failure_to_inject);  \
  if (call.status) return call.status

// Explains a misuse on standard error.
Status refuse(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));

constexpr size_t kMemoryBytes = size_t(16) << 30;
enum class Memory { kDevice, kPinned };
bool is_inside(Memory kind, const void* start, size_t bytes);
// Whether the slack between each device allocation and its guard page is untouched.
bool red_zones_hold();

struct Function {
  char name[256];
  void (*thread)(void* arguments);
  const unsigned* parameter_bytes;  // Ends in 0.
  char *static_shared_begin, *static_shared_end;
  unsigned most_dynamic_shared_bytes;
};

struct Stream;
using Work = std::function<Status()>;
// Adds to the stream's queue, or to the graph that it is capturing. `launches` counts the former.
Status enqueue(Stream* stream, Work work, uint64_t& launches);
Status drain(Stream* stream);
void drain_all_streams();

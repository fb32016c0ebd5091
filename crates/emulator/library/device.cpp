// The device, its context, and the controls for tests.
#include <cstdarg>
#include <cstdio>
#include <utility>

#include "library.h"

thread_local Counters counters;

namespace {
std::recursive_mutex mutex;
thread_local void* current_context;
uint64_t calls_until_failure;
}  // namespace

Call::Call(Status failure_to_inject) : lock(mutex), status(kSuccess) {
  counters.calls++;
  if (!current_context) status = refuse(kInvalidContext, "the thread has no current context");
  if (failure_to_inject && calls_until_failure && --calls_until_failure == 0) status = failure_to_inject;
}

Status refuse(Status status, const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "emulator: %s\n", text);
  return status;
}

EXPORT Counters emulator_take_counters() { return std::exchange(counters, {}); }

EXPORT bool emulator_fail_call(uint64_t nth) {
  std::lock_guard lock(mutex);
  return std::exchange(calls_until_failure, nth) != 0;
}

EXPORT Status cuInit(unsigned) { return kSuccess; }
EXPORT Status cuDriverGetVersion(int* version) { return *version = 13000, kSuccess; }
EXPORT Status cuDeviceGetCount(int* count) { return *count = 1, kSuccess; }
EXPORT Status cuDeviceGet(int* device, int ordinal) { return *device = 0, ordinal ? kInvalidDevice : kSuccess; }
EXPORT Status cuDeviceGetName(char* name, int bytes, int) { return snprintf(name, bytes, "Emulated GPU"), kSuccess; }
EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kMemoryBytes, kSuccess; }
EXPORT Status cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, kSuccess; }
EXPORT Status cuCtxGetCurrent(void** context) { return counters.calls++, *context = current_context, kSuccess; }
EXPORT Status cuCtxSetCurrent(void* context) { return counters.calls++, current_context = context, kSuccess; }

EXPORT Status cuGetErrorString(Status status, const char** text) {
  *text = status == kIllegalAddress ? "a kernel faulted in the emulator" : "the emulator refused the call";
  return kSuccess;
}

// An A100's figures, but with few multiprocessors so that small tests fill them.
EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int) {
  const int known[][2] = {
      {13, 1410000},                    // Clock, in kHz.
      {16, 8},                          // Multiprocessors.
      {36, 1215000},                    // Memory clock, in kHz.
      {37, 5120},                       // Memory bus, in bits.
      {38, 40 << 20},                   // L2 cache.
      {75, 8},                          // Compute capability, major
      {76, 0},                          // and minor.
      {97, emulator::kMaxSharedBytes},  // Shared memory of a block.
  };
  for (auto [name, answer] : known) {
    if (name == attribute) return *value = answer, kSuccess;
  }
  return refuse(kInvalidValue, "device attribute %d is not emulated", attribute);
}

EXPORT Status cuTensorMapEncodeIm2col() { return refuse(kNotSupported, "tensor maps need compute capability 9.0"); }
EXPORT Status cuTensorMapEncodeTiled() { return refuse(kNotSupported, "tensor maps need compute capability 9.0"); }

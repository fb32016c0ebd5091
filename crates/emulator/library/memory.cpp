// Device and pinned memory, and copies. An allocation ends just before a guard page, and starts as garbage.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <string>

#include "library.h"

namespace {

constexpr size_t kPage = 4096, kAlignment = 256;
// Filling more would make a test pay for memory that it never touches.
constexpr size_t kMostGarbageBytes = 16 << 20;
constexpr char kRedZone = 0x5a;

struct Allocation {
  Memory kind;
  size_t bytes;
  char* mapping;  // Null for a caller's pages.
  size_t mapped_bytes;
};

std::map<const char*, Allocation>& allocations = *new std::map<const char*, Allocation>;
std::atomic<size_t> device_bytes;

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

Status allocate(Memory kind, char** start, size_t bytes) {
  if (bytes == 0) return refuse(kInvalidValue, "an allocation of no bytes");
  if (bytes > kMemoryBytes - device_bytes) return kOutOfMemory;
  size_t padded = round_up(bytes, kAlignment), usable = round_up(bytes, kPage), mapped = usable + 2 * kPage;
  char* mapping = (char*)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return kOutOfMemory;
  mprotect(mapping + kPage, usable, PROT_READ | PROT_WRITE);
  *start = mapping + kPage + usable - padded;
  emulator::fill_with_garbage(*start, std::min(bytes, kMostGarbageBytes));
  memset(*start + bytes, kRedZone, padded - bytes);
  allocations[*start] = {kind, bytes, mapping, mapped};
  if (kind == Memory::kDevice) device_bytes += bytes;
  counters.allocations++;
  return kSuccess;
}

Status release(Memory kind, const char* start) {
  drain_all_streams();
  auto found = allocations.find(start);
  if (found == allocations.end() || found->second.kind != kind) return refuse(kInvalidValue, "a bad free of %p", start);
  if (found->second.mapping) munmap(found->second.mapping, found->second.mapped_bytes);
  if (kind == Memory::kDevice) device_bytes -= found->second.bytes;
  allocations.erase(found);
  return kSuccess;
}

Status check_device_range(const char* start, size_t bytes) {
  if (is_inside(Memory::kDevice, start, bytes)) return kSuccess;
  return refuse(kInvalidValue, "%zu bytes at %p are not inside one device allocation", bytes, start);
}

Status enqueue_copy(Stream* stream, char* to, const char* from, size_t bytes) {
  return enqueue(stream, [=] { return memcpy(to, from, bytes), kSuccess; }, counters.copies);
}

}  // namespace

bool is_inside(Memory kind, const void* start, size_t bytes) {
  auto next = allocations.upper_bound((const char*)start);
  if (next == allocations.begin()) return false;
  auto& [base, allocation] = *--next;
  return allocation.kind == kind && (const char*)start + bytes <= base + allocation.bytes;
}

bool red_zones_hold() {
  static const std::string intact(kAlignment, kRedZone);
  bool hold = true;
  for (auto& [start, allocation] : allocations) {
    size_t slack = -allocation.bytes % kAlignment;
    if (!allocation.mapping || memcmp(start + allocation.bytes, intact.data(), slack) == 0) continue;
    refuse(kIllegalAddress, "a write past the end of the %zu bytes at %p", allocation.bytes, start);
    memset(const_cast<char*>(start) + allocation.bytes, kRedZone, slack);
    hold = false;
  }
  return hold;
}

EXPORT size_t emulator_allocated_bytes() { return device_bytes; }

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(kSuccess);
  *free = kMemoryBytes - device_bytes;
  *total = kMemoryBytes;
  return kSuccess;
}

EXPORT Status cuMemAlloc_v2(char** start, size_t bytes) {
  ENTER(kOutOfMemory);
  return allocate(Memory::kDevice, start, bytes);
}

EXPORT Status cuMemFree_v2(char* start) {
  ENTER(kSuccess);
  return release(Memory::kDevice, start);
}

EXPORT Status cuMemHostAlloc(char** start, size_t bytes, unsigned) {
  ENTER(kOutOfMemory);
  return allocate(Memory::kPinned, start, bytes);
}

EXPORT Status cuMemHostRegister_v2(char* start, size_t bytes, unsigned) {
  ENTER(kOutOfMemory);
  allocations[start] = {Memory::kPinned, bytes, nullptr, 0};
  counters.allocations++;
  return kSuccess;
}

EXPORT Status cuMemFreeHost(char* start) {
  ENTER(kSuccess);
  return release(Memory::kPinned, start);
}

EXPORT Status cuMemHostUnregister(char* start) { return cuMemFreeHost(start); }

EXPORT Status cuMemHostGetDevicePointer_v2(char** address, char* start, unsigned) {
  ENTER(kSuccess);
  *address = start;
  return is_inside(Memory::kPinned, start, 1) ? kSuccess : kInvalidValue;
}

// Like the driver, these finish a copy that involves pageable memory before they return.
EXPORT Status cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  ENTER(kOutOfResources);
  if (Status status = check_device_range(to, bytes)) return status;
  enqueue_copy(stream, to, from, bytes);
  return is_inside(Memory::kPinned, from, bytes) ? kSuccess : drain(stream);
}

EXPORT Status cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  ENTER(kOutOfResources);
  if (Status status = check_device_range(from, bytes)) return status;
  enqueue_copy(stream, to, from, bytes);
  return is_inside(Memory::kPinned, to, bytes) ? kSuccess : drain(stream);
}

EXPORT Status cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  ENTER(kOutOfResources);
  if (check_device_range(to, bytes) || check_device_range(from, bytes)) return kInvalidValue;
  if (to < from + bytes && from < to + bytes) return refuse(kInvalidValue, "a copy between overlapping ranges");
  return enqueue_copy(stream, to, from, bytes);
}

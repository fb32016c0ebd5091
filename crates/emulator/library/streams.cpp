// Streams, events, launches and graphs. Work runs as late as it may, which exposes a missing wait.
#include <chrono>
#include <cstring>
#include <deque>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "library.h"

using Clock = std::chrono::steady_clock;

struct Graph {
  std::vector<Work> nodes;
};

struct Stream {
  std::deque<Work> queue;
  uint64_t queued = 0, done = 0;
  Status failure = kSuccess;  // Unlike the driver's, it is forgotten once reported, so that other tests go on.
  Graph* capture = nullptr;
  uintptr_t last_node = 0;  // A node is its position in the graph plus one.
};

// A place in a stream.
struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();
};

struct LaunchAttribute {
  int id;
  alignas(8) int is_on;
  void* device_node;
};

struct LaunchConfig {
  dim3 grid, block;
  unsigned shared_bytes;
  Stream* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNode {
  Function* function;
  dim3 grid, block;
  unsigned shared_bytes;
  void** arguments;
};

// A kernel with its own copy of the arguments. Its address is the handle through which the device changes it.
struct Invocation {
  KernelNode node;
  std::vector<std::vector<char>> arguments;
};

namespace {

// Parameters are said to lie this far apart.
constexpr size_t kParameterPitch = 16;

// Streams are never freed, since events may outlive them. The first stands for the default streams.
std::list<Stream>& streams = *new std::list<Stream>(1);
uint64_t uncounted;

Stream& resolve(Stream* stream) { return uintptr_t(stream) <= 2 ? streams.front() : *stream; }

void run_until(Stream& stream, uint64_t position) {
  while (stream.done < position && !stream.queue.empty()) {
    Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    if (!stream.failure) stream.failure = work();
    stream.done++;
  }
}

void run_until(const Event& event) {
  if (event.stream) run_until(*event.stream, event.position);
}

Status check_geometry(const KernelNode& node) {
  auto [grid, block] = std::pair(node.grid, node.block);
  uint64_t threads = uint64_t(block.x) * block.y * block.z;
  bool fits = grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536 && threads &&
              threads <= 1024 && block.z <= 64 && node.shared_bytes <= node.function->most_dynamic_shared_bytes;
  if (fits) return kSuccess;
  return refuse(kInvalidValue, "%s can't have (%u, %u, %u) blocks of %lu threads with %u bytes of shared memory",
                node.function->name, grid.x, grid.y, grid.z, threads, node.shared_bytes);
}

// Copies the arguments, whose list sardonyx-driver ends in a null.
Status make_work(const KernelNode& node, Work& work, void** device_node = nullptr) {
  if (Status status = check_geometry(node)) return status;
  const Function& function = *node.function;
  std::vector<std::vector<char>> arguments;
  size_t count = 0;
  for (; function.parameter_bytes[count] && node.arguments[count]; count++) {
    char* argument = (char*)node.arguments[count];
    arguments.emplace_back(argument, argument + function.parameter_bytes[count]);
  }
  if (function.parameter_bytes[count] || node.arguments[count]) {
    return refuse(kInvalidValue, "%s has another number of parameters than it was given", function.name);
  }
  auto invocation = std::make_shared<Invocation>(Invocation{node, std::move(arguments)});
  if (device_node) *device_node = invocation.get();
  work = [invocation, &function] {
    auto& [node, arguments] = *invocation;
    std::vector<void*> pointers;
    for (auto& argument : arguments) pointers.push_back(argument.data());
    const char* fault = emulator::run({node.grid, node.block, node.shared_bytes, function.thread, pointers.data(),
                                       function.static_shared_begin, function.static_shared_end});
    if (!fault && !red_zones_hold()) fault = "it wrote past an allocation";
    return fault ? refuse(kIllegalAddress, "%s: %s", function.name, fault) : kSuccess;
  };
  return kSuccess;
}

}  // namespace

Status enqueue(Stream* handle, Work work, uint64_t& launches) {
  Stream& stream = resolve(handle);
  if (stream.capture) {
    stream.capture->nodes.push_back(std::move(work));
    stream.last_node = stream.capture->nodes.size();
  } else {
    stream.queue.push_back(std::move(work));
    stream.queued++;
    launches++;
  }
  return kSuccess;
}

Status drain(Stream* handle) {
  Stream& stream = resolve(handle);
  if (stream.capture) return refuse(kCaptureUnsupported, "a wait for a stream that is being captured");
  run_until(stream, stream.queued);
  return std::exchange(stream.failure, kSuccess);
}

void drain_all_streams() {
  for (Stream& stream : streams) run_until(stream, stream.queued);
}

EXPORT Status cuStreamCreate(Stream** stream, unsigned) {
  ENTER(kOutOfMemory);
  *stream = &streams.emplace_back();
  return kSuccess;
}

EXPORT Status cuStreamDestroy_v2(Stream* stream) {
  ENTER(kSuccess);
  return drain(stream);
}

EXPORT Status cuStreamSynchronize(Stream* stream) {
  ENTER(kSuccess);
  counters.synchronizations++;
  return drain(stream);
}

EXPORT Status cuCtxSynchronize() {
  ENTER(kSuccess);
  for (Stream& stream : streams) {
    if (stream.capture) return refuse(kCaptureUnsupported, "a wait for the device while a stream is being captured");
  }
  drain_all_streams();
  return kSuccess;
}

EXPORT Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  ENTER(kSuccess);
  return enqueue(stream, [event = *event] { return run_until(event), kSuccess; }, uncounted);
}

EXPORT Status cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  ENTER(kSuccess);
  return enqueue(stream, [=] { return function(data), kSuccess; }, uncounted);
}

EXPORT Status cuEventCreate(Event** event, unsigned) {
  ENTER(kOutOfMemory);
  *event = new Event;
  return kSuccess;
}

EXPORT Status cuEventDestroy_v2(Event* event) {
  ENTER(kSuccess);
  delete event;
  return kSuccess;
}

EXPORT Status cuEventRecord(Event* event, Stream* stream) {
  ENTER(kSuccess);
  enqueue(stream, [time = event->time] { return *time = Clock::now(), kSuccess; }, uncounted);
  event->stream = &resolve(stream);
  event->position = event->stream->queued;
  return kSuccess;
}

EXPORT Status cuEventSynchronize(Event* event) {
  ENTER(kSuccess);
  run_until(*event);
  return kSuccess;
}

EXPORT Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  ENTER(kSuccess);
  if (!end->stream || end->stream->done < end->position) return refuse(kInvalidValue, "an event has not happened");
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return kSuccess;
}

EXPORT Status cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  ENTER(kOutOfResources);
  constexpr int kDeviceUpdatable = 13;
  bool is_updatable = config->attribute_count && config->attributes->id == kDeviceUpdatable;
  if (config->attribute_count > is_updatable) return refuse(kNotSupported, "these attributes need capability 9.0");
  if (is_updatable && !resolve(config->stream).capture) return refuse(kInvalidValue, "only nodes can be updated");
  Work work;
  Status status = make_work({function, config->grid, config->block, config->shared_bytes, arguments}, work,
                            is_updatable ? &config->attributes->device_node : nullptr);
  return status ? status : enqueue(config->stream, std::move(work), counters.kernel_launches);
}

EXPORT Status cuStreamBeginCapture_v2(Stream* stream, int) {
  ENTER(kOutOfMemory);
  if (stream->capture) return refuse(kCaptureUnsupported, "the stream is already being captured");
  stream->capture = new Graph;
  stream->last_node = 0;
  return kSuccess;
}

EXPORT Status cuStreamGetCaptureInfo_v3(Stream* stream, int* status, void*, void*, uintptr_t** nodes, void*,
                                        size_t* count) {
  ENTER(kSuccess);
  *status = stream->capture != nullptr;
  *nodes = &stream->last_node;
  *count = stream->last_node != 0;
  return kSuccess;
}

EXPORT Status cuStreamEndCapture(Stream* stream, Graph** graph) {
  ENTER(kSuccess);
  *graph = std::exchange(stream->capture, nullptr);
  return *graph ? kSuccess : refuse(kInvalidValue, "the stream is not being captured");
}

EXPORT Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  ENTER(kOutOfMemory);
  *executable = new Graph(*graph);
  counters.graphs_built++;
  return kSuccess;
}

EXPORT Status cuGraphDestroy(Graph* graph) {
  ENTER(kSuccess);
  delete graph;
  return kSuccess;
}

EXPORT Status cuGraphExecDestroy(Graph* executable) { return cuGraphDestroy(executable); }

EXPORT Status cuGraphExecKernelNodeSetParams_v2(Graph* executable, uintptr_t node, const KernelNode* parameters) {
  ENTER(kOutOfResources);
  counters.patches++;
  return make_work(*parameters, executable->nodes.at(node - 1));
}

EXPORT Status cuFuncGetParamInfo(Function* function, size_t index, size_t* offset, size_t* bytes) {
  ENTER(kSuccess);
  *offset = index * kParameterPitch, *bytes = function->parameter_bytes[index];
  return kSuccess;
}

// These two are called by kernels.
EXPORT Status cudaGraphKernelNodeSetParam(Invocation* invocation, size_t offset, const void* value, size_t bytes) {
  std::vector<char>& argument = invocation->arguments.at(offset / kParameterPitch);
  if (offset % kParameterPitch + bytes > argument.size()) return kInvalidValue;
  return memcpy(&argument[offset % kParameterPitch], value, bytes), kSuccess;
}

EXPORT Status cudaGraphKernelNodeSetGridDim(Invocation* invocation, dim3 grid) {
  invocation->node.grid = grid;
  return check_geometry(invocation->node);
}

EXPORT Status cuGraphUpload(Graph*, Stream*) {
  ENTER(kOutOfResources);
  return kSuccess;
}

EXPORT Status cuGraphLaunch(Graph* executable, Stream* stream) {
  ENTER(kOutOfResources);
  for (const Work& work : executable->nodes) enqueue(stream, work, uncounted);
  counters.graph_launches++;
  return kSuccess;
}

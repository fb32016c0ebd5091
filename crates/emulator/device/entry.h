// Lets the stand-in driver call a kernel whose parameters it does not know.
#pragma once

namespace emulator {

template <auto Kernel, class = decltype(Kernel)>
struct Entry;

template <auto Kernel, class... Parameters>
struct Entry<Kernel, void (*)(Parameters...)> {
  static constexpr unsigned parameter_bytes[] = {sizeof(Parameters)..., 0};

  template <int... Positions>
  static void call(void** arguments) {
    Kernel(*static_cast<Parameters*>(arguments[Positions])...);
  }

  static void thread(void* arguments) {
    call<__integer_pack(int(sizeof...(Parameters)))...>(static_cast<void**>(arguments));
  }
};

struct Exports {
  void (*thread)(void* arguments);
  const unsigned* parameter_bytes;
  char *static_shared_begin, *static_shared_end;
};

}  // namespace emulator

// The linker's bounds of the statics that have no initializer.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

#define EMULATOR_EXPORT(kernel)                                                                  \
  extern "C" __attribute__((visibility("default"))) const emulator::Exports emulator_exports = { \
      emulator::Entry<kernel>::thread, emulator::Entry<kernel>::parameter_bytes, __bss_start, _end};

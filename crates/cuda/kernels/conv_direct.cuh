// The convolution without tensor cores, for few channels in a group. A thread computes `V` neighbouring filters of one
// group for `Run` neighbouring windows, which share the pixels that they overlap on.
#pragma once
#include "product.cuh"
#include "windows.cuh"

// The weights are `[taps.., Depth, Filters]` if `Packed`, else `[Filters, taps.., Depth]`. A load takes `Inputs`
// neighbouring channels. If each filter has a channel of its own, these are those of the thread's filters.
// A thread holds the pixels under `Held` taps of the last axis at a time. `Run` is 1 if that axis is dilated.
template <class T, int Filters, int Groups, int Depth, bool Packed, int V, int Inputs, int Run, int Held,
          class Geometry>
struct DirectConv {
  using D = typename Geometry::D;
  using H = typename Geometry::H;
  using W = typename Geometry::W;
  static constexpr bool depthwise = Depth == 1 && Filters == Groups;
  static constexpr int summed = depthwise ? 1 : Inputs;
  static_assert(Depth % summed == 0 && (!depthwise || Inputs == V));
  static constexpr int filter_pitch = Packed ? 1 : D::taps * H::taps * W::taps * Depth;
  static constexpr int channel_step = Packed ? Filters : 1;
  using Sums = float[Run][V];

  const Geometry windows;
  const i64 channel_pitch;

  __device__ __forceinline__ Vector<T, Inputs> read(const T* x, Place window, Place tap) const {
    const Place pixel = windows.pixel(window, tap);
    return windows.holds(pixel) ? load<Inputs>(x + windows.offset(pixel)) : Vector<T, Inputs>{};
  }

  static __device__ __forceinline__ Vector<T, V> filters(const T* weights, u32 tap, u32 channel) {
    weights += (tap * Depth + channel) * channel_step;
    if constexpr (Packed) return load<V>(weights);
    Vector<T, V> gathered;
#pragma unroll
    for (int i = 0; i < V; ++i) gathered.at[i] = weights[i * filter_pitch];
    return gathered;
  }

  // Adds `Taps` taps along the last axis from `tap` on, for the channels of one load.
  template <int Taps>
  __device__ __forceinline__ void add_taps(Sums& sums, const T* x, const T* weights, Place window, Place tap) const {
    const u32 first = tap.w;
    Vector<T, Inputs> pixels[(Run - 1) * W::stride + Taps];
#pragma unroll
    for (auto& pixel : pixels) pixel = read(x, window, tap), ++tap.w;
#pragma unroll
    for (int term = 0; term < Taps * summed; ++term) {
      const auto factors = filters(weights, first + term / summed, term % summed);
#pragma unroll
      for (int i = 0; i < Run * V; ++i) {
        const T input = pixels[i / V * W::stride + term / summed].at[depthwise ? i % V : term % summed];
        sums[i / V][i % V] = fmaf(float(input), float(factors.at[i % V]), sums[i / V][i % V]);
      }
    }
  }

  __device__ __forceinline__ void add_line(Sums& sums, const T* x, const T* weights, Place window, Place tap) const {
#pragma unroll 1
    for (tap.w = 0; tap.w + Held <= W::taps; tap.w += Held) add_taps<Held>(sums, x, weights, window, tap);
    if constexpr (W::taps % Held > 0) add_taps<W::taps % Held>(sums, x, weights, window, tap);
  }

  // `lines` counts the lines of windows in the whole batch.
  template <class Epilogue>
  __device__ __forceinline__ void run(const T* x, const T* weights, u32 lines, Epilogue epilogue) const {
    release_dependents();
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, runs = (windows.w.count - 1) / Run + 1;
    const u32 filter = thread % (Filters / V) * V, number = thread / (Filters / V);
    Place window = windows.window(number, runs);
    window.w *= Run;
    wait_for_inputs();
    if (number >= lines * runs) return;

    const u32 line_start = number / runs * windows.w.count;
    Pending<Epilogue> pending[Run];
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      pending[i].template start<V>(epilogue, line_start + window.w + i, filter, line_start + windows.w.count, Filters);
    }
    Sums sums = {};
    constexpr int loads = Depth / summed, parts = D::taps * H::taps * loads;
    constexpr int unrolled = parts * W::taps * summed <= 36 ? parts : summed > 1 || Depth % 4 ? 1 : 4;
#pragma unroll unrolled
    for (u32 part = 0; part < parts; ++part) {
      const u32 tap = part / loads * W::taps, channel = part % loads * summed;
      add_line(sums, x + (filter / (Filters / Groups) * Depth + channel) * channel_pitch,
               weights + (tap * Depth + channel) * channel_step + filter * filter_pitch, window, windows.tap(tap));
    }
#pragma unroll
    for (int i = 0; i < Run; ++i) pending[i].end(sums[i]);
  }
};

// The convolution without tensor cores, for few channels in a group. A thread computes `V` neighbouring filters of one
// group for `Run` neighbouring windows, which share the pixels that they overlap on.
#pragma once
#include "product.cuh"
#include "windows.cuh"

// The weights are `[taps.., Depth, Filters]` if `Packed`, else `[Filters, taps.., Depth]`. If each filter has a channel
// of its own, `V` may span groups, and the channels must then be neighbours in memory. `Run` is 1 unless the last axis
// has few taps and no dilation.
template <class T, int Filters, int Groups, int Depth, bool Packed, int V, int Run, class Geometry>
struct DirectConv {
  using D = typename Geometry::D;
  using H = typename Geometry::H;
  using W = typename Geometry::W;
  static constexpr bool depthwise = Depth == 1 && Filters == Groups;
  static constexpr int inputs = depthwise ? V : 1;
  static constexpr int filter_pitch = Packed ? 1 : D::taps * H::taps * W::taps * Depth;
  static constexpr int channel_step = Packed ? Filters : 1;
  using Sums = float[Run][V];

  const Geometry windows;
  const i64 channel_pitch;

  __device__ __forceinline__ Vector<T, inputs> read(const T* x, Place window, Place tap) const {
    const Place pixel = windows.pixel(window, tap);
    return windows.holds(pixel) ? load<inputs>(x + windows.offset(pixel)) : Vector<T, inputs>{};
  }

  static __device__ __forceinline__ Vector<T, V> filters(const T* weights, u32 tap) {
    weights += tap * (Depth * channel_step);
    if constexpr (Packed) return load<V>(weights);
    Vector<T, V> gathered;
#pragma unroll
    for (int i = 0; i < V; ++i) gathered.at[i] = weights[i * filter_pitch];
    return gathered;
  }

  static __device__ __forceinline__ void add(float (&sums)[V], Vector<T, inputs> x, Vector<T, V> weights) {
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] = fmaf(float(x.at[i % inputs]), float(weights.at[i]), sums[i]);
  }

  // Adds the taps along the last axis, for one channel.
  __device__ __forceinline__ void add_line(Sums& sums, const T* x, const T* weights, Place window, Place tap) const {
    if constexpr (Run == 1) {
#pragma unroll 8
      for (tap.w = 0; tap.w < W::taps; ++tap.w) {
        add(sums[0], read(x, window, tap), filters(weights, tap.w));
      }
    } else {
      Vector<T, inputs> pixels[(Run - 1) * W::stride + W::taps];
#pragma unroll
      for (auto& pixel : pixels) pixel = read(x, window, tap), ++tap.w;
#pragma unroll
      for (int w = 0; w < W::taps; ++w) {
        const auto factors = filters(weights, w);
#pragma unroll
        for (int i = 0; i < Run; ++i) add(sums[i], pixels[i * W::stride + w], factors);
      }
    }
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
    constexpr int parts = D::taps * H::taps * Depth, unrolled = parts * W::taps <= 32 ? parts : Depth % 4 ? 1 : 4;
#pragma unroll unrolled
    for (u32 part = 0; part < parts; ++part) {
      const u32 tap = part / Depth * W::taps, channel = part % Depth;
      add_line(sums, x + (filter / (Filters / Groups) * Depth + channel) * channel_pitch,
               weights + (tap * Depth + channel) * channel_step + filter * filter_pitch, window, windows.tap(tap));
    }
#pragma unroll
    for (int i = 0; i < Run; ++i) pending[i].end(sums[i]);
  }
};

// The convolution of a large image with few channels, on any GPU's tensor cores. A block loads the patch under its
// windows once, where a product over gathered windows would load each pixel again for every tap.
#pragma once
#include "product.cuh"
#include "windows.cuh"

// A block computes `Height` lines of 16 windows for `Columns` filters, and each of its warps two of those lines.
// The weights are `[filters, taps.., Channels]`. A thread finishes `V` neighbouring filters, at least two.
template <class T, int Channels, int Height, int Columns, int V, class Geometry>
struct PatchConv {
  using H = typename Geometry::H;
  using W = typename Geometry::W;
  using Sum = typename ProductTypes<T>::Sum;
  using Weight = typename ProductTypes<T>::Weight;
  using Sums = Sum[2][Columns / 8][4];

  static constexpr int threads = 16 * Height, chunk = 16 / sizeof(T);
  static constexpr int lines = (Height - 1) * H::stride + (H::taps - 1) * H::dilation + 1;
  static constexpr int line = 15 * W::stride + (W::taps - 1) * W::dilation + 1;
  // In chunks of 16 bytes. A step takes two, so an odd depth is followed by one of zeros in both operands.
  static constexpr int chunks = Channels / chunk, depth = H::taps * W::taps * chunks, steps = (depth + 1) / 2;
  static_assert(Columns % 16 == 0 && Columns % (4 * V) == 0);

  // Rows of an odd length start in different banks.
  struct Shared {
    uint4 pixels[lines * line][chunks | 1], filters[Columns][2 * steps + 1];
  };

  const Geometry windows;
  const u32 n;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  // `mma` leaves a thread two neighbouring columns out of every eight. In this order they are V neighbouring filters.
  static __device__ __forceinline__ u32 filter_of(u32 column) {
    return column / (4 * V) * (4 * V) + column % 8 / 2 * V + column % (4 * V) / 8 * 2 + column % 2;
  }

  __device__ __forceinline__ void copy_filters(const Weight* weights, u32 first) const {
    for (u32 i = threadIdx.x; i < Columns * (2 * steps + 1); i += threads) {
      const u32 column = i / (2 * steps + 1), c = i % (2 * steps + 1), filter = min(first + filter_of(column), n - 1);
      copy_async(&shared.filters[column][c], weights + (filter * depth + min(c, depth - 1u)) * chunk, c < depth);
    }
  }

  __device__ __forceinline__ void copy_patch(const T* x, Place window) const {
    const Place corner = windows.pixel(window, {});
    for (u32 i = threadIdx.x; i < lines * line * chunks; i += threads) {
      const Place pixel{corner.image, 0, corner.h + i / chunks / line, corner.w + i / chunks % line};
      const bool valid = windows.holds(pixel);
      copy_async(&shared.pixels[i / chunks][i % chunks], x + (valid ? windows.offset(pixel) + i % chunks * chunk : 0),
                 valid);
    }
  }

  // From a window's first chunk to the one with this number.
  static __device__ __forceinline__ int distance(int number) {
    const Place tap = Geometry::tap(number / chunks);
    return (tap.h * H::dilation * line + tap.w * W::dilation) * (chunks | 1) + number % chunks;
  }

  __device__ __forceinline__ void multiply(Sums& sums) const {
    const uint4* const window = shared.pixels[2 * warp * H::stride * line + lane % 16 * W::stride];
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      u32 a[2][4], b[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4* const own = window + i * H::stride * line * (chunks | 1);
        const uint4* const second = 2 * step + 1 < depth ? own + distance(2 * step + 1) : &shared.filters[0][depth];
        load_operand<T>(a[i], lane < 16 ? own + distance(2 * step) : second);
      }
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) {
        if (j % 2 == 0) load_operand<T>(b, &shared.filters[8 * j + lane % 16][2 * step + lane / 16]);
#pragma unroll
        for (int i = 0; i < 2; ++i) mma<T>(sums[i][j], a[i], b[j % 2], b[j % 2 + 2]);
      }
    }
  }

  template <class Epilogue>
  __device__ __forceinline__ void finish(const Sums& sums, Place window, u32 first, Epilogue& epilogue) const {
#pragma unroll
    for (int band = 0; band < Columns / (4 * V); ++band) {
      const u32 filter = first + (4 * band + lane % 4) * V;
      Pending<Epilogue> pending[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 h = window.h + 2 * warp + i / 2, w = window.w + i % 2 * 8 + lane / 4;
        const bool inside = h < windows.h.count && w < windows.w.count;
        const u32 row = inside ? (window.image * windows.h.count + h) * windows.w.count + w : 0;
        pending[i].start(epilogue, row, min(filter, n - V), inside && filter < n);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum values[V];
#pragma unroll
        for (int e = 0; e < V; ++e) values[e] = sums[i / 2][(band * V + e) / 2][i % 2 * 2 + e % 2];
        pending[i].end(values);
      }
    }
  }

  template <class Epilogue>
  __device__ __forceinline__ void run(const T* x, const Weight* weights, Epilogue epilogue) const {
    release_dependents();
    const u32 parts = (n - 1) / Columns + 1, across = (windows.w.count - 1) / 16 + 1;
    const u32 down = (windows.h.count - 1) / Height + 1, patch = blockIdx.x / parts,
              first = blockIdx.x % parts * Columns;
    const Place window{patch / across / down, 0, patch / across % down * Height, patch % across * 16};
    copy_filters(weights, first);
    wait_for_inputs();
    copy_patch(x, window);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    Sums sums = {};
    multiply(sums);
    finish(sums, window, first, epilogue);
  }
};

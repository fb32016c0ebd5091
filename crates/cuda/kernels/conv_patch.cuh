// The convolution of a large image with few channels, on any GPU's tensor cores. A block loads the patch under its
// windows once, where a product over gathered windows would load each pixel again for every tap.
#pragma once
#include "product.cuh"
#include "windows.cuh"

// A patch is `Height` lines of `Width` windows for `Columns` filters, and each warp takes two runs of 16 of them.
// The weights are `[filters, taps.., Channels]`. A thread finishes `V` neighbouring filters at a time.
// Stem:   the channels are few and may lie anywhere, and the taps are not dilated. Otherwise they are whole vectors.
// Exact:  float32 operands keep their precision.
template <class T, bool Stem, bool Exact, int Channels, int Height, int Width, int Columns, int V, class Geometry>
struct PatchConv {
  using D = typename Geometry::D;
  using H = typename Geometry::H;
  using W = typename Geometry::W;
  using Sum = typename ProductTypes<T>::Sum;
  using Weight = typename ProductTypes<T>::Weight;
  using Sums = Sum[2][Columns / 8][4];

  static constexpr u32 threads = Width * Height, tap_lines = D::taps * H::taps, taps = tap_lines * W::taps;
  static constexpr u32 lines = (Height - 1) * H::stride + (H::taps - 1) * H::dilation + 1;
  static constexpr u32 line = (Width - 1) * W::stride + (W::taps - 1) * W::dilation + 1;
  // In words. A step takes eight. Zeros in both operands fill the last, and in a stem the last of each line of taps.
  // Rows of an odd number of vectors start in different banks.
  static constexpr u32 per_word = 4 / sizeof(T), words = (Channels - 1) / per_word + 1, span = W::taps * words;
  static constexpr u32 padded_span = Stem ? (span + 7) / 8 * 8 : span, depth = tap_lines * padded_span;
  static constexpr u32 steps = (depth + 7) / 8, pitch = Stem ? words : words | 4, filter_pitch = 8 * steps + 4;
  static constexpr u32 own = V < 2 ? 2 : V;
  static_assert(Columns % 16 == 0 && Columns % (4 * own) == 0);

  struct alignas(16) Shared {
    u32 filters[Columns][filter_pitch], pixels[D::taps * lines * line][pitch];
  };

  const Geometry windows;
  const i64 channel_pitch;
  const u32 batch, n;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  // `mma` leaves a thread two neighbouring columns out of every eight. In this order they are `own` neighbouring
  // filters.
  static __device__ __forceinline__ u32 filter_of(u32 column) {
    return column / (4 * own) * (4 * own) + column % 8 / 2 * own + column % (4 * own) / 8 * 2 + column % 2;
  }

  // The word with this number of a stem's channels.
  template <class Element>
  static __device__ __forceinline__ u32 gather(const Element* channels, i64 distance, u32 word, bool valid) {
    Vector<Element, per_word> parts = {};
#pragma unroll
    for (u32 i = 0; i < per_word; ++i) {
      if (valid && word * per_word + i < Channels) parts.at[i] = channels[(word * per_word + i) * distance];
    }
    return bit_cast<u32>(parts);
  }

  __device__ __forceinline__ void copy_filters(const Weight* weights, u32 first) const {
    constexpr u32 unit = Stem ? 1 : 4;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < Columns * filter_pitch / unit; i += threads) {
      const u32 column = i / (filter_pitch / unit), word = i % (filter_pitch / unit) * unit;
      const Weight* const filter = weights + min(first + filter_of(column), n - 1) * (taps * Channels);
      if constexpr (Stem) {
        const u32 within = word % padded_span, tap = word / padded_span * W::taps + within / words;
        shared.filters[column][word] =
            gather(filter + tap * Channels, 1, within % words, word < depth && within < span);
      } else {
        copy_async(&shared.filters[column][word], filter + (word < depth ? word * per_word : 0), word < depth);
      }
    }
  }

  __device__ __forceinline__ void copy_patch(const T* x, Place window) const {
    constexpr u32 parts = Stem ? 1 : words / 4;
    const Place corner = windows.pixel(window, {});
#pragma unroll(Stem ? 6 : 1)
    for (u32 i = threadIdx.x; i < D::taps * lines * line * parts; i += threads) {
      const u32 plane = i / parts / line / lines, h = i / parts / line % lines, w = i / parts % line;
      const Place pixel{corner.image, corner.d + plane * D::dilation, corner.h + h, corner.w + w};
      const bool valid = windows.holds(pixel);
      const T* const from = x + (valid ? windows.offset(pixel) + i % parts * 4 * per_word : 0);
      if constexpr (Stem) {
#pragma unroll
        for (u32 word = 0; word < words; ++word) shared.pixels[i][word] = gather(from, channel_pitch, word, valid);
      } else {
        copy_async(&shared.pixels[i / parts][i % parts * 4], from, valid);
      }
    }
  }

  // Where a window of one of the warp's runs lies in the patch.
  __device__ __forceinline__ Place place(u32 run, u32 window) const {
    return {0, 0, (2 * warp + run) / (Width / 16), (2 * warp + run) % (Width / 16) * 16 + window};
  }

  // The word with this number of that window.
  __device__ __forceinline__ const u32* find(u32 run, u32 window, u32 word) const {
    const Place at = place(run, window), tap = Geometry::tap(word / words);
    const u32 h = tap.d * lines + at.h * H::stride + tap.h * H::dilation, w = at.w * W::stride + tap.w * W::dilation;
    return word < tap_lines * span ? &shared.pixels[h * line + w][word % words] : &shared.filters[0][depth];
  }

  __device__ __forceinline__ void read(u32 (&a)[4], u32 run, u32 step) const {
    if constexpr (Stem) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 within = 8 * step % padded_span + i / 2 * 4 + lane % 4;
        a[i] = within < span ? find(run, i % 2 * 8 + lane / 4, 8 * step / padded_span * span)[within] : 0;
      }
    } else {
      load_matrices(a, lane < 16 ? find(run, lane % 16, 8 * step) : find(run, lane % 16, 8 * step + 4));
    }
    round_operand<T, Exact>(a);
  }

  __device__ __forceinline__ void multiply(Sums& sums) const {
    Sums corrections = {};
#pragma unroll
    for (u32 step = 0; step < steps; ++step) {
      u32 a[2][4], b[4];
      read(a[0], 0, step), read(a[1], 1, step);
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) {
        if (j % 2 == 0) {
          load_matrices(b, &shared.filters[8 * j + lane % 16][8 * step + lane / 16 * 4]);
          round_operand<T, Exact>(b);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) add_product<T, Exact>(sums[i][j], corrections[i][j], a[i], b[j % 2], b[j % 2 + 2]);
      }
    }
    if constexpr (Exact) {
#pragma unroll
      for (int i = 0; i < Columns; ++i) {
        float& sum = sums[i % 2][i / 8][i / 2 % 4];
        sum = corrected(sum, corrections[i % 2][i / 8][i / 2 % 4]);
      }
    }
  }

  template <class Epilogue>
  __device__ __forceinline__ void finish(const Sums& sums, Place window, u32 first, Epilogue& epilogue) const {
#pragma unroll
    for (u32 start = 0; start < Columns / 4; start += V) {
      const u32 filter = first + (start / own * 4 + lane % 4) * own + start % own;
      Pending<Epilogue> pending[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Place at = place(i / 2, i % 2 * 8 + lane / 4);
        const u32 h = window.h + at.h, w = window.w + at.w, plane = window.image * windows.d.count + window.d;
        const bool inside = h < windows.h.count && w < windows.w.count;
        const u32 row = inside ? (plane * windows.h.count + h) * windows.w.count + w : 0;
        pending[i].start(epilogue, row, min(filter, n - V), inside && filter < n);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum values[V];
#pragma unroll
        for (int e = 0; e < V; ++e) values[e] = sums[i / 2][(start + e) / 2][i % 2 * 2 + (start + e) % 2];
        pending[i].end(values);
      }
    }
  }

  // A block keeps its filters for as many patches as the grid leaves it.
  template <class Epilogue>
  __device__ __forceinline__ void run(const T* x, const Weight* weights, Epilogue epilogue) const {
    release_dependents();
    const u32 parts = (n - 1) / Columns + 1, first = blockIdx.x % parts * Columns;
    const u32 across = (windows.w.count - 1) / Width + 1, down = (windows.h.count - 1) / Height + 1;
    const u32 patches = batch * windows.d.count * down * across;
    if (blockIdx.x / parts >= patches) return;
    copy_filters(weights, first);
    wait_for_inputs();
#pragma unroll 1
    for (u32 patch = blockIdx.x / parts; patch < patches; patch += gridDim.x / parts) {
      const u32 plane = patch / across / down;
      const Place window{plane / windows.d.count, plane % windows.d.count, patch / across % down * Height,
                         patch % across * Width};
      copy_patch(x, window);
      commit_copies();
      wait_for_copies<0>();
      __syncthreads();
      Sums sums = {};
      multiply(sums);
      __syncthreads();
      finish(sums, window, first, epilogue);
    }
  }
};

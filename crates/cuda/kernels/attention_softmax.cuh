// What the attention kernels share: their arguments, and a softmax that sees one tile of keys at a time.
#pragma once
#include "convert.cuh"
#include "ptx_mma.cuh"
#include "reduce.cuh"

// Which queries give zeros when their weights are NaN: none, those with no score above minus infinity, or all.
enum class NanGuard { never, masked, always };

// What specialises a kernel. `Shape` has the constants that the kernel lists, and these:
//   head_size, value_size  the length of a key and of a value, both multiples of 16 bytes
//   causal                 whether query i sees only the keys up to i + `causal_offset`
//   key_bias, tiled_bias   whether there is a bias for each key, and one for each score
//   spans                  whether each batch has its own number of keys and addition to that offset, in memory
template <class Operand, class BiasOperand, NanGuard Guard, class Shape>
struct AttentionConfig : Shape {
  using T = Operand;
  using BiasT = BiasOperand;
  static constexpr NanGuard guard = Guard;
};

// A tensor [batch, head, row, column] whose columns are contiguous. Strides count elements.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride, head_stride, row_stride;

  __device__ __forceinline__ T* row(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

template <class T>
struct Biases {
  Heads<const T> keys;
  i64 key_stride;
  // A row is 16 queries' tiles of 8 keys, each with four neighbouring elements for every lane.
  Heads<const T> tiles;
};

struct AttentionSizes {
  // `group` neighbouring heads share their keys and values.
  int batches, heads, group, queries, keys, causal_offset;
  // Positive.
  float scale;

  template <class C>
  __device__ __forceinline__ AttentionSizes of_batch(const int* spans, int batch) const {
    AttentionSizes own = *this;
    if constexpr (C::spans) own.keys = min(keys, spans[2 * batch]), own.causal_offset += spans[2 * batch + 1];
    return own;
  }

  // How many keys the queries before `end_row` see between them.
  template <class C>
  __device__ __forceinline__ int visible_keys(int end_row) const {
    return C::causal ? min(keys, end_row + causal_offset) : keys;
  }
};

inline constexpr float LOG2_E = 1.4426950408889634f;
inline constexpr float LOWEST_FLOAT = -3.4028234663852886e38f;

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

// A bias as a power of two. In a graph, the lowest finite value of a type swallows the score that it is added to, so a
// query with nothing but that bias weighs all keys alike. Here it stays finite and does the same.
template <class T>
__device__ __forceinline__ float bias_exponent(T bias) {
  const float value = float(bias);
  const bool swallows = same_type<T, f16> ? value == -65504.0f : value <= LOWEST_FLOAT / 2 && value != minus_infinity();
  return swallows ? LOWEST_FLOAT : value * LOG2_E;
}

// The place of a warp's 16 queries by 2N keys in the score matrix. A thread holds N of the scores, laid out as the sums
// of N / 4 `mma` side by side.
struct ScoreTile {
  int batch, head, row, key;
};

// A thread's share of a tiled bias. It is loaded before the scores are computed, which hides the wait.
template <class C, int N>
struct BiasTile {
  Vector<typename C::BiasT, 4> parts[N / 4];

  __device__ __forceinline__ void fetch(const Biases<typename C::BiasT>& bias, ScoreTile tile,
                                        const AttentionSizes& sizes) {
    if constexpr (C::tiled_bias) {
      const auto* from =
          bias.tiles.row(tile.batch, tile.head, tile.row / 16) + i64(tile.key) * 16 + threadIdx.x % 32 * 4;
      const int keys_left = tile.row < sizes.queries ? sizes.keys - tile.key : 0;
#pragma unroll
      for (int i = 0; i < N / 4; ++i)
        parts[i] = 8 * i < keys_left ? load<4>(from + 128 * i) : Vector<typename C::BiasT, 4>{};
    }
  }
};

// Applies the biases and hides the keys that a query doesn't see. Returns the factor that still has to be applied to
// get powers of two. `key_exponents` holds the bias of the tile's keys in shared memory, and is unread unless `biased`.
template <class C, int N>
__device__ __forceinline__ float mask_scores(float (&scores)[N], ScoreTile tile, const AttentionSizes& sizes,
                                             const BiasTile<C, N>& bias, const float* key_exponents, bool biased) {
  const int row = tile.row + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  float factor = sizes.scale * LOG2_E;
  if constexpr (C::key_bias) {
    if (biased) {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const auto pair = load<2>(key_exponents + 2 * i + column);
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i + j] = fmaf(scores[i + j], factor, pair.at[j % 2]);
      }
      factor = 1.0f;
    }
  }
  if constexpr (C::tiled_bias) {
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = fmaf(scores[i], factor, bias_exponent(bias.parts[i / 4].at[i % 4]));
    factor = 1.0f;
  }
  if (tile.key + 2 * N > sizes.visible_keys<C>(tile.row + 1)) {
    const int first = tile.key + column;
    const int seen[2] = {sizes.visible_keys<C>(row + 1) - first, sizes.visible_keys<C>(row + 9) - first};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i / 4 * 8 + i % 2 >= seen[i / 2 % 2]) scores[i] = minus_infinity();
    }
  }
  return factor;
}

// The softmax of a thread's two rows so far: the largest exponent, and this thread's share of the weights' sum.
struct RunningSoftmax {
  // Starting finite spares `raise` the case of infinity minus infinity.
  float largest[2] = {LOWEST_FLOAT, LOWEST_FLOAT};
  float sum[2] = {0.0f, 0.0f};

  // Raises the largest exponents to those of these scores. Earlier results must be multiplied by `shrink`.
  template <int N>
  __device__ __forceinline__ void raise(const float (&scores)[N], float factor, float (&shrink)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float top = fmaxf(lane_max<4>(fmaxf(even, odd)) * factor, largest[half]);
      shrink[half] = quick_exp2(largest[half] - top);
      largest[half] = top;
      sum[half] *= shrink[half];
    }
  }

  __device__ __forceinline__ float weight(float score, float factor, int half) const {
    return quick_exp2(fmaf(score, factor, -largest[half]));
  }

  // Raises the largest exponents, and turns the scores into weights.
  template <int N>
  __device__ __forceinline__ void update(float (&scores)[N], float factor, float (&shrink)[2]) {
    raise(scores, factor, shrink);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i / 2 % 2] += scores[i] = weight(scores[i], factor, i / 2 % 2);
  }

  // The sum of a whole row's weights.
  __device__ __forceinline__ float total(int half) const { return lane_sum<4>(sum[half]); }
};

// Whether the guard turns a query's result into zeros, from the inverse of the sum of its weights.
template <class C>
__device__ __forceinline__ bool is_zeroed(float inverse) {
  const bool masked = inverse == -minus_infinity(), nan = !(inverse < -minus_infinity());
  return (C::guard == NanGuard::masked && masked) || (C::guard == NanGuard::always && nan);
}

// Fused attention with warp-wide products, for every GPU. The score matrix never leaves the registers.
//
// `C` is an `AttentionConfig` with these further constants:
//   tf32        whether f32 operands may be rounded to TF32
//   early       whether no kernel writes the keys and values, whose first tile is then read before `wait_for_inputs`
//   row_warps   a block's warps along the queries, each with `row_tiles` times 16 of them
//   key_warps   a block's warps along the keys, each with `warp_keys` of a tile. Small problems use several, to spread
//               a head over many multiprocessors.
//   key_blocks  how many blocks take a query's tiles in turn, for few queries over many keys
#pragma once
#include "attention_softmax.cuh"
#include "split_floats.cuh"

// One operand of `mma`. True f32 is a TF32 part plus a remainder.
template <class C, int N>
struct Fragment {
  static constexpr bool rounded = same_type<typename C::T, f32>, split = rounded && !C::tf32;
  u32 high[N], low[N];

  __device__ __forceinline__ void set(int i, u32 word) {
    if constexpr (split) {
      split_float(word, high[i], low[i]);
    } else {
      high[i] = rounded ? round_to_tf32(__uint_as_float(word)) : word;
    }
  }

  template <bool Transposed = false>
  __device__ __forceinline__ void load_shared(const void* row) {
    u32 words[4];
    load_matrices<Transposed>(words, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) set(i, words[i]);
  }
};

// sum[0..4] += a * b[first, first + 1]. Tensor cores truncate their sums, which shows in a long chain of true f32;
// `Apart` adds the product outside them.
template <bool Apart = false, class C, int N>
__device__ __forceinline__ void multiply_add(float* sum, const Fragment<C, 4>& a, const Fragment<C, N>& b, int first) {
  using T = typename C::T;
  float part[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) part[i] = Apart ? 0.0f : sum[i];
  if constexpr (Fragment<C, 4>::split) {
    mma<T>(part, a.low, b.high[first], b.high[first + 1]);
    mma<T>(part, a.high, b.low[first], b.low[first + 1]);
  }
  mma<T>(part, a.high, b.high[first], b.high[first + 1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum[i] = Apart ? sum[i] + part[i] : part[i];
}

template <class C>
struct WarpAttention {
  using T = typename C::T;
  using BiasT = typename C::BiasT;
  static constexpr int threads = 32 * C::row_warps * C::key_warps;
  static constexpr int rows = 16 * C::row_tiles * C::row_warps, keys = C::warp_keys * C::key_warps;
  static constexpr int chunk = 16 / sizeof(T);
  // Rows in shared memory are padded with zeros to whole products, and by one more chunk against bank conflicts.
  static constexpr int key_width = (C::head_size + 15) / 16 * 16, key_pitch = key_width + chunk;
  static constexpr int value_width = (C::value_size + 15) / 16 * 16, value_pitch = value_width + chunk;
  // How many neighbouring f32 values a thread loads at once, each for another product.
  static constexpr int run = value_width % 32 == 0 ? 4 : 2;

  struct Stage {
    T key[keys][key_pitch], value[keys][value_pitch];
    float exponents[keys];
  };
  struct Operands {
    T query[rows][key_pitch];
    Stage stages[2];
  };
  // One query's result over some of the keys, not yet normalized.
  struct alignas(16) Partial {
    float sums[value_width], largest, total;
  };
  // Takes the operands' place at the end.
  using Partials = Partial[C::key_warps][rows];
  static constexpr int shared_bytes = sizeof(Operands) > sizeof(Partials) ? sizeof(Operands) : sizeof(Partials);

  using Scores = float[C::row_tiles][C::warp_keys / 2];
  using Sums = float[C::row_tiles][value_width / 2];

  template <int Size, int Rows, int Pitch>
  static __device__ __forceinline__ void copy_rows(T (&to)[Rows][Pitch], const T* from, i64 stride, int valid_rows) {
    constexpr int chunks = Pitch / chunk - 1, step = threads / chunks;
    static_assert(step > 0);
    const int row = threadIdx.x / chunks, column = threadIdx.x % chunks * chunk;
    if (threads % chunks != 0 && row >= step) return;
    if (Size < chunks * chunk && column >= Size) valid_rows = 0;
    from += row * stride + column;
#pragma unroll
    for (int i = 0; i < Rows; i += step, from += step * stride) {
      if (i + step <= Rows || row + i < Rows) copy_async(&to[row + i][column], from, row + i < valid_rows);
    }
  }

  static __device__ __forceinline__ void score(Scores& scores, const T (*query)[key_pitch], const T (*key)[key_pitch]) {
    const int lane = threadIdx.x % 32;
    constexpr bool apart = Fragment<C, 4>::split && key_width > 32;
#pragma unroll
    for (int k = 0; k < key_width; k += 2 * chunk) {
      Fragment<C, 4> a[C::row_tiles], b;
#pragma unroll
      for (int m = 0; m < C::row_tiles; ++m) a[m].load_shared(&query[16 * m + lane % 16][k + lane / 16 * chunk]);
#pragma unroll
      for (int n = 0; n < C::warp_keys; n += 16) {
        b.load_shared(&key[n + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * chunk]);
#pragma unroll
        for (int m = 0; m < C::row_tiles; ++m) {
          multiply_add<apart>(scores[m] + n / 2, a[m], b, 0);
          multiply_add<apart>(scores[m] + n / 2 + 4, a[m], b, 2);
        }
      }
    }
  }

  template <int Keys>
  static __device__ __forceinline__ void weigh_halves(Sums& sums, const Scores& weights,
                                                      const T (*value)[value_pitch]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < Keys; k += 16) {
      Fragment<C, 4> a[C::row_tiles], b;
#pragma unroll
      for (int i = 0; i < 4 * C::row_tiles; ++i) {
        const float* pair = &weights[i / 4][k / 2 + i % 4 * 2];
        a[i / 4].set(i % 4, pack<T>(pair[0], pair[1]));
      }
#pragma unroll
      for (int n = 0; n < value_width; n += 16) {
        b.template load_shared<true>(&value[k + lane % 16][n + lane / 16 * 8]);
#pragma unroll
        for (int m = 0; m < C::row_tiles; ++m) {
          multiply_add(sums[m] + n / 2, a[m], b, 0);
          multiply_add(sums[m] + n / 2 + 4, a[m], b, 2);
        }
      }
    }
  }

  // Keys and value columns are permuted, so that weights stay in their threads and values load as vectors.
  static __device__ __forceinline__ void weigh_floats(Sums& sums, const Scores& weights,
                                                      const T (*value)[value_pitch]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < value_width; n += 8 * run) {
      // True f32 keeps the chain in the tensor cores to one tile.
      constexpr bool fresh = !C::tf32;
      float tile_sums[C::row_tiles][4 * run] = {};
#pragma unroll
      for (int k = 0; k < C::warp_keys; k += 8) {
        Fragment<C, 2 * run> b;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto values = load<run>(&value[k + lane % 4 * 2 + i][n + lane / 4 * run]);
#pragma unroll
          for (int j = 0; j < run; ++j) b.set(2 * j + i, __float_as_uint(values.at[j]));
        }
#pragma unroll
        for (int m = 0; m < C::row_tiles; ++m) {
          Fragment<C, 4> a;
#pragma unroll
          for (int i = 0; i < 4; ++i) a.set(i, __float_as_uint(weights[m][k / 2 + i % 2 * 2 + i / 2]));
#pragma unroll
          for (int j = 0; j < run; ++j) multiply_add((fresh ? tile_sums[m] : sums[m] + n / 2) + 4 * j, a, b, 2 * j);
        }
      }
      if constexpr (fresh) {
#pragma unroll
        for (int i = 0; i < C::row_tiles * 4 * run; ++i) {
          sums[i / (4 * run)][n / 2 + i % (4 * run)] += tile_sums[i / (4 * run)][i % (4 * run)];
        }
      }
    }
  }

  // Writes this thread's part of one row of a warp's sums.
  static __device__ __forceinline__ void spill_row(float* to, const float* sums) {
    constexpr int width = same_type<T, f32> ? run : 2;
    const int quarter = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < value_width / 4; i += width) {
      Vector<float, width> values;
      if constexpr (same_type<T, f32>) {
        const int n = i / (2 * run) * 8 * run, odd = i / run % 2;
#pragma unroll
        for (int j = 0; j < run; ++j) values.at[j] = sums[n / 2 + 4 * j + odd];
        store(to + n + (2 * quarter + odd) * run, values);
      } else {
        values = {sums[2 * i], sums[2 * i + 1]};
        store(to + 4 * i + 2 * quarter, values);
      }
    }
  }

  // One chunk of a query's result over the keys of several partial results.
  struct Merged {
    float largest = LOWEST_FLOAT, total = 0.0f, sums[chunk] = {};

    __device__ __forceinline__ Merged(const Partial* parts, int count, int stride, int column) {
#pragma unroll
      for (int p = 0; p < count; ++p) largest = fmaxf(largest, parts[p * stride].largest);
#pragma unroll
      for (int p = 0; p < count; ++p) {
        const Partial& part = parts[p * stride];
        const float shrink = count > 1 ? quick_exp2(part.largest - largest) : 1.0f;
        total += shrink * part.total;
#pragma unroll
        for (int i = 0; i < chunk; i += 4) {
          const auto values = load<4>(part.sums + column + i);
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[i + j] += shrink * values.at[j];
        }
      }
    }

    __device__ __forceinline__ void write(T* row, int column) const {
      const float inverse = quick_reciprocal(total);
      Vector<T, chunk> result;
#pragma unroll
      for (int i = 0; i < chunk; ++i) result.at[i] = T(is_zeroed<C>(inverse) ? 0.0f : sums[i] * inverse);
      store(row + column, result);
    }

    __device__ __forceinline__ void write(Partial* row, int column) const {
      Partial& own = row[blockIdx.y];
#pragma unroll
      for (int i = 0; i < chunk; i += 4)
        store<4>(own.sums + column + i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      if (column == 0) own.largest = largest, own.total = total;
    }
  };
  static constexpr int value_chunks = C::value_size / chunk;

  // The second kernel when `key_blocks` is above 1. It has a thread for each chunk of the dense output.
  static __device__ __forceinline__ void merge_blocks(const void* partials, T* output, int output_rows) {
    release_dependents();
    const int at = blockIdx.x * blockDim.x + threadIdx.x, row = at / value_chunks, column = at % value_chunks * chunk;
    wait_for_inputs();
    if (row >= output_rows) return;
    const Partial* parts = static_cast<const Partial*>(partials) + row * C::key_blocks;
    Merged(parts, C::key_blocks, 1, column).write(output + row * C::value_size, column);
  }

  // The grid has a block for each `rows` queries of each head of each batch, by `key_blocks`. `Output` is T, or with
  // several of those `Partial`, and then each row of the output has one for each.
  template <class Output>
  static __device__ __forceinline__ void run_block(Heads<const T> query, Heads<const T> key, Heads<const T> value,
                                                   Biases<BiasT> bias, const int* spans, Heads<Output> output,
                                                   AttentionSizes sizes) {
    release_dependents();
    // Backwards: the longest causal rows start first, and so do the operands that were written last and are in cache.
    const u32 block = gridDim.x - 1 - blockIdx.x, row_blocks = (sizes.queries + rows - 1) / rows;
    const int first_row = block % row_blocks * rows;
    const int head = block / row_blocks % sizes.heads, batch = block / row_blocks / sizes.heads;
    const int key_head = u32(head) / sizes.group, warp = threadIdx.x / 32, key_warp = warp / C::row_warps;
    const int warp_row = warp % C::row_warps * 16 * C::row_tiles, warp_key = key_warp * C::warp_keys;
    auto& shared = *reinterpret_cast<Operands*>(dynamic_shared());
    const T *key_rows = key.row(batch, key_head, 0), *value_rows = value.row(batch, key_head, 0);
    const BiasT* key_biases = C::key_bias ? bias.keys.row(batch, head, 0) : nullptr;

    const T* query_rows = query.row(batch, head, first_row);
    Output* output_rows = output.row(batch, head, first_row);
    // This check also keeps the assembler from moving the arithmetic above behind the wait.
    if ((u64(query_rows) | u64(key_rows) | u64(value_rows) | u64(output_rows)) % 16 != 0) __trap();
    if constexpr (!C::early) wait_for_inputs();
    sizes = sizes.of_batch<C>(spans, batch);
    constexpr int step = keys * C::key_blocks;
    const int first_key = C::key_blocks > 1 ? blockIdx.y * keys : 0, end_key = sizes.visible_keys<C>(first_row + rows);

    static_assert(keys <= threads);
    const auto load_bias = [&](int first) {
      const int at = first + threadIdx.x;
      return C::key_bias && threadIdx.x < keys && at < end_key ? key_biases[at * bias.key_stride] : BiasT{};
    };
    const auto start_stage = [&](int first) {
      if (first < end_key) {
        Stage& stage = shared.stages[u32(first) / step % 2];
        copy_rows<C::head_size>(stage.key, key_rows + first * key.row_stride, key.row_stride, end_key - first);
        copy_rows<C::value_size>(stage.value, value_rows + first * value.row_stride, value.row_stride, end_key - first);
      }
      commit_copies();
    };

    if constexpr (C::early) start_stage(first_key), wait_for_inputs();
    BiasT next_bias = load_bias(first_key);
    copy_rows<C::head_size>(shared.query, query_rows, query.row_stride, sizes.queries - first_row);
    C::early ? commit_copies() : start_stage(first_key);

    RunningSoftmax softmax[C::row_tiles];
    Sums sums = {};
#pragma unroll 1
    for (int first = first_key; first < end_key; first += step) {
      Stage& stage = shared.stages[u32(first) / step % 2];
      start_stage(first + step);
      if (C::key_bias && threadIdx.x < keys) stage.exponents[threadIdx.x] = bias_exponent(next_bias);
      next_bias = load_bias(first + step);
      const int own_row = first_row + warp_row, own_key = first + warp_key;
      BiasTile<C, C::warp_keys / 2> tiled[C::row_tiles];
#pragma unroll
      for (int m = 0; m < C::row_tiles; ++m) tiled[m].fetch(bias, {batch, head, own_row + 16 * m, own_key}, sizes);
      wait_for_copies<1>();
      __syncthreads();
      if (own_row < sizes.queries && own_key < sizes.visible_keys<C>(own_row + 16 * C::row_tiles)) {
        Scores scores = {};
        score(scores, shared.query + warp_row, stage.key + warp_key);
#pragma unroll
        for (int m = 0; m < C::row_tiles; ++m) {
          const ScoreTile tile = {batch, head, own_row + 16 * m, own_key};
          float shrink[2];
          softmax[m].update(scores[m],
                            mask_scores<C>(scores[m], tile, sizes, tiled[m], stage.exponents + warp_key, true), shrink);
#pragma unroll
          for (int i = 0; i < value_width / 2; ++i) sums[m][i] *= shrink[i / 2 % 2];
        }
        if constexpr (same_type<T, f32>) {
          weigh_floats(sums, scores, stage.value + warp_key);
        } else {
          weigh_halves<C::warp_keys>(sums, scores, stage.value + warp_key);
          // Over few keys the roundings of the weights don't average out, and adding them back costs little.
          if (C::key_warps > 1 && end_key <= 16) {
#pragma unroll
            for (int i = 0; i < 8 * C::row_tiles; ++i) scores[i / 8][i % 8] -= float(T(scores[i / 8][i % 8]));
            weigh_halves<16>(sums, scores, stage.value + warp_key);
          }
        }
      }
      __syncthreads();
    }
    if (first_key >= end_key) {
      wait_for_copies<0>();
      __syncthreads();
    }

    auto& partials = *reinterpret_cast<Partials*>(dynamic_shared());
#pragma unroll
    for (int i = 0; i < 2 * C::row_tiles; ++i) {
      const int m = i / 2, half = i % 2, row = warp_row + 8 * i + threadIdx.x % 32 / 4;
      Partial& partial = partials[key_warp][row];
      spill_row(partial.sums, sums[m] + 2 * half);
      const float total = softmax[m].total(half);
      if (threadIdx.x % 4 == 0) partial.largest = softmax[m].largest[half], partial.total = total;
    }
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < min(rows, sizes.queries - first_row) * value_chunks; at += threads) {
      const int row = at / value_chunks, column = at % value_chunks * chunk;
      Merged(&partials[0][0] + row, C::key_warps, rows, column).write(output_rows + row * output.row_stride, column);
    }
  }
};

// The recurrence of linear attention on tensor cores, 16 tokens at a time, for heads with one decay a token.
//
// With G[i] the decay from the chunk's start through token i, and S the state before the chunk:
//   changes = (I + A)^-1 diag(rate) (V - diag(G) K S),  where A[i][j] = rate[i] G[i] / G[j] (k[i] . k[j]) for j < i
//   outputs = diag(G) Q S + P changes,                  where P[i][j] = G[i] / G[j] (q[i] . k[j]) for j <= i
//   new S   = G[15] S + K^T diag(G[15] / G) changes
// The two small matrices don't depend on S, so `Helpers` warps each prepare a chunk while one warp takes 16 columns of
// the state through the chunks before. It holds them transposed, as the sums of a product.
#pragma once
#include "decoder.cuh"

template <class T, int Rows, int Columns, int Helpers, bool Corrects, bool Normalizes>
struct ChunkedRecurrence {
  static constexpr int slabs = Columns / 16, lanes = Rows / 8;
  using Square = float[2][4];

  // The padding spreads rows over the banks.
  struct alignas(16) Chunk {
    T queries[16][Rows + 8], keys[16][Rows + 8], solver[16][24], scores[16][24];
    // `values` is transposed. `since` and `until` are the decays from the chunk's start and to its end.
    float values[16][24], overlaps[16][16], since[16], until[16];
  };

  static constexpr int shared_bytes = 2 * Helpers * sizeof(Chunk);
  const u32 tokens, heads;
  const u32 left = blockIdx.x % slabs * 16, head = blockIdx.x / slabs % heads, batch = blockIdx.x / slabs / heads;
  const int lane = threadIdx.x % 32, r = lane / 4, c = lane % 4;

  INLINE u64 row_of(u32 token) const { return (u64(batch) * tokens + min(token, tokens - 1)) * heads + head; }

  // The row and the column of a lane's element `i` of a `Square`.
  INLINE int row(int i) const { return r + i % 4 / 2 * 8; }
  INLINE int column(int i) const { return i / 4 * 8 + 2 * c + i % 2; }

  // 16 by 16 elements from `first` on, as either operand.
  template <bool Transposed = false, int Width>
  INLINE Vector<u32, 4> read(const T (&matrix)[16][Width], int first = 0) const {
    Vector<u32, 4> words;
    load_matrices<Transposed>(words.at, &matrix[lane % 16][first + lane / 16 * 8]);
    return words;
  }

  static INLINE Vector<u32, 4> rounded(const Square& x) {
    return {
        {pack<T>(x[0][0], x[0][1]), pack<T>(x[0][2], x[0][3]), pack<T>(x[1][0], x[1][1]), pack<T>(x[1][2], x[1][3])}};
  }

  // sums += a * b^T.
  static INLINE void multiply(Square& sums, const Vector<u32, 4>& a, const Vector<u32, 4>& b) {
    mma<T>(sums[0], a.at, b.at[0], b.at[2]), mma<T>(sums[1], a.at, b.at[1], b.at[3]);
  }

  // Tokens past the end repeat the last one, but have no rate and no decay.
  template <class Query, class Key, class Value, class Decay, class Rate>
  INLINE void prepare(Chunk& chunk, u32 first, Query query, Key key, Value value, Decay decay, Rate rate) const {
    Kept<decltype(query(0, 0)())> queries[lanes / 2];
    Kept<decltype(key(0, 0)())> keys[lanes / 2];
#pragma unroll
    for (int i = 0; i < lanes / 2; ++i) {
      const u64 at = row_of(first + (32 * i + lane) / lanes);
      queries[i].keep(query(at, lane % lanes * 8)()), keys[i].keep(key(at, lane % lanes * 8)());
    }
    const u64 own = row_of(first + lane % 16);
    const auto own_values = value(own, left + lane / 16 * 8)();
    const auto own_decay = decay(own, 0)();
    const bool is_inside = first + lane % 16 < tokens;
    const float own_rate = is_inside ? rate(own, 0)()().at[0] : 0;
    // Any lower decay leaves nothing either, and would swallow the later ones in their sum.
    float logarithm = is_inside ? max_or_nan(own_decay().at[0], -100.0f) : 0;
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      const float earlier = __shfl_up_sync(~0u, logarithm, distance, 16);
      if (lane % 16 >= distance) logarithm += earlier;
    }
    const float until = quick::exp(__shfl_sync(~0u, logarithm, 15) - logarithm);
    if (lane < 16) chunk.since[lane] = quick::exp(logarithm), chunk.until[lane] = until;
    const auto values = own_values();
#pragma unroll
    for (int e = 0; e < 8; ++e) chunk.values[lane / 16 * 8 + e][lane % 16] = values.at[e];
    const auto stage = [&](T(&to)[16][Rows + 8], int i, Vector<float, 8> elements) {
      if constexpr (Normalizes) normalize<lanes>(elements.at);
      store_as(&to[(32 * i + lane) / lanes][lane % lanes * 8], elements.at);
    };
#pragma unroll
    for (int i = 0; i < lanes / 2; ++i)
      stage(chunk.queries, i, queries[i].step()), stage(chunk.keys, i, keys[i].step());
    __syncwarp();

    Square overlaps = {}, scores = {};
#pragma unroll
    for (int x = 0; x < Rows; x += 16) {
      const auto own_keys = read(chunk.keys, x);
      multiply(overlaps, own_keys, own_keys), multiply(scores, read(chunk.queries, x), own_keys);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float between = quick::exp(__shfl_sync(~0u, logarithm, row(i)) - __shfl_sync(~0u, logarithm, column(i)));
      chunk.overlaps[row(i)][column(i)] = __shfl_sync(~0u, own_rate, row(i)) * between * overlaps[i / 4][i % 4];
      chunk.scores[row(i)][column(i)] = T(column(i) <= row(i) ? between * scores[i / 4][i % 4] : 0);
    }
    __syncwarp();

    // Each lane solves for one column of the inverse.
    float inverse[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      inverse[i] = lane == i ? own_rate : 0;
#pragma unroll
      for (int j = 0; j < (Corrects ? i : 0); ++j)
        inverse[i] = fmaf(-load<4>(&chunk.overlaps[i][j / 4 * 4]).at[j % 4], inverse[j], inverse[i]);
      if (lane < 16) chunk.solver[i][lane] = T(inverse[i]);
    }
  }

  INLINE void advance(Square (&state)[Rows / 16], const Chunk& chunk, u32 first, T* output, float scale) const {
    Square found[2] = {}, outputs = {}, missing, changes = {};
#pragma unroll
    for (int j = 0; j < Rows / 16; ++j) {
      const auto narrow = rounded(state[j]);
      if constexpr (Corrects) multiply(found[j % 2], narrow, read(chunk.keys, 16 * j));
      multiply(outputs, narrow, read(chunk.queries, 16 * j));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float since = chunk.since[column(i)];
      missing[i / 4][i % 4] =
          chunk.values[row(i)][column(i)] - since * (found[0][i / 4][i % 4] + found[1][i / 4][i % 4]);
      outputs[i / 4][i % 4] *= since;
    }
    multiply(changes, rounded(missing), read(chunk.solver));
    multiply(outputs, rounded(changes), read(chunk.scores));
#pragma unroll
    for (int i = 0; i < 8; ++i) changes[i / 4][i % 4] *= chunk.until[column(i)];
    const auto remaining = rounded(changes);
    const float kept = chunk.since[15];
#pragma unroll
    for (int j = 0; j < Rows / 16; ++j) {
#pragma unroll
      for (int i = 0; i < 8; ++i) state[j][i / 4][i % 4] *= kept;
      const auto keys = read<true>(chunk.keys, 16 * j);
      multiply(state[j], remaining, {{keys.at[0], keys.at[2], keys.at[1], keys.at[3]}});
    }
    T* const corner = output + row_of(first) * Columns + left;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + column(i) < tokens)
        corner[u64(column(i) * heads) * Columns + row(i)] = T(outputs[i / 4][i % 4] * scale);
    }
  }

  template <class Query, class Key, class Value, class Decay, class Rate>
  INLINE void run(Query query, Key key, Value value, Decay decay, Rate rate, const T* past, T* present, T* output,
                  float scale) const {
    release_dependents();
    wait_for_inputs();
    Chunk* chunks = reinterpret_cast<Chunk*>(dynamic_shared());
    const u32 rounds = (tokens - 1) / (16 * Helpers) + 1, warp = threadIdx.x / 32;
    if (warp > 0) {
#pragma unroll 1
      for (u32 round = 0; round < rounds; ++round) {
        const u32 first = 16 * (round * Helpers + warp - 1);
        if (first < tokens) prepare(chunks[round % 2 * Helpers + warp - 1], first, query, key, value, decay, rate);
        __syncthreads();
      }
      return;
    }
    Square state[Rows / 16];
    const auto each_element = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) {
        visit(state[i / 8][i / 4 % 2][i % 4],
              (u64(blockIdx.x / slabs) * Rows + i / 8 * 16 + column(i % 8)) * Columns + left + row(i));
      }
    };
    each_element([&](float& element, u64 at) { element = float(past[at]); });
#pragma unroll 1
    for (u32 number = 0; 16 * number < tokens; ++number) {
      if (number % Helpers == 0) __syncthreads();
      advance(state, chunks[number % (2 * Helpers)], 16 * number, output, scale);
    }
    each_element([&](float element, u64 at) { present[at] = T(element); });
  }
};

// The recurrence of linear attention, a token at a time.
//
// The state's columns don't affect each other. A block keeps 16 of them in the registers of four warps, two columns in
// each 16 lanes, while five other warps bring the next tokens to shared memory and store the last ones' outputs.
#pragma once
#include "decoder.cuh"

// Rows, Columns: of a head's state.
// Decays:        how many a head has for each token: 1 or `Rows`.
// V:             how many elements the readers of the query and the key give.
// Chunk:         how many tokens are staged together.
// Early:         the past state is no kernel's result, and may be read before `wait_for_inputs`.
template <int Rows, int Columns, int Decays, int V, int Chunk, bool Early, bool Corrects, bool Normalizes>
struct Recurrence {
  static constexpr int height = (Rows + 63) / 64 * 64, held = height / 16, slabs = (Columns + 15) / 16;

  struct Staged {
    alignas(16) float queries[Chunk][height], keys[Chunk][height], kept[Chunk][Decays > 1 ? height : 4];
    // The padding spreads the lanes' partial outputs over the banks.
    alignas(16) float values[Chunk][16], outputs[Chunk][16][18], rates[Chunk][4];
  };

  static constexpr int shared_bytes = 2 * sizeof(Staged);
  const u32 tokens, heads;
  const u32 left = blockIdx.x % slabs * 16, head = blockIdx.x / slabs % heads, batch = blockIdx.x / slabs / heads;
  const int lane = threadIdx.x % 32;

  INLINE u64 row_of(u32 token) const { return (u64(batch) * tokens + min(token, tokens - 1)) * heads + head; }

  // One warp fills `to` with the columns from `start` on of an operand that has `Size` of them, and zeros after those.
  template <int Lanes, int Size, bool Unit = false, int Width, class Reader, class Change>
  INLINE void stage(float (&to)[Chunk][Width], u32 first, u32 start, Reader reader, Change change) const {
    constexpr int across = Size == 1 && Width == 4 ? 1 : Width / Lanes, count = Chunk * across,
                  rounds = (count + 31) / 32;
    constexpr int together = rounds < 8 ? rounds : 8;
#pragma unroll 1
    for (int base = lane; base < 32 * rounds; base += 32 * together) {
      Kept<decltype(reader(0, 0)())> loaded[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const u32 at = min(base + 32 * i, count - 1);
        loaded[i].keep(reader(row_of(first + at / across), min(start + at % across * Lanes, u32(Size - Lanes)))());
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const u32 at = base + 32 * i, column = at % across * Lanes;
        auto values = loaded[i].step();
        if constexpr (Unit) normalize<across>(values.at, column < Size);
#pragma unroll
        for (int e = 0; e < Lanes; ++e) {
          if (at < count) to[at / across][column + e] = start + column < Size ? change(values.at[e]) : 0;
        }
      }
    }
  }

  INLINE void advance(float (&state)[held][2], Staged& staged, int token) const {
    const int part = lane % 16, column = threadIdx.x / 16 * 2;
    float keys[held], found[2][2] = {}, outputs[2] = {};
    const auto spread = [&](float (&to)[held], const float* from) {
#pragma unroll
      for (int i = 0; i < held; ++i) to[i] = load<4>(from + i / 4 * 64 + 4 * part).at[i % 4];
    };
    float queries[held], kept[held];
    spread(keys, staged.keys[token]), spread(queries, staged.queries[token]);
    if constexpr (Decays > 1) spread(kept, staged.kept[token]);
#pragma unroll
    for (int i = 0; i < 2 * held; ++i) {
      float& element = state[i / 2][i % 2];
      element *= Decays > 1 ? kept[i / 2] : staged.kept[token][0];
      found[i % 2][i / 2 % 2] = fmaf(element, keys[i / 2], found[i % 2][i / 2 % 2]);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      float change = staged.values[token][column + j];
      if constexpr (Corrects) change -= lane_sum<16>(found[j][0] + found[j][1]);
      change *= staged.rates[token][0];
#pragma unroll
      for (int i = 0; i < held; ++i) {
        state[i][j] = fmaf(keys[i], change, state[i][j]);
        outputs[j] = fmaf(state[i][j], queries[i], outputs[j]);
      }
    }
    store<2>(&staged.outputs[token][part][column], {{outputs[0], outputs[1]}});
  }

  template <class S, class T, class Query, class Key, class Value, class Decay, class Rate>
  INLINE void run(Query query, Key key, Value value, Decay decay, Rate rate, const S* past, S* present, T* output,
                  float scale) const {
    release_dependents();
    Staged* staged = reinterpret_cast<Staged*>(dynamic_shared());
    const int warp = threadIdx.x / 32, chunks = (tokens - 1) / Chunk + 1;
    float state[held][2] = {};
    const auto each_element = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * held; ++i) {
        const int row = i / 8 * 64 + lane % 16 * 4 + i / 2 % 4, column = left + threadIdx.x / 16 * 2 + i % 2;
        if (warp < 4 && row < Rows && column < Columns)
          visit(state[i / 2][i % 2], (u64(blockIdx.x / slabs) * Rows + row) * Columns + column);
      }
    };
    if constexpr (!Early) wait_for_inputs();
    each_element([&](float& element, u64 at) {
      element = float(bit_cast<S>(typename Word<sizeof(S)>::type(load_bits_early(past + at))));
    });
    wait_for_inputs();

#pragma unroll 1
    for (int chunk = -1; chunk <= chunks; ++chunk) {
      Staged& other = staged[~chunk & 1];
      const u32 next = (chunk + 1) * Chunk, last = (chunk - 1) * Chunk;
      const auto same = [](float x) { return x; };
      if (warp < 4) {
        const int count = chunk < 0 ? 0 : min(Chunk, int(tokens) - chunk * Chunk);
#pragma unroll 4
        for (int token = 0; token < count; ++token) advance(state, staged[chunk & 1], token);
        if (chunk == chunks) each_element([&](float element, u64 at) { present[at] = S(element); });
      } else if (chunk + 1 < chunks) {
        if (warp == 4) stage<V, Rows, Normalizes>(other.queries, next, 0, query, same);
        if (warp == 5) stage<V, Rows, Normalizes>(other.keys, next, 0, key, same);
        if (warp == 6) stage<1, Columns>(other.values, next, left, value, same);
        if (warp == 7) stage<1, Decays>(other.kept, next, 0, decay, [](float x) { return expf(x); });
        if (warp == 8) stage<1, 1>(other.rates, next, 0, rate, same);
      }
      if (warp >= 7 && chunk > 0) {
#pragma unroll 1
        for (int at = threadIdx.x - 7 * 32; at < 16 * Chunk; at += 64) {
          float sum = 0;
#pragma unroll
          for (int part = 0; part < 16; ++part) sum += other.outputs[at / 16][part][at % 16];
          if (last + at / 16 < tokens && left + at % 16 < Columns)
            output[row_of(last + at / 16) * Columns + left + at % 16] = T(sum * scale);
        }
      }
      __syncthreads();
    }
  }
};

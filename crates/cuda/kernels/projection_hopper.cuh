// Many rows times a matrix of quantized weights on Hopper.
//
// As in projection_tiles.cuh, the product is transposed, so that the weights become halves in the registers of the
// first operand. One lane feeds two rings through the tensor copy engine: the weights come in stages of 128 bytes a
// row, and the tokens in steps of 64 elements.
#pragma once
#include "product.cuh"
#include "ptx_wide_hopper.cuh"
#include "weights.cuh"

// The maps of a matrix. Each loads half of a block's rows.
struct MatrixMaps {
  const TensorMap &values, &scales, &zeros;
};

// Groups: the warpgroups that multiply, each 64 rows of the matrix by `Tokens` tokens.
// Round:  how many tokens' sums pass through shared memory at a time. If those are all, they take the place of the
//         rings, and a block has one tile. Otherwise it goes on to further tiles, and loads for the next meanwhile.
// Splits: a cluster divides k among that many blocks.
// Gated:  the two halves of a block's rows are the same rows of two matrices, which give one result.
template <class Matrix, int Groups, int Tokens, int Round, int Splits, int WeightStages, int InputStages, bool Gated>
struct HopperProjection {
  using T = typename Matrix::Element;
  static constexpr bool is_persistent = Round < Tokens, moves_registers = Groups > 1 && Tokens > 128;
  static constexpr int V = 4, readers = 128 * Groups, threads = readers + (moves_registers ? 128 : 32);
  static constexpr int rows = 64 * Groups, half = rows / 2, columns = Gated ? half : rows;
  static constexpr int depth = 8 * Matrix::width, steps = depth / 64, all_stages = (Matrix::k - 1) / depth + 1;
  // The engine copies at least 16 bytes of a row, which may be the scales of several stages.
  static constexpr int blocks = depth / Matrix::block < 8 ? 8 : depth / Matrix::block;
  static constexpr int planes = Matrix::zero < 0 ? 2 : 1;
  static_assert(WeightStages >= 2 && InputStages >= 2 && InputStages <= steps * WeightStages);
  static_assert(Splits <= all_stages && (Splits == 1 || !is_persistent));

  struct Shared {
    union {
      struct {
        uint4 input[InputStages][Tokens][8], values[WeightStages][rows][8];
        // The scales, and then any zero points.
        u16 factors[WeightStages][planes][rows][blocks];
        float sums_beside[is_persistent ? Round * (rows + 4) : 1];
      };
      float sums_instead[Round * (rows + 4)];
    };
    Barrier has_weights[WeightStages], has_input[InputStages], free[InputStages];
  };

  const int m, n;
  Shared& shared = block_memory<Shared>();
  const u32 rank = blockIdx.x % Splits;
  const int first_stage = all_stages * rank / Splits, stages = all_stages * (rank + 1) / Splits - first_stage;
  const u32 down = (m - 1u) / Tokens + 1, across = (n - 1u) / columns + 1;
  const u32 tiles = is_persistent ? (down * across + gridDim.x - 1 - blockIdx.x) / gridDim.x : 1;

  // The first token and column of one of the block's tiles.
  INLINE Corner corner(u32 tile) const {
    const Corner at = tile_corner(blockIdx.x / Splits + (is_persistent ? tile * gridDim.x : 0), down, across);
    return {at.row * Tokens, at.column * columns};
  }

  // Stages are numbered through all the block's tiles.
  INLINE void load_weights(const MatrixMaps& first, const MatrixMaps& second, u32 stage) const {
    if (stage >= tiles * stages) return;
    const u32 slot = stage % WeightStages, at = is_persistent ? stage % all_stages : first_stage + stage;
    const int left = corner(stage / all_stages).column, block = at * depth / Matrix::block / blocks * blocks;
    Barrier& done = shared.has_weights[slot];
    done.arrive_expecting(rows * (128 + planes * blocks * 2));
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const MatrixMaps& maps = lower ? second : first;
      const int row = left + (Gated ? 0 : lower * half);
      load_tile(shared.values[slot][lower * half], maps.values, done, at * 128, row);
#pragma unroll
      for (int plane = 0; plane < planes; ++plane)
        load_tile(shared.factors[slot][plane][lower * half], plane ? maps.zeros : maps.scales, done, block, row);
    }
  }

  INLINE void load(const TensorMap& input, const MatrixMaps& first, const MatrixMaps& second) const {
#pragma unroll 1
    for (int stage = 0; stage < WeightStages; ++stage) load_weights(first, second, stage);
    wait_for_inputs();
    Cursor<InputStages> cursor;
    int freed = -InputStages;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      const int token = corner(tile).row;
#pragma unroll 1
      for (int step = 0; step < stages * steps; ++step, cursor.next()) {
        Barrier& done = shared.has_input[cursor.stage];
        shared.free[cursor.stage].wait(cursor.parity ^ 1);
        done.arrive_expecting(Tokens * 128);
        load_tile(shared.input[cursor.stage], input, done, first_stage * depth + step * 64, token);
        // The last step of a stage frees its weights too.
        if (++freed > 0 && freed % steps == 0) load_weights(first, second, freed / steps - 1 + WeightStages);
      }
    }
  }

  // A warp has 8 rows from each half.
  static INLINE int row_of(int lower) { return lower * half + threadIdx.x / 4; }

  // The first operands of one step of a stage.
  INLINE void dequantize(u32 (&operands)[4][4], int stage, int slot, int step) const {
    const u32 first_block = u32(first_stage + stage) * depth / Matrix::block % blocks;
    const auto& factors = shared.factors[slot];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int x = 64 * step + 16 * i, row = row_of(lower), block = first_block + x / Matrix::block;
        const u32 zero = Matrix::zero < 0 ? factors[planes - 1][row][block] : Matrix::zero;
        const auto by = Dequantizer<T>::of(factors[0][row][block], zero);
        const auto words = bit_cast<Vector<u32, 4>>(shared.values[slot][row][x / Matrix::width ^ threadIdx.x / 4 % 8]);
#pragma unroll
        for (int j = 0; j < 2; ++j) operands[i][2 * j + lower] = Matrix::operand(by, words, i % 2, j);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) pin_registers(reinterpret_cast<i32(&)[4]>(operands[i]));
  }

  INLINE void release(int slot) const {
    if (threadIdx.x % 32 == 0) shared.free[slot].arrive();
  }

  // One step is multiplied while the next is dequantized.
  INLINE void multiply(float (&sums)[Tokens / 2], Cursor<WeightStages>& weights, Cursor<InputStages>& input) const {
    u32 operands[2][4][4];
    int previous = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, weights.next()) {
      shared.has_weights[weights.stage].wait(weights.parity);
#pragma unroll
      for (int step = 0; step < steps; ++step, previous = input.stage, input.next()) {
        dequantize(operands[step % 2], stage, weights.stage, step);
        shared.has_input[input.stage].wait(input.parity);
        const u64 tokens = tile_descriptor(shared.input[input.stage]);
        begin_wgmma();
#pragma unroll
        for (int i = 0; i < 4; ++i) wgmma<T>(sums, operands[step % 2][i], tokens + 2 * i, stage + step + i > 0);
        commit_wgmma();
        wait_for_wgmma<1>();
        if (stage + step > 0) release(previous);
      }
    }
    wait_for_wgmma<0>();
    pin_registers(sums);
    if constexpr (is_persistent) release(previous);
  }

  INLINE float* sum_at(int token, int row) const {
    return (is_persistent ? shared.sums_beside : shared.sums_instead) + token * (rows + 4) + row;
  }

  // The sum over `Count` blocks of the cluster. Added in pairs, it has the same bits whichever block asks.
  template <int Count = Splits>
  INLINE Vector<float, V> total(int token, int row, u32 distance = 0) const {
    if constexpr (Count == 1) {
      return ::load<V>(distance == 0 ? sum_at(token, row) : in_block(sum_at(token, row), rank ^ distance));
    } else {
      auto sum = total<Count / 2>(token, row, distance);
      const auto other = total<Count / 2>(token, row, distance + Count / 2);
#pragma unroll
      for (int i = 0; i < V; ++i) sum.at[i] += other.at[i];
      return sum;
    }
  }

  // Each block of the cluster finishes its share of a round's tokens.
  template <class Epilogue>
  INLINE void finish(Epilogue& epilogue, int first_token, int left) const {
    constexpr int lanes = columns / V, apart = readers / lanes * Splits;
    constexpr int together = Round >= 4 * apart ? 4 : Round >= 2 * apart ? 2 : 1;
    const int column = threadIdx.x % lanes * V, count = min(Round, m - first_token);
#pragma unroll 1
    for (int first = threadIdx.x / lanes * Splits + rank; first < count; first += together * apart) {
      Pending<Epilogue> pending[together];
      Vector<float, V> values[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const int token = first + i * apart;
        pending[i].template start<V>(epilogue, first_token + token, left + column, m, n);
        values[i] = total(token, column);
        if constexpr (Gated) apply_gate(values[i].at, total(token, half + column).at);
      }
#pragma unroll
      for (int i = 0; i < together; ++i) pending[i].end(values[i].at);
    }
  }

  template <class Epilogue>
  INLINE void compute(Epilogue& epilogue) const {
    Cursor<WeightStages> weights;
    Cursor<InputStages> input;
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      float sums[Tokens / 2];
      multiply(sums, weights, input);
      wait_for_inputs();
      const Corner at = corner(tile);
#pragma unroll
      for (int first = 0; first < Tokens; first += Round) {
        sync_named(1, readers);
#pragma unroll
        for (int i = 0; i < Round / 2; ++i)
          *sum_at(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, row_of(i / 2 % 2)) = sums[first / 2 + i];
        // A cluster's barrier doesn't wait for the loading threads, which have left.
        Splits > 1 ? sync_cluster_memory() : sync_named(1, readers);
        finish(epilogue, at.row + first, at.column);
      }
    }
    // The other blocks read this one's sums until they are done.
    if constexpr (Splits > 1) sync_cluster();
  }

  template <class Epilogue>
  INLINE void run(const TensorMap& input, MatrixMaps first, MatrixMaps second, Epilogue epilogue) const {
    release_dependents();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 4 * Groups && elect_lane()) {
      prefetch_map(input);
#pragma unroll
      for (int stage = 0; stage < WeightStages; ++stage) shared.has_weights[stage].init(1);
#pragma unroll
      for (int stage = 0; stage < InputStages; ++stage) {
        shared.has_input[stage].init(1);
        shared.free[stage].init(readers / 32);
      }
      fence_barrier_init();
    }
    __syncthreads();
    if (warp >= 4 * Groups) {
      if constexpr (moves_registers) shrink_registers<40>();
      if (warp == 4 * Groups && elect_lane()) load(input, first, second);
    } else {
      if constexpr (moves_registers) grow_registers<232>();
      compute(epilogue);
    }
  }
};

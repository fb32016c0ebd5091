// Many rows times a matrix of quantized weights on Hopper.
//
// As in projection_tiles.cuh, the product is transposed, so that the weights become halves in the registers of the
// first operand. One lane feeds two rings through the tensor copy engine: the weights come in stages of 128 bytes a
// row, and the tokens in steps of 64 elements.
#pragma once
#include "product.cuh"
#include "ptx_hopper.cuh"
#include "weights.cuh"

// The maps of a matrix. Each loads half of a block's rows.
struct MatrixMaps {
  const TensorMap &values, &scales, &zeros;
};

// Groups: the warpgroups that multiply, each `Slabs` times 64 rows of the matrix by `Tokens` tokens.
// Gated:  the two halves of a block's rows are the same rows of two matrices, which give one result.
// Round:  how many tokens' sums pass through shared memory at a time. If those are all, they take the place of the
// rings,
//         and a block has one tile. Otherwise it goes on to further tiles, and loads for the next while it finishes
//         one.
template <class Matrix, int Groups, int Slabs, int Tokens, int WeightStages, int InputStages, bool Gated, int Batch,
          int Registers, int Round>
struct HopperProjection {
  using T = typename Matrix::Element;
  static constexpr int V = 4, readers = 128 * Groups, threads = readers + (Registers ? 128 : 32);
  static constexpr int rows = 64 * Groups * Slabs, half = rows / 2, columns = Gated ? half : rows;
  static constexpr int depth = 8 * Matrix::width, steps = depth / 64;
  // The engine copies at least 16 bytes of a row, which may be the scales of several stages.
  static constexpr int blocks = depth / Matrix::block < 8 ? 8 : depth / Matrix::block;
  static constexpr int planes = Matrix::bits == 16 ? 0 : Matrix::zero < 0 ? 2 : 1;
  static constexpr bool is_persistent = Round < Tokens;
  static_assert(InputStages <= steps * WeightStages);

  struct Shared {
    union {
      struct {
        uint4 input[InputStages][Tokens][8], values[WeightStages][rows][8];
        // The scales, and then any zero points.
        u16 factors[WeightStages][planes ? planes : 1][planes ? rows : 1][blocks];
        alignas(16) float beside[is_persistent ? Round * (rows + 4) : 1];
      };
      float instead[is_persistent ? 1 : Round * (rows + 4)];
    };
    Barrier has_weights[WeightStages], has_input[InputStages], free[InputStages];
  };

  // A cluster divides k among its `splits` blocks.
  const int m, n, k, splits;
  Shared& shared = block_memory<Shared>();
  const u32 rank = blockIdx.x % splits, all_stages = (k - 1u) / depth + 1;
  const int first_stage = all_stages * rank / splits, stages = all_stages * (rank + 1) / splits - first_stage;
  const u32 down = (m - 1u) / Tokens + 1, across = (n - 1u) / columns + 1;
  const u32 tiles = is_persistent ? (down * across + gridDim.x - 1 - blockIdx.x) / gridDim.x : 1;

  // The first token and column of one of the block's tiles.
  INLINE Corner corner(u32 tile) const {
    const Corner at = tile_corner(blockIdx.x / splits + (is_persistent ? tile * gridDim.x : 0), down, across);
    return {at.row * Tokens, at.column * columns};
  }

  INLINE float* sum_at(int token, int row) const {
    return (is_persistent ? shared.beside : shared.instead) + token * (rows + 4) + row;
  }

  // Stages are numbered through all the block's tiles.
  INLINE void load_weights(const MatrixMaps& first, const MatrixMaps& second, u32 stage) const {
    if (stage >= tiles * stages) return;
    const u32 slot = stage % WeightStages, at = first_stage + (is_persistent ? stage % stages : stage);
    const int left = corner(stage / stages).column, block = at * depth / Matrix::block / blocks * blocks;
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

  // A warp has 8 rows from each half for each slab.
  static INLINE int row_of(int slab, int lower) { return lower * half + slab * 32 * Groups + threadIdx.x / 4; }

  // The first operands for the 32 elements from `x` on in a stage.
  INLINE void dequantize(u32 (&a)[4], u32 (&b)[4], int stage, int slot, int slab, int x) const {
    const int lane = threadIdx.x % 32;
    if constexpr (Matrix::bits == 16) {
      const int row = lane / 8 % 2 * half + slab * 32 * Groups + threadIdx.x / 32 * 8 + lane % 8;
      load_matrices(a, &shared.values[slot][row][(x / 8 + lane / 16) ^ lane % 8]);
      load_matrices(b, &shared.values[slot][row][(x / 8 + 2 + lane / 16) ^ lane % 8]);
    } else {
      const u32 first_block = u32(first_stage + stage) * depth / Matrix::block % blocks;
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = row_of(slab, lower), block = first_block + (x + 16 * i) / Matrix::block;
          const auto& factors = shared.factors[slot];
          const auto by =
              Dequantizer<T>::of(factors[0][row][block], planes > 1 ? factors[planes - 1][row][block] : Matrix::zero);
          const auto words =
              bit_cast<Vector<u32, 4>>(shared.values[slot][row][(x + 16 * i) / Matrix::width ^ lane / 4]);
#pragma unroll
          for (int j = 0; j < 2; ++j) (i ? b : a)[2 * j + lower] = Matrix::operand(by, words, i, j);
        }
      }
    }
  }

  using Sums = float[Slabs][Tokens / 2];

  // One batch is multiplied while the next is dequantized.
  INLINE void multiply(Sums& sums, Cursor<WeightStages>& weights, Cursor<InputStages>& input) const {
    int previous = 0;
    u32 operands[2][Slabs][Batch][4];
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, weights.next()) {
      shared.has_weights[weights.stage].wait(weights.parity);
#pragma unroll
      for (int x = 0; x < depth; x += 16 * Batch) {
        auto& own = operands[x / (16 * Batch) % 2];
#pragma unroll
        for (int slab = 0; slab < Slabs; ++slab) {
#pragma unroll
          for (int i = 0; i < Batch; i += 2)
            dequantize(own[slab][i], own[slab][i + 1], stage, weights.stage, slab, x + 16 * i);
#pragma unroll
          for (int i = 0; i < Batch; ++i) pin_registers(reinterpret_cast<i32(&)[4]>(own[slab][i]));
        }
        if (x % 64 == 0) shared.has_input[input.stage].wait(input.parity);
        const u64 tokens = tile_descriptor(shared.input[input.stage]) + x % 64 / 8;
        begin_wgmma();
#pragma unroll
        for (int i = 0; i < Batch * Slabs; ++i)
          wgmma<T>(sums[i % Slabs], own[i % Slabs][i / Slabs], tokens + i / Slabs * 2, stage + x + i / Slabs > 0);
        commit_wgmma();
        wait_for_wgmma<1>();
        if (x % 64 == 0 && stage + x > 0 && threadIdx.x % 32 == 0) shared.free[previous].arrive();
        if ((x + 16 * Batch) % 64 == 0) previous = input.stage, input.next();
      }
    }
    wait_for_wgmma<0>();
    if (is_persistent && threadIdx.x % 32 == 0) shared.free[previous].arrive();
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) pin_registers(sums[slab]);
  }

  INLINE void share(const Sums& sums, int round) const {
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < Round / 2; ++i)
        *sum_at(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, row_of(slab, i / 2 % 2)) = sums[slab][round * Round / 2 + i];
    }
  }

  INLINE Vector<float, V> total(int token, int row) const {
    float* own = sum_at(token, row);
    if (splits == 1) return ::load<V>(own);
    Vector<float, V> sum = {};
#pragma unroll
    for (int source = 0; source < splits; ++source) {
      const auto part = ::load<V>(in_block(own, source));
#pragma unroll
      for (int i = 0; i < V; ++i) sum.at[i] += part.at[i];
    }
    return sum;
  }

  // Each block of the cluster finishes its share of the tokens.
  template <class Epilogue>
  INLINE void finish(Epilogue& epilogue, int first_token, int left) const {
    constexpr int lanes = columns / V, apart = readers / lanes, together = Round >= 4 * apart ? 4 : 1;
    const int column = threadIdx.x % lanes * V, count = min(Round, m - first_token);
#pragma unroll 1
    for (int first = threadIdx.x / lanes * splits + rank; first < count; first += together * apart * splits) {
      Pending<Epilogue> pending[together];
      Vector<float, V> values[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const int token = first + i * apart * splits;
        pending[i].template start<V>(epilogue, first_token + token, left + column, first_token + count, n);
        values[i] = total(min(token, Round - 1), column);
        if constexpr (Gated) apply_gate(values[i].at, total(min(token, Round - 1), half + column).at);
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
      Sums sums;
      multiply(sums, weights, input);
      wait_for_inputs();
      const Corner at = corner(tile);
#pragma unroll
      for (int round = 0; round < Tokens / Round; ++round) {
        sync_named(1, readers);
        share(sums, round);
        // A cluster's barrier doesn't wait for threads that have left.
        splits > 1 ? sync_cluster_memory() : sync_named(1, readers);
        finish(epilogue, at.row + round * Round, at.column);
      }
    }
    // The other blocks read this one's sums until they are done.
    if (splits > 1) sync_cluster();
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
      for (int stage = 0; stage < InputStages; ++stage)
        shared.has_input[stage].init(1), shared.free[stage].init(4 * Groups);
      fence_barrier_init();
    }
    __syncthreads();
    if (warp >= 4 * Groups) {
      if constexpr (Registers > 0) shrink_registers<24>();
      if (warp == 4 * Groups && elect_lane()) load(input, first, second);
    } else {
      if constexpr (Registers > 0) grow_registers<Registers>();
      compute(epilogue);
    }
  }
};

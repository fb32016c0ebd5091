// The products of a recurrent layer on tensor cores, in TF32: a tile is four products of four units for eight
// sequences.
#pragma once
#include "cell.cuh"
#include "ptx_mma.cuh"

// The warps that have the same four units each take a stretch of the hidden state. All weights stay in registers.
template <class Cell>
struct TensorProducts {
  static constexpr int kSharing = Cell::kSplit / 8, kVectors = 2 * Cell::kTerms;
  static_assert(Cell::kSequences == 8 && Cell::kRounds == 1 && Cell::kThreads % (32 * kSharing) == 0);
  // The tile's rows `lane / 4` and `lane / 4 + 8`, where row `4 * product + unit`.
  u32 held[kVectors][2][4];

  // Any order of terms will do, if both operands have it, so a lane takes four neighbours for two products of tiles.
  static INLINE int place(int vector) {
    return (threadIdx.x / 32 % kSharing * kVectors + vector) * 16 + threadIdx.x % 4 * 4;
  }

  INLINE explicit TensorProducts(const Cell& cell) {
    const int unit = Cell::unit(0) / 4 * 4 + threadIdx.x / 4 % 4;
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int product = min(int(threadIdx.x % 32 / 16) + i % 2 * 2, Cell::kProducts - 1);
      const Vector<f32, 4> weights = cell.load_weights(unit, product, place(i / 2));
      for (int lane = 0; lane < 4; ++lane) held[i / 2][i % 2][lane] = round_to_tf32(weights.at[lane]);
    }
  }

  INLINE void multiply(const Cell&, int, const f32* hidden, f32* products) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    f32 sums[4][4] = {};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vector<f32, 4> state = load<4>(hidden + lane / 4 * Cell::kRow + place(vector));
      const auto& [low, high] = held[vector];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const u32 weights[4] = {low[i], high[i], low[i + 1], high[i + 1]};
        mma<f32>(sums[vector % 2 + i], weights, round_to_tf32(state.at[i]), round_to_tf32(state.at[i + 1]));
      }
    }
    // The team's wait keeps other warps from overwriting these early, and the last line this one.
    __shared__ f32 tiles[Cell::kThreads / 32][16 * 8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tiles[warp][i / 2 * 64 + 2 * lane + i % 2] = (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
    }
    kSharing == 1 ? __syncwarp() : __syncthreads();
#pragma unroll
    for (int p = 0; p < Cell::kProducts; ++p) {
      products[p] = 0;
      for (int part = 0; part < kSharing; ++part) {
        products[p] += tiles[warp / kSharing * kSharing + part][(4 * p + Cell::unit(0) % 4) * 8 + lane % 8];
      }
    }
    __syncwarp();
  }
};

// Multiplies the tiles of a recurrent layer on Hopper, in TF32.
#pragma once
#include "cell_tiles.cuh"
#include "product_hopper.cuh"

// As `MmaSteps`, for a `HopperProduct` whose last warp loads. The maps' axes are the terms, the rows, and then the copy
// and the layer of the hidden state, or the layer and the product of the weights.
template <class Product, int Stages, int Units>
struct HopperSteps {
  static constexpr int kRows = Product::rows, kUnits = Units, kThreads = Product::readers;
  static constexpr int kColumns = Product::width, kSumsPitch = kColumns + 8;
  static_assert(Product::slabs == 1 && kRows * kSumsPitch * sizeof(f32) <= sizeof(Product::Shared::stages));

  const Product product;
  const TensorMap &states, &weights;
  Cursor<Stages> cursor;

  INLINE void start() {
    if (threadIdx.x > 0) return;
    for (int stage = 0; stage < Stages; ++stage) {
      product.shared.loaded[stage].init(1);
      product.shared.free[stage].init(Product::readers / 32);
    }
    fence_barrier_init();
  }

  // The sums take the place of the stages.
  INLINE f32* sums() const { return reinterpret_cast<f32*>(product.shared.stages); }
  INLINE f32 sum(u32 number) const { return sums()[number / kColumns * kSumsPitch + number % kColumns]; }

  template <class Cell, class Wait, class Started>
  INLINE void multiply(const Cell& cell, StepTile at, Wait wait, Started started) {
    auto& shared = product.shared;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, early = min(Stages, product.steps);
    const bool is_loading = warp == Product::readers / 32;
    const auto term = [&](int panel) {
      return (at.is_reversed() ? product.steps - 1 - panel : panel) * Product::depth;
    };
    const auto load_weights = [&](int stage, int panel) {
      shared.loaded[stage].arrive_expecting(sizeof(typename Product::Operands));
      load_tile(shared.stages[stage].b[0], weights, shared.loaded[stage], term(panel), at.first_unit,
                at.layer * Cell::kProducts);
    };
    const auto load_states = [&](int stage, int panel) {
      load_tile(shared.stages[stage].a, states, shared.loaded[stage], term(panel), at.top,
                (at.step & 1) * cell.all.layers + at.layer);
    };
    if (is_loading && elect_lane()) {
      fence_async_copies();
#pragma unroll 1
      for (int panel = 0; panel < early; ++panel) load_weights((cursor.stage + panel) % Stages, panel);
    }
    wait();
    if (is_loading) {
      if (elect_lane()) {
        fence_async_copies();
        Cursor<Stages> next = cursor;
#pragma unroll 1
        for (int panel = 0; panel < product.steps; ++panel, next.next()) {
          if (panel >= early) shared.free[next.stage].wait(next.parity ^ 1), load_weights(next.stage, panel);
          load_states(next.stage, panel);
        }
      }
      __syncwarp();
      cursor.skip(product.steps);
    } else {
      started();
      typename Product::Sums own;
      product.multiply_tile(own, cursor, warp / 4 * 64, [] {});
      sync_named(1, Product::readers);
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 2) {
        const int row = warp * 16 + i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2;
        store<2>(sums() + row * kSumsPitch + column, {own[0][i], own[0][i + 1]});
      }
    }
    __syncthreads();
  }
};

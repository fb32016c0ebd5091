// Recurrent layers whose steps are large enough to be matrix products, in float32. A tile is all products of some units
// for some sequences, and waits only for the tiles of the step before that have the same sequences.
//
// Blocks draw tiles in the order of their steps, so whatever one waits for is in the hands of a block that is running.
#pragma once
#include "cell_layers.cuh"
#include "product_mma.cuh"

// What a block works on. Every other step takes its terms in reverse, and so starts with the weights that are still in
// the cache.
struct StepTile {
  i64 step;
  int layer, top, first_unit;

  INLINE bool is_reversed() const { return step & 1; }
};

// Multiplies a tile on any GPU's tensor cores, for the first `kThreads` threads to finish. `Product` is an
// `MmaProduct`.
template <class Product, int Rows, int Units>
struct MmaSteps {
  static constexpr int kRows = Rows, kUnits = Units, kThreads = Product::threads;
  const Product product;

  template <class Row>
  struct Operand {
    const Row row;
    const int reversed_from;

    INLINE const f32* find(int number, int x, bool& valid) const {
      return row(number) + (!valid ? 0 : reversed_from ? reversed_from - 4 - x : x);
    }
  };

  INLINE void start() {}

  // `wait` and `started` are those of `MmaProduct::sum_tile`.
  template <class Cell, class Wait, class Started>
  INLINE void multiply(const Cell& cell, StepTile at, Wait wait, Started started) {
    const auto states = [&](int sequence) { return cell.hidden_row(at.step, at.layer, sequence); };
    const auto weights = [&](u32 row) {
      return cell.all.weight_row(at.layer, row / Units, at.first_unit + row % Units);
    };
    const int end = at.is_reversed() ? product.k : 0;
    product.sum_tile(Operand<decltype(states)>{states, end}, Operand<decltype(weights)>{weights, end}, at.top, 0, wait,
                     started);
  }

  // The sum with this row-major number.
  INLINE f32 sum(int number) const {
    f32 sums[1];
    product.add_panels(sums, number);
    return sums[0];
  }
};

// The kernel before a `TiledCell`, which has these members.
template <class Layers>
INLINE void start_tiles(const Layers& all, f32* hidden, u64* counters, i64 bands) {
  constexpr int kHidden = Layers::kHidden, kPitch = Layers::kPitch;
  release_dependents();
  wait_for_inputs();
  const i64 count = all.layers * all.batch * kPitch;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    hidden[i] = i % kPitch < kHidden ? all.initial[i / kPitch * kHidden + i % kPitch] : 0;
    hidden[count + i] = 0;
    if (i <= bands) counters[i] = 0;
  }
}

// A step goes band by band, which lets the next one start early, unless its tiles should `ShareWeights`.
template <class Layers, class Steps, bool ShareWeights>
struct TiledCell {
  static constexpr int kRows = Steps::kRows, kUnits = Steps::kUnits, kThreads = Steps::kThreads;
  static constexpr int kStates = Layers::kStates, kProducts = Layers::kProducts, kHidden = Layers::kHidden;
  static constexpr int kPitch = Layers::kPitch, kAcross = (kHidden - 1) / kUnits + 1;
  // How many rounds a thread loads for at once. The sums of the largest tiles leave it few registers.
  static constexpr int kRounds = (kRows * kUnits - 1) / kThreads + 1;
  static constexpr int kMostAhead = kRows * kUnits * kProducts > 64 * kThreads ? 4 : 8;
  static constexpr int kAhead = kRounds < kMostAhead ? kRounds : kMostAhead;
  static_assert(kThreads % kUnits == 0);

  const Layers all;
  // Steps take turns at two copies of the hidden state `[layers, batch, kPitch]`.
  f32* const hidden;
  // The tiles that have been drawn, and then those finished in each band: one layer's run of `kRows` sequences.
  u64* const counters;
  Steps steps;
  const u32 bands = all.layers * ((all.batch - 1) / kRows + 1);

  INLINE f32* hidden_row(i64 step, i64 layer, i64 sequence) const {
    return hidden + (((step & 1) * all.layers + layer) * all.batch + sequence) * kPitch;
  }

  template <class Fetch, class Formula>
  INLINE void run(Fetch fetch, Formula formula) {
    __shared__ u64 drawn;
    release_dependents();
    steps.start();
    wait_for_inputs();
    if (threadIdx.x == 0) drawn = atomicAdd(counters, u64(1));
    __syncthreads();
    for (u64 tile = drawn; tile < all.steps * bands * kAcross; tile = drawn) {
      const u32 band = ShareWeights ? tile % bands : tile / kAcross % bands;
      const u32 column = ShareWeights ? tile / bands % kAcross : tile % kAcross;
      run_tile(tile / kAcross / bands, band, column * kUnits, drawn, fetch, formula);
      __syncthreads();
      if (threadIdx.x == 0) __threadfence(), atomicAdd(counters + 1 + band, u64(1));
    }
  }

  template <class Fetch, class Formula>
  INLINE void run_tile(i64 step, u32 band, int first_unit, u64& drawn, Fetch fetch, Formula formula) {
    const int layer = band % all.layers, top = band / all.layers * kRows, batch = all.batch;
    const i64 time = all.time(layer, step);
    const auto wait = [&] {
      if (threadIdx.x == 32) {
        while (*static_cast<volatile u64*>(counters + 1 + band) < step * kAcross) __nanosleep(20);
        __threadfence();
      }
      __syncthreads();
    };

    // A thread finishes one unit of one sequence in each round. Those past the end repeat the last, and are not stored.
    f32 values[kAhead][Layers::kValues];
    const int column = threadIdx.x % kUnits, unit = min(first_unit + column, kHidden - 1);
    const auto row = [&](int round) { return int((round * kThreads + threadIdx.x) / kUnits); };
    const auto start = [&](int round) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const i64 at[4] = {time, min(top + row(round + i), batch - 1), layer, unit};
        fetch(values[i], at);
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          const f32* const last = all.result_row(s, all.time(layer, step - 1), at[1], layer);
          values[i][s] = (step ? last : all.initial_row(s, at[1], layer))[unit];
        }
      }
    };

    steps.multiply(*this, {step, layer, top, first_unit}, wait, [&] { start(0); });
    // The last warp has nothing to finish where it is the one that loads.
    if (threadIdx.x == blockDim.x - 1) drawn = atomicAdd(counters, u64(1));
#pragma unroll 1
    for (int round = 0; round < kRounds && threadIdx.x < kThreads; round += kAhead) {
      if (round > 0) start(round);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
#pragma unroll
        for (int p = 0; p < kProducts; ++p) {
          values[i][kStates + p] = steps.sum((min(row(round + i), kRows - 1) * kProducts + p) * kUnits + column);
        }
        formula(values[i]);
        const int sequence = top + row(round + i);
        if (row(round + i) >= kRows || sequence >= batch || first_unit + column >= kHidden) continue;
        hidden_row(step + 1, layer, sequence)[unit] = values[i][0];
#pragma unroll
        for (int s = 0; s < kStates; ++s) all.result_row(s, time, sequence, layer)[unit] = values[i][s];
      }
    }
  }
};

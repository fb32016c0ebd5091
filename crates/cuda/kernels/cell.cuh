// Recurrent layers. A team of blocks takes a few sequences of one layer through all their steps. Each block owns some
// of the hidden units, keeps as much of their weights in registers as fits, and has the whole hidden state in shared
// memory.
#pragma once
#include "cell_layers.cuh"
#include "reduce.cuh"

// A team hands the hidden state on from step to step. `kSplit` neighbouring threads share the sums of one unit.
struct OneBlock {
  static constexpr int kBlocks = 1, kSplit = 8;
  // Whether the team goes on to other sequences when it is done.
  static constexpr bool kIsPersistent = false;

  INLINE void start(u32) {}
  INLINE void finish(i64) {}

  // Takes a thread's part of the state that a step starts from. Lanes `Sequences` apart have the same part of a unit.
  template <int Sequences, class T>
  INLINE void share(i64, T* to, T value) {
    if (threadIdx.x % kSplit < Sequences) *to = value;
  }

  // Stores an element of the result.
  template <class T>
  static INLINE void keep(T* to, T value) {
    *to = value;
  }

  // Returns once the state that a step starts from is in shared memory. The last argument finds it in the result.
  template <int Sequences, int Hidden, int Row, int Threads, class Source>
  INLINE void wait(i64, const void*, Source) {
    __syncthreads();
  }
};

// A thread sums every `kSplit`th vector of its unit's products for all sequences. The first `kHeld` vectors of weights
// stay in registers.
template <class Cell>
struct PlainProducts {
  using T = typename Cell::Element;
  static constexpr int kLanes = Cell::kLanes, kProducts = Cell::kProducts, kSequences = Cell::kSequences;
  static_assert(Cell::kHeld == 0 || Cell::kRounds == 1);
  using Terms = Vector<T, kLanes>;
  Terms held[Cell::kHeld + (Cell::kHeld == 0)][kProducts];

  static INLINE int place(int term) { return (term * Cell::kSplit + threadIdx.x % Cell::kSplit) * kLanes; }

  INLINE explicit PlainProducts(const Cell& cell) {
#pragma unroll
    for (int i = 0; i < Cell::kHeld * kProducts; ++i) {
      held[i / kProducts][i % kProducts] = cell.load_weights(Cell::unit(0), i % kProducts, place(i / kProducts));
    }
  }

  // Leaves the products of the thread's unit and sequence in `products`. Slot `s` sums sequence `s ^ own_sequence()`,
  // so that each exchange between lanes halves the slots.
  INLINE void multiply(const Cell& cell, int round, const T* hidden, T* products) const {
    T sums[kSequences][kProducts] = {};
    const auto add = [&](int term, const Terms(&factors)[kProducts]) {
#pragma unroll
      for (int s = 0; s < kSequences; ++s) {
        const Terms state = load<kLanes>(hidden + (s ^ Cell::own_sequence()) * Cell::kRow + place(term));
#pragma unroll
        for (int i = 0; i < kLanes * kProducts; ++i) {
          sums[s][i % kProducts] += state.at[i / kProducts] * factors[i % kProducts].at[i / kProducts];
        }
      }
    };
#pragma unroll
    for (int term = 0; term < Cell::kHeld; ++term) add(term, held[term]);
#pragma unroll 2
    for (int term = Cell::kHeld; term < Cell::kTerms; ++term) {
      Terms factors[kProducts];
      for (int p = 0; p < kProducts; ++p) factors[p] = cell.load_weights(Cell::unit(round), p, place(term));
      add(term, factors);
    }
#pragma unroll
    for (int p = 0; p < kProducts; ++p) {
#pragma unroll
      for (int s = kSequences - 1; s > 0; --s) {
        const int half = s >= 4 ? 4 : s >= 2 ? 2 : 1;
        sums[s - half][p] += from_lane_xor(sums[s][p], half);
      }
      products[p] = across_lanes<Cell::kSplit / kSequences, kSequences>(sums[0][p], [](T a, T b) { return a + b; });
    }
  }
};

// A thread has one unit in each of `Rounds`, and applies the formula for one of the `Sequences`.
template <class Layers, class Team, template <class> class Multiplier, int Threads, int Rounds, int Sequences, int Held,
          int Gap>
struct Cell {
  using Element = typename Layers::Element;
  using T = Element;
  static constexpr int kStates = Layers::kStates, kProducts = Layers::kProducts, kHidden = Layers::kHidden;
  static constexpr int kThreads = Threads, kRounds = Rounds, kSequences = Sequences, kHeld = Held;
  static constexpr int kSplit = Team::kSplit, kLanes = 16 / sizeof(T);
  static constexpr int kTerms = (kHidden + kSplit * kLanes - 1) / (kSplit * kLanes), kUnits = Rounds * Threads / kSplit;
  // A sequence's state in shared memory. A gap after it puts the next in other banks.
  static constexpr int kRow = (Team::kBlocks * kUnits + 4 * kSplit - 1) / (4 * kSplit) * (4 * kSplit) + Gap;

  const Layers all;
  // The layer and the sequences at hand.
  u32 job = blockIdx.x / Team::kBlocks;

  INLINE i64 layer() const { return job % all.layers; }
  INLINE i64 first_sequence() const { return job / all.layers * Sequences; }
  static INLINE int own_sequence() { return threadIdx.x % Sequences; }
  static INLINE int unit(int round) {
    return blockIdx.x % Team::kBlocks * kUnits + (round * Threads + threadIdx.x) / kSplit;
  }

  // Units and sequences past the end repeat the last one, and are not stored.
  INLINE T start(int state, int sequence, int unit) const {
    return all.initial_row(state, min(first_sequence() + sequence, all.batch - 1), layer())[min(unit, kHidden - 1)];
  }

  // Zeros past the end of a row.
  INLINE Vector<T, kLanes> load_weights(int unit, int product, int place) const {
    const bool is_inside = Layers::kPitch % (kSplit * kLanes) == 0 || place < Layers::kPitch;
    return is_inside ? load<kLanes>(all.weight_row(layer(), product, unit) + place) : Vector<T, kLanes>{};
  }

  template <class Fetch, class Formula>
  INLINE void run(Fetch fetch, Formula formula) {
    release_dependents();
    if (!all.are_weights_constant) wait_for_inputs();
    if constexpr (Team::kIsPersistent) {
      for (; first_sequence() < all.batch; job += gridDim.x / Team::kBlocks) run_job(fetch, formula);
    } else {
      run_job(fetch, formula);
    }
  }

  template <class Fetch, class Formula>
  INLINE void run_job(Fetch fetch, Formula formula) const {
    const Multiplier<Cell> multiplier(*this);
    wait_for_inputs();

    // Steps take turns at two copies of the hidden state, so that one wait a step is enough.
    T* const hidden = reinterpret_cast<T*>(dynamic_shared());
    for (int i = threadIdx.x; i < Sequences * kRow; i += Threads) {
      hidden[i] = i % kRow < kHidden ? start(0, i / kRow, i % kRow) : T(0);
      hidden[Sequences * kRow + i] = T(0);
    }
    T states[Rounds][kStates];
    for (int i = 0; i < Rounds * kStates; ++i) {
      states[i / kStates][i % kStates] = start(i % kStates, own_sequence(), unit(i / kStates));
    }
    Team team;
    team.start(Team::kBlocks * kUnits * Sequences * sizeof(T));

    const i64 own_layer = layer(), first = first_sequence(), sequence = first + own_sequence();
    const i64 batch = all.batch;
    for (i64 step = 0; step < all.steps; ++step) {
      const i64 time = all.time(own_layer, step);
      T* const current = hidden + (step & 1) * Sequences * kRow;
#pragma unroll 1
      for (int round = 0; round < Rounds; ++round) {
        T values[Layers::kValues];
        const i64 at[4] = {time, min(sequence, batch - 1), own_layer, min(unit(round), kHidden - 1)};
        fetch(values, at);
        if (round == 0) {
          team.template wait<Sequences, kHidden, kRow, Threads>(step, current, [&](int s) {
            return all.result_row(0, all.time(own_layer, step - 1), min(first + s, batch - 1), own_layer);
          });
        }
        multiplier.multiply(*this, round, current, values + kStates);
        for (int s = 0; s < kStates; ++s) values[s] = states[round][s];
        formula(values);
        T* const next = hidden + ((~step & 1) * Sequences + own_sequence()) * kRow + unit(round);
        team.template share<Sequences>(step + 1, next, unit(round) < kHidden ? values[0] : T(0));
        const bool is_stored = threadIdx.x % kSplit < Sequences && sequence < batch && unit(round) < kHidden;
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          states[round][s] = values[s];
          if (is_stored) Team::keep(all.result_row(s, time, sequence, own_layer) + at[3], values[s]);
        }
      }
    }
    team.finish(all.steps);
  }
};

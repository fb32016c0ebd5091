// Recurrent layers. A team of blocks takes one sequence of one layer through all its steps. Each block owns some of the
// hidden units, keeps their weights in registers if they fit, and has the whole hidden state in shared memory.
#pragma once
#include "math.cuh"

// An operand `[layers, steps, batch, hidden]` with any strides.
template <class T>
struct CellOperand {
  const T* data;
  i64 strides[4];

  INLINE T operator()(const i64 (&at)[4]) const {
    return data[at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2] + at[3] * strides[3]];
  }
};

struct OneBlock {
  static constexpr int kBlocks = 1;
  static INLINE void sync() { __syncthreads(); }
  template <class T>
  static INLINE void share(T* to, T value) {
    *to = value;
  }
};

// `Split` neighbouring threads share the sum of one column of the products, each taking `Lanes` terms at a time.
template <class T, class Team, int States, int Products, int Operands, int Hidden, int Threads, int Split, int Lanes,
          bool IsResident>
struct Cell {
  static constexpr int kUnits = (Hidden + Team::kBlocks - 1) / Team::kBlocks, kColumns = Products * kUnits;
  static constexpr int kRounds = (kColumns * Split + Threads - 1) / Threads, kOwned = (kUnits + Threads - 1) / Threads;
  static constexpr int kTerms = (Hidden / Lanes + Split - 1) / Split;
  using Terms = Vector<T, Lanes>;

  // `initial` is `[States, layers, batch, Hidden]`, `weights` `[layers, Products, Hidden, Hidden]` and `result`
  // `[States, layers, steps, batch, Hidden]`.
  T* result;
  const T *initial, *weights;
  i64 layers, steps, batch;

  INLINE i64 layer() const { return blockIdx.x / Team::kBlocks / batch; }
  INLINE i64 sequence() const { return blockIdx.x / Team::kBlocks % batch; }
  static INLINE int first_unit() { return blockIdx.x % Team::kBlocks * kUnits; }
  static INLINE int column(int round) { return (round * Threads + threadIdx.x) / Split; }
  static INLINE int place(int term) { return (term * Split + threadIdx.x % Split) * Lanes; }

  // Threads with no column or term of their own read the last one, and their sums are not used.
  INLINE Terms load_weights(int round, int term) const {
    const int own = min(column(round), kColumns - 1), unit = min(first_unit() + own % kUnits, Hidden - 1);
    const T* const row = weights + ((layer() * Products + own / kUnits) * Hidden + unit) * Hidden;
    return load<Lanes>(row + min(place(term), Hidden - Lanes));
  }

  template <class Weights>
  static INLINE void multiply(int round, const T* hidden, T* products, Weights weights_of) {
    T sums[Lanes] = {};
#pragma unroll(IsResident ? kTerms : 8)
    for (int term = 0; term < kTerms; ++term) {
      const Terms factors = weights_of(term);
      if (Hidden % (Split * Lanes) != 0 && place(term) >= Hidden) continue;
      const Terms state = load<Lanes>(hidden + place(term));
      for (int lane = 0; lane < Lanes; ++lane) sums[lane] += state.at[lane] * factors.at[lane];
    }
    for (int lane = 1; lane < Lanes; ++lane) sums[0] += sums[lane];
    for (int mask = Split / 2; mask > 0; mask /= 2) sums[0] += __shfl_xor_sync(~0u, sums[0], mask);
    if (threadIdx.x % Split == 0 && column(round) < kColumns) products[column(round)] = sums[0];
  }

  // A unit's values are its states, products and operands. `fetch(values, at)` loads the operands, and
  // `formula(values)` replaces the states by the next ones.
  template <class Fetch, class Formula>
  INLINE void run(Fetch fetch, Formula formula) const {
    T* const hidden = reinterpret_cast<T*>(dynamic_shared());
    T* const products = hidden + 2 * Hidden;
    T values[kOwned][States + Products + Operands];
    const auto for_each_unit = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const int local = i * Threads + threadIdx.x;
        if (local < kUnits && first_unit() + local < Hidden) visit(local, first_unit() + local, values[i]);
      }
    };
    release_dependents();
    wait_for_inputs();

    Terms resident[IsResident ? kRounds : 1][IsResident ? kTerms : 1];
    if constexpr (IsResident) {
#pragma unroll
      for (int i = 0; i < kRounds * kTerms; ++i)
        resident[i / kTerms][i % kTerms] = load_weights(i / kTerms, i % kTerms);
    }
    const i64 own_layer = layer(), own_sequence = sequence();
    const T* const start = initial + (own_layer * batch + own_sequence) * Hidden;
    for (int unit = threadIdx.x; unit < Hidden; unit += Threads) hidden[unit] = start[unit];
    for_each_unit([&](int, int unit, auto& own) {
      for (int s = 0; s < States; ++s) own[s] = start[s * layers * batch * Hidden + unit];
    });
    Team::sync();

    // Steps take turns at the two copies of the hidden state, so that one barrier of the team a step is enough.
    for (i64 step = 0; step < steps; ++step) {
      for_each_unit([&](int, int unit, auto& own) {
        const i64 at[4] = {own_layer, step, own_sequence, unit};
        fetch(own, at);
      });
#pragma unroll(IsResident ? kRounds : 1)
      for (int round = 0; round < kRounds; ++round) {
        multiply(round, hidden + step % 2 * Hidden, products,
                 [&](int term) { return IsResident ? resident[round][term] : load_weights(round, term); });
      }
      __syncthreads();
      for_each_unit([&](int local, int unit, auto& own) {
        for (int p = 0; p < Products; ++p) own[States + p] = products[p * kUnits + local];
        formula(own);
        Team::share(hidden + (step + 1) % 2 * Hidden + unit, own[0]);
      });
      // The results are stored after the barrier, which would otherwise wait for them.
      Team::sync();
      for_each_unit([&](int, int unit, auto& own) {
        for (int s = 0; s < States; ++s) {
          result[(((s * layers + own_layer) * steps + step) * batch + own_sequence) * Hidden + unit] = own[s];
        }
      });
    }
  }
};

// The matrix product on any GPU's tensor cores: a block computes one tile from a ring of asynchronous copies.
#pragma once
#include "product.cuh"

// An operand tells where each chunk of each row lies, and may find that a `valid` one is zeros. `a` may differ with the
// columns that it is multiplied by.
template <class T>
struct DenseRows {
  const T* const from;
  const i64 stride;

  __device__ __forceinline__ DenseRows for_column(int) const { return *this; }

  __device__ __forceinline__ const T* find(int row, int x, bool& valid) const {
    return from + row * stride + (valid ? x : 0);
  }
};

// Exact: float32 operands keep their precision.
// The block's warps divide the tile `Down` by `Across`, and each step of k into `Deep` panels of 128 bytes.
// The rows of both operands start at multiples of 16 bytes, and k is a multiple of 16 bytes.
template <class T, bool Exact, int Rows, int Columns, int Down, int Across, int Deep, int Stages, int V>
struct MmaProduct {
  static constexpr int threads = 32 * Down * Across * Deep;
  static constexpr int chunk = 16 / sizeof(T), chunks = 8 * Deep, depth = chunk * chunks;
  static constexpr int warp_rows = Rows / Down, warp_columns = Columns / Across;
  static constexpr int pieces = Rows * Columns / V;
  static_assert(warp_rows % 16 == 0 && warp_columns % 16 == 0 && threads % chunks == 0);

  using Sum = typename ProductTypes<T>::Sum;
  using Weight = typename ProductTypes<T>::Weight;
  using Sums = Sum[warp_rows / 16][warp_columns / 8][4];

  // Chunk c of row r lies at c ^ r % 8, so that eight rows of a column of chunks fall in different banks.
  template <int Height>
  using Tile = uint4[Height][chunks];

  union Shared {
    struct {
      Tile<Rows> a;
      Tile<Columns> b;
    } stages[Stages];
    Sum sums[Deep][Rows][Columns + 8];
  };

  const int m, n, k;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp % Down * warp_rows, warp_column = warp / Down % Across * warp_columns;
  const int panel = warp / (Down * Across);

  // Rows past the end repeat the last one: their sums are dropped.
  template <int Height, class Operand>
  __device__ __forceinline__ void copy(Tile<Height>& tile, const Operand& operand, int first, int end, int step) const {
    const int c = threadIdx.x % chunks, x = step * depth + c * chunk;
#pragma unroll
    for (int top = 0; top < Height; top += threads / chunks) {
      const int r = top + threadIdx.x / chunks;
      if (Height % (threads / chunks) == 0 || r < Height) {
        bool valid = x < k;
        const auto* from = operand.find(min(first + r, end - 1), x, valid);
        copy_async(&tile[r][c ^ r % 8], from, valid);
      }
    }
  }

  // Reads 16 rows by 32 bytes: the upper rows are in words 0 and 2.
  template <int Height>
  __device__ __forceinline__ void read(u32 (&words)[4], const Tile<Height>& tile, int top, int slice) const {
    load_matrices(words, &tile[top + lane % 16][panel * 8 + ((slice * 2 + lane / 16) ^ lane % 8)]);
    round_operand<T, Exact>(words);
  }

  __device__ __forceinline__ void multiply(Sums& sums, Sums& corrections, int stage) const {
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      u32 a[warp_rows / 16][4], b[warp_columns / 16][4];
#pragma unroll
      for (int i = 0; i < warp_rows / 16; ++i) read<Rows>(a[i], shared.stages[stage].a, warp_row + 16 * i, slice);
#pragma unroll
      for (int j = 0; j < warp_columns / 16; ++j)
        read<Columns>(b[j], shared.stages[stage].b, warp_column + 16 * j, slice);
#pragma unroll
      for (int i = 0; i < warp_rows / 16; ++i) {
#pragma unroll
        for (int j = 0; j < warp_columns / 8; ++j) {
          add_product<T, Exact>(sums[i][j], corrections[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
        }
      }
    }
  }

  __device__ __forceinline__ void share(const Sums& sums, const Sums& corrections) const {
#pragma unroll
    for (int i = 0; i < warp_rows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < warp_columns / 8; ++j) {
        Vector<Sum, 2> pair;
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          pair.at[e] = sums[i / 2][j][i % 2 * 2 + e];
          if constexpr (Exact) pair.at[e] = corrected(pair.at[e], corrections[i / 2][j][i % 2 * 2 + e]);
        }
        store(&shared.sums[panel][warp_row + 8 * i + lane / 4][warp_column + 8 * j + lane % 4 * 2], pair);
      }
    }
  }

  __device__ __forceinline__ void add_panels(Sum (&values)[V], int piece) const {
#pragma unroll
    for (int source = 0; source < Deep; ++source) {
      const auto part = load<V>(&shared.sums[source][piece / (Columns / V)][piece % (Columns / V) * V]);
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = source ? values[i] + part.at[i] : part.at[i];
    }
  }

  // Leaves the tile at `top` and `left` in `shared.sums`. It calls `wait` before it reads `a`, and `started` once the
  // first copies are under way.
  template <class A, class B, class Wait, class Started>
  __device__ __forceinline__ void sum_tile(const A& a, const B& b, int top, int left, Wait wait,
                                           Started started) const {
    const int steps = (k - 1u) / depth + 1;
    const auto copy_a = [&](int step) { copy<Rows>(shared.stages[step % Stages].a, a, top, m, step); };
    const auto copy_b = [&](int step) { copy<Columns>(shared.stages[step % Stages].b, b, left, n, step); };
#pragma unroll 1
    for (int step = 0; step < min(Stages - 1, steps); ++step) copy_b(step);
    wait();
#pragma unroll 1
    for (int step = 0; step < Stages - 1; ++step) {
      if (step < steps) copy_a(step);
      commit_copies();
    }
    started();

    Sums sums = {}, corrections = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<Stages - 2>();
      __syncthreads();
      if (step + Stages - 1 < steps) copy_a(step + Stages - 1), copy_b(step + Stages - 1);
      commit_copies();
      multiply(sums, corrections, step % Stages);
    }
    __syncthreads();
    share(sums, corrections);
    __syncthreads();
  }

  // The grid has a block for each tile.
  template <class Operand, class Epilogue>
  __device__ __forceinline__ void run(const Operand& a, DenseRows<Weight> b, Epilogue epilogue) const {
    release_dependents();
    const Corner at = tile_corner(blockIdx.x, (m - 1u) / Rows + 1, (n - 1u) / Columns + 1);
    const int top = at.row * Rows, left = at.column * Columns;
    constexpr int rounds = (pieces - 1) / threads + 1, ahead = rounds < 4 ? rounds : 4;
    Pending<Epilogue> pending[ahead];
    const auto start = [&](int slot, int round) {
      const u32 piece = round * threads + threadIdx.x;
      const int row = piece < pieces ? top + piece / (Columns / V) : m;
      pending[slot].template start<V>(epilogue, row, left + piece % (Columns / V) * V, m, n);
    };
    const auto start_first = [&] {
#pragma unroll
      for (int i = 0; i < ahead; ++i) start(i, i);
    };
    sum_tile(a.for_column(left), b, top, left, [] { wait_for_inputs(); }, start_first);

#pragma unroll 1
    for (int round = 0; round < rounds; round += ahead) {
#pragma unroll
      for (int i = 0; i < ahead; ++i) {
        Sum values[V];
        add_panels(values, min((round + i) * threads + int(threadIdx.x), pieces - 1));
        pending[i].end(values);
        if constexpr (rounds > ahead) start(i, round + ahead + i);
      }
    }
  }
};

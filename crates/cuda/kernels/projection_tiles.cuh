// Many rows times a matrix of quantized weights, on tensor cores.
//
// The weights stay quantized in shared memory, and become halves in the registers of the product's first operand. So
// the product is transposed: a warp has 16 rows of the matrix, and a column for each of the block's tokens.
#pragma once
#include "product.cuh"
#include "weights.cuh"

// Wide:  how many warps have rows of their own.
// Deep:  how many warps share those rows, each for a panel of 64 elements in every step.
// Gated: a warp has the same 8 rows of two matrices, which give 8 results.
template <class Matrix, int Wide, int Deep, int Tokens, int Stages, bool Gated>
struct TileProjection {
  using T = typename Matrix::Element;
  static constexpr int k = Matrix::k, block = Matrix::block, threads = 32 * Wide * Deep, rows = 16 * Wide;
  static constexpr int V = Gated ? 1 : 2, columns = 8 * V * Wide, steps = (k - 1) / (64 * Deep) + 1;
  static constexpr int chunks = 64 / Matrix::width, words = block == 16 ? 2 : 1, ahead = Stages - 1;

  struct alignas(1024) Stage {
    uint4 input[Deep][Tokens][8];
    // The padding keeps the chunks that are copied together in different banks.
    Vector<u32, 4> values[Deep * chunks][rows + (Deep * chunks < 8 ? 8 / (Deep * chunks) : 1)];
    // The words that hold a panel's scales and zero points.
    u32 scales[Deep * words][rows], zeros[Matrix::zero < 0 ? Deep * words : 1][rows];
  };

  union Shared {
    Stage stages[Stages];
    Vector<float, 4> sums[Deep][Wide][Tokens / 8][32];
  };

  const int m, n;
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 % Wide * 16, panel = threadIdx.x / 32 / Wide;
  const u32 down = (m - 1u) / Tokens + 1;
  const int first_token = blockIdx.x % down * Tokens, left = blockIdx.x / down * columns;

  // The matrix's row for one of the block's. A lane's two are neighbours in the result, or else the two of a gate.
  INLINE u32 row_of(int row) const {
    return min(left + (row / 16 * 8 + row % 8) * V + (Gated ? 0 : row / 8 % 2), n - 1);
  }

  // Calls `visit(row, place)` for this thread's share of `Rows` rows of `Places`.
  template <int Rows, int Places, class Visit>
  static INLINE void share(Visit visit) {
#pragma unroll
    for (int first = 0; first < Rows * Places; first += threads) {
      if (first + threads <= Rows * Places || first + threadIdx.x < Rows * Places)
        visit(first / Places + threadIdx.x / Places, threadIdx.x % Places);
    }
  }

  static INLINE bool is_inside(int x) { return k % (64 * Deep) == 0 || x < k; }

  INLINE void copy_weights(const Matrix& first, const Matrix& second, int step) const {
    Stage& stage = shared.stages[step % Stages];
    share<rows, Deep * chunks>([&](int row, int chunk) {
      const int x = step * 64 * Deep + chunk * Matrix::width;
      const uint4* values = static_cast<const uint4*>(row / 8 % 2 ? second.values : first.values);
      copy_ahead(&stage.values[chunk][row],
                 values + u64(row_of(row)) * (k / Matrix::width) + (is_inside(x) ? x / Matrix::width : 0),
                 is_inside(x));
    });
    share<rows, Deep * words>([&](int row, int word) {
      const int x = step * 64 * Deep + word * (64 / words);
      const u64 at = (u64(row_of(row)) * (k / block) + (is_inside(x) ? x / block : 0)) & ~1ull;
      copy_ahead<4>(&stage.scales[word][row], (row / 8 % 2 ? second.scales : first.scales) + at, is_inside(x));
      if constexpr (Matrix::zero < 0)
        copy_ahead<4>(&stage.zeros[word][row], (row / 8 % 2 ? second.zeros : first.zeros) + at, is_inside(x));
    });
  }

  // Tokens past the end repeat the last one: their sums are dropped.
  INLINE void copy_input(const T* input, int step) const {
    share<Tokens, 8 * Deep>([&](int token, int chunk) {
      const int x = step * 64 * Deep + 8 * chunk;
      const T* from = input + u64(min(first_token + token, m - 1)) * k + (is_inside(x) ? x : 0);
      copy_async(&shared.stages[step % Stages].input[chunk / 8][token][chunk % 8 ^ token % 8], from, is_inside(x));
    });
  }

  // The first operands for the 32 elements of one half of the warp's panel.
  INLINE void dequantize(u32 (&weights)[2][4], int step, int half) const {
    const Stage& stage = shared.stages[step % Stages];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = top + 8 * lower + lane / 4;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int x = 32 * half + 16 * i, word = panel * words + x * words / 64;
        const u32 number = block < 64 ? x / block : row_of(row) * (k / block) + (step * Deep + panel) * 64 / block;
        const auto pick = [&](u32 pair) { return __byte_perm(pair, 0, number % 2 ? 0x3232 : 0x1010); };
        const Dequantizer<T> by = {
            pick(stage.scales[word][row]),
            Matrix::zero < 0 ? pick(stage.zeros[Matrix::zero < 0 ? word : 0][row]) : Matrix::zero * 0x10001u};
        const auto values = load<4>(stage.values[panel * chunks + x / Matrix::width][row].at);
#pragma unroll
        for (int j = 0; j < 2; ++j) weights[i][2 * j + lower] = Matrix::operand(by, values, i, j);
      }
    }
  }

  INLINE void multiply(float (&sums)[Tokens / 2], int step, int half) const {
    u32 weights[2][4];
    dequantize(weights, step, half);
#pragma unroll
    for (int j = 0; j < Tokens / 8; ++j) {
      u32 x[4];
      load_matrices(x, &shared.stages[step % Stages].input[panel][8 * j + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        mma<T>(reinterpret_cast<float (&)[4]>(sums[4 * j]), weights[i], x[2 * i], x[2 * i + 1]);
    }
  }

  // `sums(j)` gives this lane's four sums for the tokens from `8 * j` on, for `Count` of them that lie `Deep` apart.
  template <int Count, class Sums, class Epilogue>
  INLINE void finish(Sums sums, Epilogue& epilogue) const {
    constexpr int together = Count < 4 ? Count : 4;
#pragma unroll
    for (int first = 0; first < Count; first += together) {
      Pending<Epilogue> pending[2 * together];
#pragma unroll
      for (int i = 0; i < 2 * together; ++i) {
        const int token = 8 * ((first + i / 2) * Deep + panel) + lane % 4 * 2 + i % 2;
        pending[i].template start<V>(epilogue, first_token + token, left + (top / 2 + lane / 4) * V, m, n);
      }
#pragma unroll
      for (int i = 0; i < 2 * together; ++i) {
        const Vector<float, 4> four = sums(first + i / 2);
        const float upper = four.at[i % 2], lower = four.at[2 + i % 2];
        if constexpr (Gated) {
          pending[i].end({gated(upper, lower)});
        } else {
          pending[i].end({upper, lower});
        }
      }
    }
  }

  template <class Epilogue>
  INLINE void run(const T* input, Matrix first, Matrix second, Epilogue epilogue) const {
    release_dependents();
#pragma unroll 1
    for (int step = 0; step < min(ahead, steps); ++step) copy_weights(first, second, step);
    wait_for_inputs();
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) {
      if (step < steps) copy_input(input, step);
      commit_copies();
    }

    float sums[Tokens / 2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<ahead - 1>();
      __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(sums, step, half);
        if (half == 0 && step + ahead < steps)
          copy_input(input, step + ahead), copy_weights(first, second, step + ahead);
      }
      commit_copies();
    }

    const auto own = [&](int j) {
      return Vector<float, 4>{{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]}};
    };
    if constexpr (Deep == 1) {
      finish<Tokens / 8>(own, epilogue);
    } else {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < Tokens / 8; ++j) shared.sums[panel][top / 16][j][lane] = own(j);
      __syncthreads();
      const auto total = [&](int j) {
        Vector<float, 4> four = {};
#pragma unroll
        for (int i = 0; i < 4 * Deep; ++i)
          four.at[i % 4] += load<4>(shared.sums[i / 4][top / 16][j * Deep + panel][lane].at).at[i % 4];
        return four;
      };
      if (panel < Tokens / 8) finish<(Tokens / 8 - 1) / Deep + 1>(total, epilogue);
    }
  }
};

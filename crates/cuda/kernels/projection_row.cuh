// One row times a matrix of weights at the speed of memory, with the row's norm before and a gate after it.
//
// A block loads all its weights before its input is ready, a warp 512 neighbouring bytes at a time. What is then left
// to do should be short, so the tensor cores do it: each group of four lanes is a row of one operand and a column of
// the other, and the diagonal of the product holds the groups' dot products.
#pragma once
#include "product.cuh"
#include "weights.cuh"

// Along:  how many warps divide k.
// Across: how many groups of those a block has, each for `Pairs` pairs of the matrix's rows.
// Gated:  a pair is the same row of two matrices, which give one result.
// Run:    the length of the runs that are normalized, or 0.
// Centred: the norm takes off the mean of the whole row, and its factors have a second row that it adds.
template <class Matrix, int Along, int Across, int Pairs, bool Gated, int Run, bool Centred>
struct RowProjection {
  using T = typename Matrix::Element;
  using Piece = Vector<u32, 4>;
  static constexpr int threads = 32 * Along * Across, rows = 2 * Pairs * Across, columns = Gated ? rows / 2 : rows;
  static constexpr int fragments = Matrix::k / Matrix::width, steps = (fragments - 1) / (32 * Along) + 1;
  static constexpr int pieces = Matrix::k / 8, held = (pieces - 1) / threads + 1;
  static constexpr bool is_staged = Run > 0 || Matrix::bits < 16;

  struct Shared {
    alignas(16) float partial[rows][8 * Along + 4];
    alignas(16) float warp_sums[2][16];
    // The padding keeps a fragment's pieces in different banks.
    Piece input[Matrix::pieces][is_staged ? fragments + 2 : 1];
  };

  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());

  static INLINE u32 piece_number(int i) { return min(i * threads + int(threadIdx.x), pieces - 1); }
  static INLINE bool holds(int i) { return (i + 1) * threads <= pieces || i * threads + threadIdx.x < pieces; }

  // The sum of all threads' `parts`, through memory that serves just this call.
  static INLINE float block_sum(const float (&parts)[held], float* warp_sums) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < held; ++i) total += holds(i) ? parts[i] : 0;
    warp_sums[threadIdx.x / 32] = lane_sum<32>(total);
    __syncthreads();
    total = 0;
#pragma unroll
    for (int warp = 0; warp < threads / 32; ++warp) total += warp_sums[warp];
    return total;
  }

  template <class Step>
  INLINE void normalize(Piece (&input)[held], Kept<Step> (&early)[1 + Centred][held], float epsilon) const {
    Vector<float, 8> factors[1 + Centred][held];
#pragma unroll
    for (int i = 0; i < (1 + Centred) * held; ++i) factors[i / held][i % held] = early[i / held][i % held].step()();
    float mean = 0, sums[held] = {}, squares[held] = {}, total = 0;
    const auto element = [&](int i, int e) { return float(bit_cast<Vector<T, 8>>(input[i]).at[e]) - mean; };
    if constexpr (Centred) {
#pragma unroll
      for (int i = 0; i < 8 * held; ++i) sums[i / 8] += element(i / 8, i % 8);
      mean = block_sum(sums, shared.warp_sums[0]) * (1.0f / Run);
    }
#pragma unroll
    for (int i = 0; i < 8 * held; ++i)
      squares[i / 8] = fmaf(element(i / 8, i % 8), element(i / 8, i % 8), squares[i / 8]);
    if constexpr (Run == Matrix::k) total = block_sum(squares, shared.warp_sums[1]);
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if constexpr (Run != Matrix::k) total = lane_sum<Run / 8>(squares[i]);
      const float inverse = rsqrtf(fmaf(total, 1.0f / Run, epsilon));
      const auto normed = [&](int e) {
        const float scaled = element(i, e) * inverse * factors[0][i].at[e];
        return Centred ? scaled + factors[Centred][i].at[e] : scaled;
      };
#pragma unroll
      for (int e = 0; e < 4; ++e) input[i].at[e] = pack<T>(normed(2 * e), normed(2 * e + 1));
    }
  }

  INLINE float row_sum(int row) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 8 * Along; i += 4) {
      const auto part = load<4>(&shared.partial[row][i]);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[e] += part.at[e];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  template <class Factors, class Epilogue>
  INLINE void run(const T* x, Matrix first, Matrix second, int n, Factors factors, float epsilon,
                  Epilogue epilogue) const {
    release_dependents();
    const int lane = threadIdx.x % 32, place = threadIdx.x % (32 * Along), top = threadIdx.x / (32 * Along) * Pairs;
    const auto inside = [&](int step) {
      return (step + 1) * 32 * Along <= fragments || step * 32 * Along + place < fragments;
    };

    Kept<decltype(factors(0, 0))> early[1 + Centred][held];
#pragma unroll
    for (int i = 0; i < (1 + Centred) * held; ++i)
      early[i / held][i % held].keep(factors(i / held, piece_number(i % held) * 8));
    typename Matrix::Fragment weights[steps][2 * Pairs] = {};
#pragma unroll
    for (int row = 0; row < 2 * Pairs; ++row) {
      const int column = min(blockIdx.x * columns + (Gated ? top + row / 2 : 2 * top + row), n - 1u);
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        if (inside(step)) weights[step][row] = (row % 2 ? second : first).fetch(column, step * 32 * Along + place);
      }
    }
    wait_for_inputs();

    const u32* words = reinterpret_cast<const u32*>(x);
    Piece input[is_staged ? held : steps];
#pragma unroll
    for (int i = 0; i < (is_staged ? held : steps); ++i) {
      input[i] = load<4>(words + 4 * (is_staged ? piece_number(i) : min(i * 32 * Along + place, pieces - 1)));
    }
    Pending<Epilogue> pending;
    pending.template start<1>(epilogue, 0, blockIdx.x * columns + threadIdx.x % columns, 1, n);
    if constexpr (Run > 0) normalize(input, early, epsilon);
    if constexpr (is_staged) {
#pragma unroll
      for (int i = 0; i < held; ++i) {
        const u32 number = piece_number(i);
        if (holds(i)) shared.input[number % Matrix::pieces][number / Matrix::pieces] = Matrix::reorder(input[i]);
      }
      __syncthreads();
    }

    float sums[Pairs][2][4] = {};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int j = 0; j < Matrix::pieces; ++j) {
        Piece b = {};
        if (inside(step)) b = is_staged ? shared.input[j][step * 32 * Along + place] : input[is_staged ? 0 : step];
#pragma unroll
        for (int pair = 0; pair < Pairs; ++pair) {
          const Piece upper = weights[step][2 * pair].piece(j), lower = weights[step][2 * pair + 1].piece(j);
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            mma<T>(sums[pair][i / 2], {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]}, b.at[i],
                   b.at[i + 1]);
          }
        }
      }
    }
    const int group = lane / 4;
#pragma unroll
    for (int row = 0; row < 2 * Pairs; ++row) {
      const auto sum = [&](int i) { return sums[row / 2][0][row % 2 * 2 + i] + sums[row / 2][1][row % 2 * 2 + i]; };
      if (lane % 4 == group / 2) shared.partial[2 * top + row][place / 4] = group % 2 ? sum(1) : sum(0);
    }
    __syncthreads();
    if (threadIdx.x >= columns) return;
    float result[1] = {row_sum(Gated ? 2 * threadIdx.x : threadIdx.x)};
    if constexpr (Gated) result[0] = gated(result[0], row_sum(2 * threadIdx.x + 1));
    pending.end(result);
  }
};

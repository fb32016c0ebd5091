// One token's attention over a cache, with its rotation and its entry into the cache.
//
// A few blocks take the queries of up to eight heads that share a key head. Their warps divide the keys, which go from
// memory straight into the tensor cores' registers, and each leaves a partial result for every query. The blocks then
// merge those, taking the queries in turn: within a cluster if there are clusters, and else in a second kernel.
#pragma once
#include "append.cuh"

// Size:  of a head.
// Group: how many heads share a key head.
// Pairs: how many pairs of a head's columns are rotated.
// Tiles: how many times 16 keys a warp holds at once.
// Early: the caches and the tables are no kernel's results, and may be read before `wait_for_inputs`.
template <class T, int Size, int Group, int Pairs, bool Interleaved, int Blocks, int Warps, int Tiles, bool Early>
struct Step {
  using Element = T;
  using Piece = Vector<u32, 4>;
  static constexpr int blocks = Blocks, parts = blocks * Warps, slabs = (Size - 1) / 64 + 1, width = 64 * slabs;
  static constexpr int tiles = Tiles, span = 16 * tiles, teams = (Group - 1) / 8 + 1;
  // How many lanes read a head of the new token, and how many queries are read at once.
  static constexpr int lanes = slabs == 3 ? 32 : 8 * slabs, queries_at_once = (Warps - 2) * 32 / lanes;

  // The weighted sums. After them come the greatest score, which the weights are relative to, and their total.
  struct alignas(16) Partial {
    float values[width + 4];
  };

  // The partial results that one block merges.
  using Partials = Partial[((Group < 8 ? Group : 8) - 1) / Blocks + 1][parts];

  struct Shared {
    // Eight queries, the key and the value. The padding spreads the queries over the banks.
    Piece token[10][width / 8 + 4];
  };

  struct Cached {
    Piece keys[2 * tiles][2 * slabs], values[4 * tiles][slabs];
  };

  const u32 key_heads;
  const int capacity, past_rows, table_rows, window;
  // Both are for powers of two. With a cap, scores are `cap * tanh(scale * score)`.
  const float scale, cap;

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, r = lane / 4, c = lane % 4;
  const u32 rank = blockIdx.x % blocks, team = blockIdx.x / blocks % teams, cache = blockIdx.x / blocks / teams;
  const int queries = min(8, Group - 8 * int(team)), first_query = cache * Group + 8 * team;
  const int part = warp * blocks + rank;

  // Calls `visit(piece, key, column)` for this lane's share of the keys, or values, from `first` on.
  template <class Visit>
  INLINE void each_key(Cached& cached, int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * tiles * slabs; ++i) {
      const int tile = i / (2 * slabs), j = i % (2 * slabs);
      visit(cached.keys[tile][j], first + 8 * tile + r, 32 * j + 8 * c);
    }
  }

  template <class Visit>
  INLINE void each_value(Cached& cached, int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4 * tiles * slabs; ++i) {
      const int row = i / slabs, j = i % slabs;
      visit(cached.values[row][j], first + row / 2 * 8 + 2 * c + row % 2, 64 * j + 8 * r);
    }
  }

  // Rows from `place` on may hold anything, and so are read as zeros.
  INLINE void fetch(Cached& cached, const T* keys, const T* values, int first, int place) const {
    const auto from = [&](const T* rows) {
      return [=, end = min(place, past_rows), start = rows + u64(cache) * past_rows * Size](Piece& piece, int key,
                                                                                            int column) {
        piece = {};
        if (key < end && (Size == width || column < Size))
          piece = bit_cast<Piece>(load_early(start + i64(key) * Size + column));
      };
    };
    each_key(cached, first, from(keys));
    each_value(cached, first, from(values));
  }

  // Reads eight columns of a head, rotates them, and rounds them.
  template <bool Rotates, class Reader>
  static INLINE Piece read(Reader reader, u32 row, int column, const Piece (&angles)[2]) {
    const bool turns = Rotates && column < 2 * Pairs, is_first = column < Pairs;
    const auto own = reader(row, column)(),
               other = reader(row, turns && !Interleaved ? column + (is_first ? Pairs : -Pairs) : column)();
    const Vector<float, 8> x = own(), y = other();
    const auto cos = bit_cast<Vector<T, 8>>(angles[0]), sin = bit_cast<Vector<T, 8>>(angles[1]);
    const auto turned = [&](int e) {
      if (!turns) return x.at[e];
      if constexpr (Interleaved) {
        const auto angle = [&](const Vector<T, 8>& table) {
          return float(column % 16 ? table.at[4 + e / 2] : table.at[e / 2]);
        };
        return fmaf(x.at[e], angle(cos), (e % 2 ? x.at[e - 1 + (e == 0)] : -x.at[e | 1]) * angle(sin));
      }
      return fmaf(x.at[e], float(cos.at[e]), (is_first ? -y.at[e] : y.at[e]) * float(sin.at[e]));
    };
    Piece piece;
#pragma unroll
    for (int e = 0; e < 4; ++e) piece.at[e] = pack<T>(turned(2 * e), turned(2 * e + 1));
    return piece;
  }

  // A warp's running result: the softmax of query `r`, and columns of the queries `2c` and `2c + 1`.
  struct Running {
    float greatest = __uint_as_float(0xff800000), total = 0, sums[4 * slabs][4] = {};
  };

  static INLINE float finite_or_zero(float greatest) { return greatest < -3.4028235e38f ? 0.0f : greatest; }

  INLINE void attend(Running& running, const Shared& shared, const Cached& cached, int first, int place) const {
    float scores[2 * tiles][4] = {}, greatest = running.greatest;
#pragma unroll
    for (int j = 0; j < 2 * slabs; ++j) {
      const Piece query = shared.token[r][4 * j + c];
#pragma unroll
      for (int i = 0; i < 4 * tiles; ++i) {
        const int tile = i / 2, e = i % 2 * 2;
        mma<T>(scores[tile], {query.at[e], 0, query.at[e + 1], 0}, cached.keys[tile][j].at[e],
               cached.keys[tile][j].at[e + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * tiles; ++i) {
      float& score = scores[i / 2][i % 2];
      score = cap > 0 ? cap * tanhf(scale * score) : scale * score;
      if (first + i / 2 * 8 + 2 * c + i % 2 > place) score = __uint_as_float(0xff800000);
      greatest = fmaxf(greatest, score);
    }
    greatest = lane_max<4>(greatest);
    const float base = finite_or_zero(greatest), kept = quick_exp2(running.greatest - base);
    running.greatest = greatest, running.total *= kept;
    u32 weights[2 * tiles];
#pragma unroll
    for (int tile = 0; tile < 2 * tiles; ++tile) {
      const float low = quick_exp2(scores[tile][0] - base), high = quick_exp2(scores[tile][1] - base);
      running.total += low + high, weights[tile] = pack<T>(low, high);
    }
    const float kept_by_query[2] = {__shfl_sync(~0u, kept, 8 * c), __shfl_sync(~0u, kept, 8 * c + 4)};
#pragma unroll
    for (int j = 0; j < 4 * slabs; ++j) {
#pragma unroll
      for (int e = 0; e < 4; ++e) running.sums[j][e] *= kept_by_query[e % 2];
#pragma unroll
      for (int tile = 0; tile < tiles; ++tile) {
        const auto pair = [&](int row, u32 halves) {
          return __byte_perm(cached.values[4 * tile + row][j / 4].at[j % 4],
                             cached.values[4 * tile + row + 1][j / 4].at[j % 4], halves);
        };
        mma<T>(running.sums[j], {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)}, weights[2 * tile],
               weights[2 * tile + 1]);
      }
    }
  }

  template <class Exchange>
  INLINE void hand_over(const Running& running, const Exchange& exchange) const {
    const float total = lane_sum<4>(running.total);
    if (c == 0 && r < queries) exchange.send(*this, r, width, {{running.greatest, total}});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * c + i >= queries) continue;
#pragma unroll
      for (int j = 0; j < 4 * slabs; j += 2) {
        const auto &a = running.sums[j], &b = running.sums[j + 1];
        exchange.send(*this, 2 * c + i, j / 4 * 64 + 8 * r + j % 4 * 2, {{a[i], a[2 + i], b[i], b[2 + i]}});
      }
    }
  }

  // Each lane weighs some of the parts, and then each thread sums a column over all of them.
  INLINE void merge_query(const Partial* partials, int first_column, T* output) const {
    constexpr int each = (parts - 1) / 32 + 1;
    float weights[each], greatest = __uint_as_float(0xff800000), total = 0;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      greatest = fmaxf(greatest, weights[i] = partials[(32 * i + lane) % parts].values[width]);
    }
    const float base = finite_or_zero(lane_max<parts>(greatest));
#pragma unroll
    for (int i = 0; i < each; ++i) {
      weights[i] = quick_exp2(weights[i] - base);
      total = fmaf(weights[i], partials[(32 * i + lane) % parts].values[width + 1], total);
    }
    total = lane_sum<parts>(total);
    const int column = first_column + lane;
    float sums[4] = {};
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      sums[part % 4] = fmaf(__shfl_sync(~0u, weights[part / 32], part), partials[part].values[column], sums[part % 4]);
    }
    const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if (column < Size) output[column] = T(total == 0 ? 0 : __fdividef(sum, total));
  }

  INLINE int own_queries() const { return (queries + (blocks - 1) - int(rank)) / blocks; }

  // A warp takes 32 columns of a query at a time.
  INLINE void merge(const Partials& partials, T* output) const {
    constexpr int strips = (Size - 1) / 32 + 1;
#pragma unroll 1
    for (int i = warp; i < own_queries() * strips; i += Warps) {
      merge_query(partials[i / strips], i % strips * 32, output + u64(first_query + i / strips * blocks + rank) * Size);
    }
  }

  template <class Query, class Key, class Value, class Exchange>
  INLINE void run(Query query, Key key, Value value, const T* const (&past)[2], T* const (&present)[2],
                  const T* const (&tables)[2], const i32* places, Exchange exchange, u32* fault, u32 code) const {
    release_dependents();
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
    const int column = threadIdx.x % lanes * 8, end = Pairs > 0 ? min(capacity, table_rows) : capacity;
    const auto first_key = [&](int place) { return max(0, place - (window - 1)) + part * span; };
    Cached cached;
    Piece angles[2] = {};
    const auto fetch_first = [&](int place) {
      if constexpr (Pairs > 0) {
        const int at = (Interleaved ? column / 16 * 8 : column) % Pairs;
#pragma unroll
        for (int i = 0; i < 2; ++i) angles[i] = bit_cast<Piece>(load_early(tables[i] + i64(place) * Pairs + at));
      }
      fetch(cached, past[0], past[1], first_key(place), place);
    };

    // The place has nearly always been computed by now. If not, this is a wrong guess, which the second look corrects.
    int guess = -1;
    if constexpr (Early) fetch_first(guess = min(load_bits_early(places + cache / key_heads), end - 1u));
    exchange.begin(*this);
    wait_for_inputs();
    const u32 given = load_bits_early(places + cache / key_heads);
    const int place = min(given, end - 1u);
    const auto stage_token = [&] {
      if (warp < Warps - 2) {
#pragma unroll
        for (int first = 0; first < 8; first += queries_at_once) {
          const int head = first + threadIdx.x / lanes;
          Piece piece = {};
          if (first < Group && head < queries && column < Size)
            piece = read<true>(query, first_query + head, column, angles);
          if (head < 8 && column < width) shared.token[head][column / 8] = piece;
        }
      } else if (lane < width / 8) {
        Piece piece = {};
        if (column < Size)
          piece =
              warp == Warps - 2 ? read<true>(key, cache, column, angles) : read<false>(value, cache, column, angles);
        shared.token[warp - Warps + 10][lane] = piece;
      }
    };
    if constexpr (Early) stage_token();
    if (place != guess) fetch_first(place), stage_token();
    __syncthreads();

    Running running;
#pragma unroll 1
    for (int first = first_key(place); first <= place;) {
      if (place - first < span) {
        const auto from = [&](int row) {
          return [&, row](Piece& piece, int key, int column) {
            if (key == place) piece = shared.token[row][column / 8];
          };
        };
        each_key(cached, first, from(8));
        each_value(cached, first, from(9));
      }
      attend(running, shared, cached, first, place);
      first += parts * span;
      if (first <= place) fetch(cached, past[0], past[1], first, place);
    }
    hand_over(running, exchange);
    exchange.end(*this);

    if (given != place) {
      *fault = code;
    } else if (team == 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        T* rows = present[i] + u64(cache) * capacity * Size;
        if (rank == blocks - 1 && threadIdx.x < Size / 8) {
          store(reinterpret_cast<u32*>(rows + i64(place) * Size + 8 * threadIdx.x), shared.token[8 + i][threadIdx.x]);
        }
        if (present[i] == past[i]) continue;
        carry_over<8>(rows, past[i] + u64(cache) * past_rows * Size, 1, capacity, past_rows, Size,
                      rank * 32 * Warps + threadIdx.x, 32 * parts, [&](u64, u64 row) { return row == place; });
      }
    }
  }
};

// Hands the partial results over where one block has them all.
template <class Kernel>
struct WithinBlock {
  typename Kernel::Element* output;
  typename Kernel::Partials& partials =
      *reinterpret_cast<typename Kernel::Partials*>(dynamic_shared() + sizeof(typename Kernel::Shared));

  INLINE void begin(const Kernel&) const {}

  INLINE void send(const Kernel& kernel, int query, int at, Vector<float, 4> values) const {
    store(partials[query][kernel.part].values + at, values);
  }

  INLINE void end(const Kernel& kernel) const {
    __syncthreads();
    kernel.merge(partials, output);
  }
};

// Hands them over through global memory, to a second kernel.
template <class Kernel>
struct ThroughMemory {
  // For each block.
  typename Kernel::Partials* partials;

  INLINE void begin(const Kernel&) const {}
  INLINE void end(const Kernel&) const {}

  INLINE void send(const Kernel& kernel, int query, int at, Vector<float, 4> values) const {
    auto& theirs = partials[blockIdx.x - kernel.rank + query % Kernel::blocks];
    store(theirs[query / Kernel::blocks][kernel.part].values + at, values);
  }

  // The second kernel.
  INLINE void merge(const Kernel& kernel, typename Kernel::Element* output) const {
    release_dependents();
    wait_for_inputs();
    kernel.merge(partials[blockIdx.x], output);
  }
};

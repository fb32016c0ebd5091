// The matrix product on Hopper. One lane feeds a ring of stages through the tensor copy engine, and warpgroups
// multiply.
//
// `wgmma` leaves a thread two neighbouring columns out of every eight. The map of `b` reorders its rows on their way to
// shared memory so that these are V neighbours in the output: its axes are k, 2 rows, 4 rows V apart, V / 2 rows 2
// apart, and the bands of 4V rows.
#pragma once
#include "product.cuh"
#include "ptx_hopper.cuh"
#include "split_floats_hopper.cuh"

// The operand `a` loads the rows of a step, and tells where in k that step starts.
template <class T>
struct DenseTiles {
  const TensorMap& map;

  static __device__ __forceinline__ int start(int step) { return step * int(128 / sizeof(T)); }

  __device__ __forceinline__ void load(void* to, Barrier& done, Corner at, int step) const {
    load_tile(to, map, done, start(step), at.row);
  }
};

// Exact:      float32 operands keep their precision.
// GroupRows:  the rows that each of the `Groups` warpgroups multiplies by `Columns` columns.
// TakeTurns:  two warpgroups work on tiles of their own, so that one's epilogue runs under the other's products.
// Tall:       a cluster has that many tiles along m, and each block loads its part of `b` for all of them.
// Splits:     or it divides k among that many blocks. The grid then has a cluster for each tile.
// Gated:      the two halves of the columns are the same rows of two matrices, which give one result.
// Passing:    all tiles that need a part of `b` read it at about the same time, so the cache needn't keep it.
template <class T, bool Exact, int GroupRows, int Groups, bool TakeTurns, int Columns, int Stages, int V, int Tall,
          int Splits, bool Gated, bool Passing>
struct HopperProduct {
  static constexpr int rows = TakeTurns ? GroupRows : GroupRows * Groups;
  static constexpr int matrices = Gated ? 2 : 1, width = Columns / matrices;
  static constexpr int depth = 128 / sizeof(T);
  static constexpr int slabs = GroupRows / 64;
  static constexpr int readers = TakeTurns ? 128 : 128 * Groups;
  static constexpr int cluster = Tall * Splits;
  static constexpr int sum_registers = slabs * Columns / 2 * (Exact ? 3 : 1);
  // Three warpgroups start with 168 registers a thread, and the one that loads can give most of its own away.
  static constexpr bool moves_registers = Groups > 1 && (Exact || sum_registers > 96);
  static constexpr int loader_registers = Exact && Columns <= 96 ? 56 : sum_registers <= (Exact ? 168 : 128) ? 40 : 24;
  static constexpr int threads = 128 * Groups + (Exact || moves_registers ? 128 : 32);
  // A thread's share of a tile is `pieces` runs of V columns, of which it finishes `owned`.
  static constexpr int pieces = slabs * Columns / (2 * V), owned = pieces / Splits / matrices;
  static_assert(width % (4 * V * Tall) == 0 && pieces % Splits == 0);
  static_assert(!Exact || (slabs == 1 && !TakeTurns));
  static_assert(Splits == 1 || (V == 4 && Tall == 1 && !TakeTurns && !Gated));

  using Sum = typename ProductTypes<T>::Sum;

  struct Operands {
    u8 a[rows * 128], b[Exact ? 2 : 1][Columns * 128];  // The second holds the rests.
  };

  struct Shared {
    Operands stages[Stages];
    // If `Exact`, `b` comes to `unsplit`, so that weights are split while the kernel before still runs.
    Barrier loaded[Stages], unsplit[Stages], free[Stages], gathered;
    alignas(16) Sum partial[Splits > 1 ? owned : 1][Splits][Splits > 1 ? readers : 1][4];
  };

  const int m, n, k;
  Shared& shared = block_memory<Shared>();
  const u32 rank = blockIdx.x % cluster, first_tile = blockIdx.x / cluster, tile_stride = gridDim.x / cluster;
  const u32 tiles_down = (m - 1u) / (rows * Tall) + 1, tiles_across = (n - 1u) / width + 1;
  const u32 tiles = tiles_down * tiles_across;
  const u32 all_steps = (k - 1u) / depth + 1;
  const int first_step = all_steps * (rank % Splits) / Splits;
  const int steps = all_steps * (rank % Splits + 1) / Splits - first_step;

  __device__ __forceinline__ Corner corner(u32 tile) const {
    // Where `a` is the larger side, its last rows come first: they were written last, and are still in the cache.
    if (k > n) tile = tiles - 1 - tile;
    const Corner at = tile_corner(tile, tiles_down, tiles_across);
    return {int(at.row * Tall + rank % Tall) * rows, at.column * width};
  }

  template <class A>
  __device__ __forceinline__ void load_a(const A& a, int stage, Corner at, int step) const {
    if constexpr (Exact) shared.loaded[stage].arrive_expecting(sizeof(Operands::a));
    a.load(shared.stages[stage].a, shared.loaded[stage], at, first_step + step);
  }

  __device__ __forceinline__ void load_b(const TensorMap* const (&maps)[2], int stage, int column, int x) const {
    const int offset = rank % Tall * (width / Tall), band = u32(column + offset) / (4 * V);
    Barrier& done = (Exact ? shared.unsplit : shared.loaded)[stage];
    done.arrive_expecting(Exact ? Columns * 128 : sizeof(Operands));
#pragma unroll
    for (int i = 0; i < matrices; ++i) {
      u8* to = shared.stages[stage].b[0] + (i * width + offset) * 128;
      share_tile<Tall, Passing>(to, *maps[i], done, x, 0, 0, 0, band);
    }
  }

  template <class A>
  __device__ __forceinline__ void load(const A& a, const TensorMap* const (&b)[2]) const {
    Corner at = corner(first_tile);
    int step = 0;
    Cursor<Stages> cursor;
    const int early = min(Stages, steps);
#pragma unroll 1
    for (int i = 0; i < early; ++i) load_b(b, i, at.column, a.start(first_step + i));
    if (Tall == 1 && !Gated && tiles <= tile_stride && m <= 256 && steps <= 24) {
      // A short kernel can't hide the wait for memory. In a longer one, these would hold up the loads behind them.
#pragma unroll 1
      for (int i = early; i < steps; ++i)
        prefetch_tile(*b[0], a.start(first_step + i), 0, 0, 0, u32(at.column) / (4 * V));
    }
    wait_for_inputs();
#pragma unroll 1
    for (; step < early; ++step, cursor.next()) load_a(a, step, at, step);
    for (u32 tile = first_tile; tile < tiles; tile += tile_stride, step = 0, at = corner(min(tile, tiles - 1))) {
#pragma unroll 1
      for (; step < steps; ++step, cursor.next()) {
        shared.free[cursor.stage].wait(cursor.parity ^ 1);
        load_b(b, cursor.stage, at.column, a.start(first_step + step));
        load_a(a, cursor.stage, at, step);
      }
    }
  }

  // The three warps beside the loading one write the rests of `b`.
  __device__ __forceinline__ void split(int thread) const {
    Cursor<Stages> cursor;
    for (u32 tile = first_tile; tile < tiles; tile += tile_stride) {
      for (int step = 0; step < steps; ++step, cursor.next()) {
        auto& b = shared.stages[cursor.stage].b;
        shared.unsplit[cursor.stage].wait(cursor.parity);
        write_rests<sizeof(b[0]), 96, loader_registers / 12>(b[1], b[0], thread);
        publish(shared.loaded[cursor.stage]);
      }
    }
  }

  __device__ __forceinline__ void release(int stage) const {
    const u32 lane = threadIdx.x % 32;
    if constexpr (Tall == 1) {
      if (lane == 0) shared.free[stage].arrive();
    } else {
      if (lane < Tall) shared.free[stage].arrive_in_block(lane);
    }
  }

  using Sums = Sum[slabs][Columns / 2];

  static __device__ __forceinline__ void multiply_stage(Sums& sums, const u8* a, const u8* b, bool accumulate) {
    const u64 a_tile = tile_descriptor(a), b_tile = tile_descriptor(b);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        wgmma<T>(sums[slab], a_tile + (slab * 64 * 128 + i * 32) / 16, b_tile + i * 32 / 16, accumulate || i > 0);
      }
    }
  }

  static __device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) pin_registers(sums[slab]);
  }

  // Calls `issued` once the last product is under way.
  template <class Issued>
  __device__ __forceinline__ void multiply_tile(Sums& sums, Cursor<Stages>& cursor, int top, Issued issued) const {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, previous = cursor.stage, cursor.next()) {
      const Operands& stage = shared.stages[cursor.stage];
      shared.loaded[cursor.stage].wait(cursor.parity);
      begin_wgmma();
      multiply_stage(sums, stage.a + top * 128, stage.b[0], step > 0);
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step > 0) release(previous);
    }
    issued();
    wait_for_wgmma<0>();
    pin(sums);
    release(previous);
  }

  // The same in true float32. A warp splits the next slices of its rows while the tensor cores take the last ones.
  __device__ __forceinline__ void multiply_exactly(float (&sums)[Columns / 2], Cursor<Stages>& cursor, int top) const {
    constexpr int batch = Columns > 96 ? 1 : 2;
    float terms[Columns / 2], corrections[Columns / 2];
    u32 words[batch][4];
    const auto read = [&](int first) {
      if (first == 0) shared.loaded[cursor.stage].wait(cursor.parity);
#pragma unroll
      for (int i = 0; i < batch; ++i) read_slice(words[i], shared.stages[cursor.stage].a + top * 128, first + i);
    };
#pragma unroll
    for (float& sum : sums) sum = 0;
    int previous = 0;
    read(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = cursor.stage;
      const u64 parts = tile_descriptor(shared.stages[stage].b[0]), rests = tile_descriptor(shared.stages[stage].b[1]);
#pragma unroll
      for (int first = 0; first < 4; first += batch) {
        const bool is_last = first + batch == 4;
        SplitFloats a[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) a[i].set(words[i]);
        if (!is_last) read(first + batch);
        begin_wgmma();
#pragma unroll
        for (int i = 0; i < batch; ++i) wgmma<T>(terms, a[i].parts, parts + 2 * (first + i), first + i > 0);
        if (is_last) commit_wgmma();
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          wgmma<T>(corrections, a[i].rests, parts + 2 * (first + i), step > 0 || first + i > 0);
          wgmma<T>(corrections, a[i].parts, rests + 2 * (first + i));
        }
        commit_wgmma();
        if (is_last) cursor.next();
        if (is_last && step + 1 < steps) read(0);
        wait_for_wgmma<1>();
        if (first == 0 && step > 0) release(previous);
      }
      pin_registers(terms);
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) sums[i] += terms[i];
      previous = stage;
    }
    wait_for_wgmma<0>();
    pin_registers(corrections);
    release(previous);
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) sums[i] = corrected(sums[i], corrections[i]);
  }

  // Pieces go down the thread's rows, then across.
  static __device__ __forceinline__ void read_piece(Sum (&values)[V], const Sums& sums, int piece) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values[i] = sums[piece / 2 % slabs][piece / (2 * slabs) * 2 * V + i / 2 * 4 + piece % 2 * 2 + i % 2];
    }
  }

  // Each block of the cluster gets every block's sums for its own pieces.
  __device__ __forceinline__ void exchange(const Sums& sums) const {
#pragma unroll
    for (int piece = 0; piece < pieces; ++piece) {
      Sum values[V];
      read_piece(values, sums, piece);
      Sum* to = shared.partial[piece % owned][rank][threadIdx.x];
      if (piece / owned == rank) {
        store<4>(to, {values[0], values[1], values[2], values[3]});
      } else {
        send_to_block(piece / owned, to, shared.gathered, values);
      }
    }
    shared.gathered.wait(0);
  }

  __device__ __forceinline__ void add_partials(Sum (&values)[V], int piece) const {
#pragma unroll
    for (int source = 0; source < Splits; ++source) {
      const auto part = ::load<4>(shared.partial[piece][source][threadIdx.x]);
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = source ? values[i] + part.at[i] : part.at[i];
    }
  }

  template <class Epilogue>
  __device__ __forceinline__ void compute(int warp, Epilogue& epilogue) const {
    // How many pieces ahead the epilogue loads, as far as registers allow.
    // A wide tile in true float32 has none to spare until it has multiplied, and then two thirds of them.
    constexpr bool loads_late = Exact && Columns > 64;
    constexpr int window = loads_late ? 8 : sum_registers > 128 ? 2 : sum_registers > 64 && !moves_registers ? 4 : 8;
    constexpr int loaded = sizeof(Pending<Epilogue>);
    constexpr int room = loaded > 136 ? 0 : loaded > 112 ? 2 : loaded > 80 && window > 2 ? window / 2 : window;
    constexpr int ahead = owned < room ? owned : room;
    const int group = warp / 4, lane = threadIdx.x % 32, top = TakeTurns ? 0 : group * GroupRows;
    const u32 stride = TakeTurns ? 2 * tile_stride : tile_stride;
    Cursor<Stages> cursor;
    if (TakeTurns && group == 1) cursor.skip(steps);
    for (u32 tile = first_tile + (TakeTurns ? group * tile_stride : 0); tile < tiles; tile += stride) {
      const Corner at = corner(tile);
      wait_for_inputs();
      Pending<Epilogue> pending[owned];
      const auto start = [&](int index) {
        const u32 piece = rank % Splits * owned + index;
        const int row = at.row + top + piece / 2 % slabs * 64 + warp % 4 * 16 + piece % 2 * 8 + lane / 4;
        pending[index].template start<V>(epilogue, row, at.column + (piece / (2 * slabs) * 4 + lane % 4) * V, m, n);
      };
#pragma unroll
      for (int i = 0; i < ahead && !loads_late; ++i) start(i);

      Sums sums;
      if (TakeTurns && tile != first_tile) sync_named(1 + group, 256);
      if constexpr (Exact) {
        multiply_exactly(sums[0], cursor, top + warp % 4 * 16);
#pragma unroll
        for (int i = 0; i < ahead && loads_late; ++i) start(i);
      } else {
        multiply_tile(sums, cursor, top, [&] {
          if (TakeTurns && tile + tile_stride < tiles) arrive_named(2 - group, 256);
        });
      }
      if constexpr (TakeTurns) cursor.skip(steps);
      if constexpr (Splits > 1) exchange(sums);

#pragma unroll
      for (int i = 0; i < owned; ++i) {
        // In pairs, so that two rows share what they load for a column.
        if (i % 2 == 0 && i + ahead < owned) start(i + ahead);
        if (i % 2 == 0 && i + ahead + 1 < owned) start(i + ahead + 1);
        Sum values[V];
        if constexpr (Splits > 1) {
          add_partials(values, i);
        } else {
          read_piece(values, sums, i);
        }
        if constexpr (Gated) {
          Sum others[V];
          read_piece(others, sums, owned + i);
          apply_gate(values, others);
        }
        pending[i].end(values);
      }
      if constexpr (Splits > 1) break;
    }
  }

  template <class A, class Epilogue>
  __device__ __forceinline__ void run(const A& a, const TensorMap& b, const TensorMap& other, Epilogue epilogue) const {
    release_dependents();
    if (first_tile >= tiles) return;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 4 * Groups && elect_lane()) {
      prefetch_map(b);
      prefetch_map(a.map);
#pragma unroll
      for (int stage = 0; stage < Stages; ++stage) {
        shared.loaded[stage].init(Exact ? 4 : 1);
        shared.free[stage].init(readers / 32 * Tall);
        if constexpr (Exact) shared.unsplit[stage].init(1);
      }
      if constexpr (Splits > 1) {
        shared.gathered.init(1);
        shared.gathered.arrive_expecting(sizeof(shared.partial) / Splits * (Splits - 1));
      }
      fence_barrier_init();
    }
    cluster > 1 ? sync_cluster() : __syncthreads();

    if (warp >= 4 * Groups) {
      if constexpr (moves_registers) shrink_registers<loader_registers>();
      if (warp == 4 * Groups) {
        if (elect_lane()) load(a, {&b, &other});
      } else if constexpr (Exact) {
        split(threadIdx.x - 128 * Groups - 32);
      }
      if constexpr (Tall > 1) sync_cluster();
    } else {
      if constexpr (moves_registers) grow_registers<(3 * 168 - loader_registers) / 2>();
      compute(warp, epilogue);
      // The other blocks arrive at this one's barriers until they are done.
      if constexpr (Tall > 1) sync_cluster();
    }
  }
};

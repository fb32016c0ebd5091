// Draws a token: the one with the best score among those that top-k and top-p keep. Nothing is sorted.
//
// One block has a thread for each run of the vocabulary, and looks only into runs whose greatest logit can matter.
#pragma once
#include "reduce.cuh"

template <int Threads, int Run>
struct Choice {
  // Ordered as a float, with the first of equal ones highest. Its low half is a position.
  using Key = i64;
  static constexpr Key no_key = Key(1ull << 63);

  struct Shared {
    Key tops[Threads], found[Threads];
    float weights[Threads];
    u32 found_count;
  };

  const float *logits, *scores;
  Shared& shared;
  float top_k, top_p, scale, greatest;

  static INLINE u32 flip_if_negative(u32 bits) { return bits ^ u32(i32(bits) >> 31) >> 1; }
  static INLINE Key key_of(float x, u32 at) { return Key(u64(flip_if_negative(bit_cast<u32>(x))) << 32 | ~at); }
  static INLINE float value_of(Key key) { return bit_cast<float>(flip_if_negative(u64(key) >> 32)); }
  static INLINE u32 position_of(Key key) { return ~u32(key); }
  INLINE float weight_of(float logit) const { return quick_exp2((logit - greatest) * scale); }

  static INLINE Key block_max(Key key) {
    return reduce_row<Threads, Threads, 1>(key, [](Key a, Key b) { return a > b ? a : b; });
  }

  template <class T>
  static INLINE T block_sum(T x) {
    return reduce_row<Threads, Threads, 1>(x, [](T a, T b) { return a + b; });
  }

  // Calls `visit(key, logit)` for this thread's share of the tokens whose key is at least `least`.
  template <class Visit>
  INLINE void each(Key least, Visit visit) const {
    constexpr int vectors = Run / 4, batch = vectors < 8 ? vectors : 8;
#pragma unroll 1
    for (int first = 0; first < vectors; first += batch) {
      Vector<float, 4> loaded[batch];
      bool is_wanted[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 vector = (first + i) * Threads + threadIdx.x;
        is_wanted[i] = first + i < vectors && shared.tops[vector / vectors] >= least;
        if (is_wanted[i]) loaded[i] = load<4>(logits + 4 * vector);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (!is_wanted[i]) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const Key key = key_of(loaded[i].at[e], 4 * ((first + i) * Threads + threadIdx.x) + e);
          if (key >= least) visit(key, loaded[i].at[e]);
        }
      }
    }
  }

  template <class Measure>
  INLINE auto total_from(Key least, Measure measure) const {
    decltype(measure(0.0f)) sum = 0;
    each(least, [&](Key, float logit) { sum += measure(logit); });
    return block_sum(sum);
  }

  INLINE float mass_from(Key least) const {
    return total_from(least, [&](float logit) { return weight_of(logit); });
  }

  // The key of the best score among the tokens from `least` on.
  INLINE Key best_from(Key least) const {
    Key best = no_key;
    each(least, [&](Key key, float) { best = max(best, key_of(scores[position_of(key)], position_of(key))); });
    return block_max(best);
  }

  // Bisects, for at most `bits` steps, to the greatest key from which `count_from` still finds `top_k` tokens.
  template <class Count>
  INLINE Key bisect(int bits, Count count_from) const {
    Key least = no_key;
    for (int bit = 63; bit >= 64 - bits; --bit) {
      const Key tried = Key(u64(least) + (1ull << bit));
      const float count = count_from(tried);
      if (count >= top_k) least = tried;
      if (count == top_k) break;
    }
    return least;
  }

  // Each thread takes one of the tokens that were found, which include the top k, and compares it with the others.
  INLINE Key choose_among_found(u32 count) const {
    const bool has_token = threadIdx.x < count;
    const Key key = has_token ? shared.found[threadIdx.x] : no_key;
    const float score = has_token ? scores[position_of(key)] : 0;
    u32 rank = 0;
    if (has_token) {
      for (u32 i = 0; i < count; ++i) rank += shared.found[i] > key;
      shared.weights[rank] = weight_of(value_of(key));
    }
    __syncthreads();
    bool is_kept = has_token && rank < top_k;
    if (is_kept && rank > 0 && top_p < 1) {
      float ahead = 0, total = 0;
      for (u32 i = 0, end = min(count, u32(top_k)); i < end; ++i) {
        if (i == rank) ahead = total;
        total += shared.weights[i];
      }
      is_kept = ahead < top_p * total;
    }
    return block_max(is_kept ? key_of(score, position_of(key)) : no_key);
  }

  // A token that top-p does not keep rules out all that are less likely. It is drawn with a chance of at most 1 - p.
  INLINE Key choose_by_rejection(Key best, float total) const {
    while (top_p < 1) {
      const Key likelier = key_of(logits[position_of(best)], position_of(best)) + 1;
      const float ahead = mass_from(likelier);
      if (!(ahead > 0 && ahead >= top_p * total)) break;
      best = best_from(likelier);
    }
    return best;
  }

  // Each run comes with the keys of its greatest logit and its best score, and with its mass relative to the former.
  INLINE void run(const float* limits, const Key* tops, const Key* bests, const float* masses, i64* token) {
    release_dependents();
    wait_for_inputs();
    const Key top = tops[threadIdx.x], best = bests[threadIdx.x];
    const float mass = masses[threadIdx.x];
    scale = fminf(1.442695041f / limits[0], 3.4028235e38f), top_k = fmaxf(ceilf(limits[1]), 1), top_p = limits[2];
    shared.tops[threadIdx.x] = top, shared.found_count = 0;
    greatest = value_of(block_max(top));

    Key chosen;
    if (top_k >= Threads * Run) {
      chosen = choose_by_rejection(block_max(best), block_sum(mass * weight_of(value_of(top))));
    } else {
      // The k-th greatest of the runs' tops is a little below the k-th greatest token.
      const Key bound = bisect(22, [&](Key least) { return __syncthreads_count(top >= least); });
      each(bound, [&](Key key, float) { shared.found[min(atomicAdd(&shared.found_count, 1u), Threads - 1u)] = key; });
      __syncthreads();
      if (shared.found_count <= Threads) {
        chosen = choose_among_found(shared.found_count);
      } else {
        const Key last = bisect(64, [&](Key least) { return total_from(least, [](float) { return 1; }); });
        chosen = choose_by_rejection(best_from(last), mass_from(last));
      }
    }
    if (threadIdx.x == 0) *token = position_of(chosen);
  }
};

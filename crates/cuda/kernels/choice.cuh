// Draws a token: of those that top-k and top-p keep, the one whose logit is greatest with its noise. Nothing is sorted.
//
// The first kernel sums up each run of the vocabulary. The second is one block with a thread for each run, and looks
// only into the runs that can matter. Both run once a step from a cold cache, so short code is fast code.
#pragma once
#include "reduce.cuh"

// Ordered as a float, with the first of equal ones highest. Its low half is a position.
using Key = u64;

INLINE Key key_of(float x, u32 position) {
  const u32 bits = bit_cast<u32>(x);
  return u64(bits ^ (u32(i32(bits) >> 31) | 1u << 31)) << 32 | ~position;
}

INLINE float value_of(Key key) { return bit_cast<float>(u32(key >> 32) ^ (key >> 63 ? 1u << 31 : ~0u)); }
INLINE u32 position_of(Key key) { return ~u32(key); }

INLINE Key warp_max(Key key) {
  const u32 high = __reduce_max_sync(~0u, u32(key >> 32));
  return u64(high) << 32 | __reduce_max_sync(~0u, key >> 32 == high ? u32(key) : 0);
}

inline constexpr float GREATEST_FLOAT = 3.4028235e38f;

INLINE float exponent_scale(float temperature) { return fminf(1.442695041f / temperature, GREATEST_FLOAT); }

// What the first kernel leaves for the second. A score is a logit with its noise.
template <int Runs, int Run>
struct Summary {
  float logits[Runs * Run], scores[Runs * Run];
  // The keys of each run's greatest logit and score, and its weights' sum relative to the former.
  Key tops[Runs], bests[Runs];
  float masses[Runs];

  // A warp takes a run. With `Early`, the noise depends on no kernel.
  template <bool Early, class Logits, class Noise>
  INLINE void fill(Logits read_logits, Noise read_noise, const float* limits, u32 count) {
    release_dependents();
    constexpr int each = (Run - 1) / 32 + 1;
    const u32 run = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, first = run * Run + lane;
    if constexpr (!Early) wait_for_inputs();
    float noise[each], own[each];
#pragma unroll
    for (int i = 0; i < each; ++i) noise[i] = read_noise(0, min(first + 32 * i, count - 1))()().at[0];
    if constexpr (Early) wait_for_inputs();
    const float temperature = limits[0];
#pragma unroll
    for (int i = 0; i < each; ++i) own[i] = read_logits(0, min(first + 32 * i, count - 1))()().at[0];
    Key top = 0, best = 0;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      const u32 at = first + 32 * i;
      const bool is_in_run = lane + 32 * i < Run, is_token = is_in_run && at < count;
      own[i] = is_token ? own[i] : -GREATEST_FLOAT;
      const float score = is_token ? own[i] + temperature * noise[i] : __uint_as_float(0xff800000);
      if (!is_in_run) continue;
      logits[at] = own[i], scores[at] = score;
      top = max(top, key_of(own[i], at)), best = max(best, key_of(score, at));
    }
    top = warp_max(top), best = warp_max(best);
    float mass = 0;
#pragma unroll
    for (int i = 0; i < each; ++i) {
      if (lane + 32 * i < Run) mass += quick_exp2((own[i] - value_of(top)) * exponent_scale(temperature));
    }
    mass = lane_sum<32>(mass);
    if (lane == 0) tops[run] = top, bests[run] = best, masses[run] = mass;
  }
};

template <int Run>
struct Choice {
  static constexpr int threads = 1024;

  struct Shared {
    Key tops[threads], found[threads], by_warp[32];
    // For each token that was found. Weights are in fixed point, so that the order of finding changes no sum.
    u32 weights[threads], ranks[threads], ahead[threads];
    u32 found_count, total;
  };

  const Summary<threads, Run>& summary;
  Shared& shared;
  float top_k, top_p, scale, greatest;

  INLINE float weight_of(float logit) const { return quick_exp2((logit - greatest) * scale); }

  template <class T, class InWarp>
  INLINE T in_block(T x, InWarp in_warp) const {
    T* by_warp = reinterpret_cast<T*>(shared.by_warp);
    x = in_warp(x);
    __syncthreads();
    by_warp[threadIdx.x / 32] = x;
    __syncthreads();
    return in_warp(by_warp[threadIdx.x % 32]);
  }

  INLINE Key block_max(Key key) const {
    return in_block(key, [](Key own) { return warp_max(own); });
  }

  INLINE float block_sum(float x) const {
    return in_block(x, [](float own) { return lane_sum<32>(own); });
  }

  // Calls `visit(key, logit)` for this thread's share of the tokens whose key is at least `least`.
  template <class Visit>
  INLINE void each(Key least, Visit visit) const {
    constexpr int vectors = Run / 4, batch = 4;
#pragma unroll 1
    for (int first = 0; first < vectors; first += batch) {
      Vector<float, 4> loaded[batch];
      bool is_wanted[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const u32 vector = (first + i) * threads + threadIdx.x;
        is_wanted[i] = first + i < vectors && shared.tops[vector / vectors] >= least;
        if (is_wanted[i]) loaded[i] = load<4>(summary.logits + 4 * vector);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (!is_wanted[i]) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const Key key = key_of(loaded[i].at[e], 4 * ((first + i) * threads + threadIdx.x) + e);
          if (key >= least) visit(key, loaded[i].at[e]);
        }
      }
    }
  }

  template <class Measure>
  INLINE float total_from(Key least, Measure measure) const {
    float sum = 0;
    each(least, [&](Key, float logit) { sum += measure(logit); });
    return block_sum(sum);
  }

  INLINE float mass_from(Key least) const {
    return total_from(least, [&](float logit) { return weight_of(logit); });
  }

  INLINE Key score_key(Key key) const { return key_of(summary.scores[position_of(key)], position_of(key)); }

  INLINE Key best_from(Key least) const {
    Key best = 0;
    each(least, [&](Key key, float) { best = max(best, score_key(key)); });
    return block_max(best);
  }

  // The greatest number of `bits` bits for which `count` still gives `top_k`, or any that gives just that.
  template <class Count>
  INLINE u64 bisect(int bits, Count count) const {
    u64 number = 0;
#pragma unroll 1
    for (u64 bit = 1ull << (bits - 1); bit > 0; bit /= 2) {
      const float counted = count(number + bit);
      if (counted >= top_k) number += bit;
      if (counted == top_k) break;
    }
    return number;
  }

  // Gathers the top k tokens and a few more: those that reach about the k-th greatest of the runs' tops.
  INLINE void find(Key top) const {
    // A grade above 0 is a distance from the greatest logit, from 2^8 down to 2^-8.
    const auto edge = [&](u32 grade) { return key_of(greatest - __uint_as_float(0x43800000 - (grade << 19)), ~0u); };
    const u32 grade = bisect(8, [&](u32 grade) { return __syncthreads_count(top >= edge(grade)); });
    const Key least = grade > 0 ? edge(grade) : 0;
    // The runs that matter are listed first, so that each warp has about as many, and they are loaded at once.
    if (top >= least) shared.ranks[atomicAdd(&shared.total, 1u)] = threadIdx.x;
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x; i < shared.total * (Run / 4); i += threads) {
      const u32 first = shared.ranks[i / (Run / 4)] * Run + i % (Run / 4) * 4;
      const auto logits = load<4>(summary.logits + first);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const Key key = key_of(logits.at[e], first + e);
        if (key < least) continue;
        const u32 place = min(atomicAdd(&shared.found_count, 1u), threads - 1u);
        shared.found[place] = key, shared.weights[place] = u32(weight_of(logits.at[e]) * 0x1p21f + 0.5f);
      }
    }
    __syncthreads();
  }

  // A warp at a time compares a token with all the others.
  INLINE Key choose_among_found(u32 count) const {
    const Key score = threadIdx.x < count ? score_key(shared.found[threadIdx.x]) : 0;
#pragma unroll 1
    for (u32 token = threadIdx.x / 32; token < count; token += 32) {
      u32 rank = 0, ahead = 0;
#pragma unroll 1
      for (u32 other = threadIdx.x % 32; other < count; other += 32) {
        if (shared.found[other] > shared.found[token]) ++rank, ahead += shared.weights[other];
      }
      shared.ranks[token] = rank = __reduce_add_sync(~0u, rank);
      shared.ahead[token] = ahead = __reduce_add_sync(~0u, ahead);
      if (rank + 1 == top_k) shared.total = ahead + shared.weights[token];
    }
    __syncthreads();
    const bool is_in_top_k = threadIdx.x < count && shared.ranks[threadIdx.x] < top_k;
    return block_max(is_in_top_k && is_in_top_p(shared.ahead[threadIdx.x], shared.total) ? score : 0);
  }

  INLINE bool is_in_top_p(float ahead, float total) const {
    return top_p >= 1 || !(ahead > 0 && ahead >= top_p * total);
  }

  // A token that top-p does not keep rules out all that are less likely. It is drawn with a chance of at most 1 - p.
  INLINE Key choose_by_rejection(Key best, float total) const {
    while (top_p < 1) {
      const Key likelier = key_of(summary.logits[position_of(best)], position_of(best)) + 1;
      if (is_in_top_p(mass_from(likelier), total)) break;
      best = best_from(likelier);
    }
    return best;
  }

  INLINE void run(const float* limits, i64* token) {
    release_dependents();
    shared.found_count = shared.total = 0;
    wait_for_inputs();
    const Key top = shared.tops[threadIdx.x] = summary.tops[threadIdx.x];
    Key chosen = summary.bests[threadIdx.x];
    float total = summary.masses[threadIdx.x];
    scale = exponent_scale(limits[0]), top_k = fmaxf(ceilf(limits[1]), 1), top_p = limits[2];
    greatest = value_of(block_max(top));

    const bool is_limited = top_k < threads * Run;
    if (is_limited) find(top);
    if (is_limited && shared.found_count <= threads) {
      chosen = choose_among_found(shared.found_count);
    } else {
      if (is_limited) {
        const Key last = bisect(64, [&](Key least) { return total_from(least, [](float) { return 1.0f; }); });
        chosen = best_from(last), total = mass_from(last);
      } else {
        chosen = block_max(chosen), total = block_sum(total * weight_of(value_of(top)));
      }
      chosen = choose_by_rejection(chosen, total);
    }
    if (threadIdx.x == 0) *token = position_of(chosen);
  }
};

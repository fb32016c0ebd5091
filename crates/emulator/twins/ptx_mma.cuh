// The twin of the kernels' ptx_mma.cuh. Copies finish at once.
#pragma once
#include "types.cuh"

namespace emulator {

inline void check_alignment(const void* address, size_t bytes) {
  if (size_t(address) % bytes) fault("a misaligned address");
}

// Widens the elements of a tensor core's operand.
template <class T>
void unpack(float* to, u32 word) {
  if constexpr (same_type<T, f32>) {
    to[0] = __uint_as_float(word & 0xffffe000);
  } else if constexpr (sizeof(T) == 1) {
    for (int i = 0; i < 4; i++) to[i] = T(word >> 8 * i);
  } else {
    for (int i = 0; i < 2; i++) to[i] = float(bit_cast<T>(u16(word >> 16 * i)));
  }
}

}  // namespace emulator

template <int Bytes = 16>
void copy_async(void* to, const void* from, bool valid = true) {
  emulator::check_alignment(to, Bytes);
  emulator::check_alignment(from, Bytes);
  valid ? memcpy(to, from, Bytes) : memset(to, 0, Bytes);
}

inline void commit_copies() {}

template <int Pending>
void wait_for_copies() {}

inline uint4 load_early(const void* from) {
  emulator::check_alignment(from, 16);
  return *static_cast<const uint4*>(from);
}

template <bool Transposed = false>
void load_matrices(u32 (&to)[4], const void* row) {
  emulator::check_alignment(row, 16);
  struct Lane {
    u32* to;
    const u16* row;
  } mine{to, static_cast<const u16*>(row)};
  emulator::warp_meet(~0u, &mine, [](void* const* untyped) {
    auto lanes = reinterpret_cast<Lane* const*>(untyped);
    for (int lane = 0; lane < 32; lane++) {
      for (int i = 0; i < 4; i++) {
        u16 pair[2];
        for (int e = 0; e < 2; e++) {
          const int r = lane / 4, c = lane % 4 * 2 + e;
          memcpy(&pair[e], Transposed ? lanes[8 * i + c]->row + r : lanes[8 * i + r]->row + c, 2);
        }
        lanes[lane]->to[i] = pair[0] | u32(pair[1]) << 16;
      }
    }
  });
}

template <class T, class Sum>
void mma(Sum (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Lane {
    Sum* sum;
    const u32* a;
    u32 b[2];
  } mine{sum, a, {b0, b1}};
  emulator::warp_meet(~0u, &mine, [](void* const* untyped) {
    constexpr int per_word = 4 / sizeof(T), k = 8 * per_word;
    auto lanes = reinterpret_cast<Lane* const*>(untyped);
    float left[16][k], right[8][k];
    for (int lane = 0; lane < 32; lane++) {
      const int r = lane / 4, c = lane % 4;
      for (int i = 0; i < 4; i++)
        emulator::unpack<T>(&left[r + i % 2 * 8][(c + i / 2 * 4) * per_word], lanes[lane]->a[i]);
      constexpr auto unpack_b = sizeof(T) == 1 ? emulator::unpack<i8> : emulator::unpack<T>;
      for (int i = 0; i < 2; i++) unpack_b(&right[r][(c + i * 4) * per_word], lanes[lane]->b[i]);
    }
    for (int lane = 0; lane < 32; lane++) {
      for (int i = 0; i < 4; i++) {
        double total = lanes[lane]->sum[i];
        for (int j = 0; j < k; j++) total += double(left[lane / 4 + i / 2 * 8][j]) * right[lane % 4 * 2 + i % 2][j];
        lanes[lane]->sum[i] = Sum(total);
      }
    }
  });
}

inline u32 round_to_tf32(float value) {
  return value != value ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & 0xffffe000;
}

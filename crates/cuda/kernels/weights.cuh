// A matrix of weights [n, K] as it lies in the model: halves, or integers of 4 or 8 bits with a scale for each block.
#pragma once
#include "decoder.cuh"

// Turns integers into halves. Set below the right exponent, an integer is a half that is too large by a known amount.
template <class T>
struct Dequantizer {
  static constexpr bool is_f16 = same_type<T, f16>;
  static constexpr u32 both = 0x10001, negative = 0x80008000, one = (is_f16 ? 0x3c00 : 0x3f80) * both;
  // The halves whose last bit is worth 1, and for float16 those whose fifth bit is.
  static constexpr u32 units = (is_f16 ? 0x6400 : 0x4300) * both, sixteenths = 0x5400 * both;
  u32 scale, zero;

  // Both are the bits of one element.
  static INLINE Dequantizer of(u32 scale, u32 zero) { return {scale * both, zero * both}; }

  INLINE u32 finish(u32 biased, u32 bias) const {
    return fma_pairs<T>(fma_pairs<T>(biased, one, bias | negative), scale, negative);
  }

  // The nibbles `i` and `i + 4` of a word.
  INLINE u32 nibbles(u32 word, int i) const {
    if (is_f16 && i % 2)
      return finish(mask_and_set(word >> 4 * (i - 1), 0xf0 * both, sixteenths), sixteenths | zero << 4);
    return finish(mask_and_set(word >> 4 * i, 0xf * both, units), units | zero);
  }

  // The two nibbles of byte `i` of a word.
  INLINE u32 byte(u32 word, int i) const {
    if constexpr (is_f16) {
      constexpr u32 bias = (units & 0xffff) | sixteenths << 16;
      return finish(mask_and_set(__byte_perm(word, 0, 0x101 * i), 0xf0000f, bias),
                    bias | (zero & 0xffff) | zero >> 16 << 20);
    }
    return finish(mask_and_set(__byte_perm(word, word >> 4, 0x101 * i + 0x400), 0xf * both, units), units | zero);
  }

  // The bytes `2 * i` and `2 * i + 1` of a word. Only for float16.
  INLINE u32 bytes(u32 word, int i) const {
    return finish(__byte_perm(word, units, i ? 0x5352 : 0x5150), units | zero);
  }
};

// `Zero` is every block's zero point, or negative if `zeros` holds them.
template <class T, int K, int Bits, int Block, int Zero>
struct Weights {
  using Element = T;
  static constexpr int k = K, bits = Bits, block = Block, zero = Zero;
  // The elements in 16 bytes, which make pieces of 8 halves, and the blocks that they touch.
  static constexpr int width = 128 / Bits, pieces = width / 8, touched = Block < width ? width / Block : 1;
  const void* values;
  const T* scales;
  const u16* zeros;

  struct Fragment {
    Vector<u32, 4> words;
    u32 scales[touched], zeros[touched];

    // In the order of `reorder`.
    INLINE Vector<u32, 4> piece(int j) const {
      const auto block =
          Dequantizer<T>::of(scales[j * touched / pieces], Zero < 0 ? zeros[j * touched / pieces] : Zero);
      Vector<u32, 4> halves = words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Bits == 4) halves.at[i] = block.nibbles(words.at[j], i);
        if constexpr (Bits == 8) halves.at[i] = block.bytes(words.at[2 * j + i / 2], i % 2);
      }
      return halves;
    }
  };

  // The 16 bytes with this number in a row. May precede `wait_for_inputs`.
  INLINE Fragment fetch(u32 row, u32 number) const {
    Fragment fragment = {
        bit_cast<Vector<u32, 4>>(load_early(static_cast<const uint4*>(values) + u64(row) * (K / width) + number))};
    if constexpr (Bits < 16) {
      const u64 first = u64(row) * (K / Block) + number * width / Block;
#pragma unroll
      for (int i = 0; i < touched; ++i) {
        fragment.scales[i] = load_bits_early(scales + first + i);
        if constexpr (Zero < 0) fragment.zeros[i] = load_bits_early(zeros + first + i);
      }
    }
    return fragment;
  }

  // A lane's word of a tensor-core operand: half `j` of the 16 elements from `16 * i` on, which lie in `words`.
  static INLINE u32 operand(Dequantizer<T> by, const Vector<u32, 4>& words, int i, int j) {
    const int lane = threadIdx.x % 4;
    return Bits == 4 ? by.byte(words.at[2 * i + j], lane)
                     : by.bytes(lane < 2 ? words.at[2 * j] : words.at[2 * j + 1], lane % 2);
  }

  // Eight neighbours of the other operand, in the order that is cheapest to dequantize in.
  static INLINE Vector<u32, 4> reorder(Vector<u32, 4> x) {
    if constexpr (Bits != 4) return x;
    return {{__byte_perm(x.at[0], x.at[2], 0x5410), __byte_perm(x.at[0], x.at[2], 0x7632),
             __byte_perm(x.at[1], x.at[3], 0x5410), __byte_perm(x.at[1], x.at[3], 0x7632)}};
  }
};

// cuBLASLt's column-major product, with the numbers of cublasLt.h. TF32 rounds its operands as the hardware does.
#include <cstring>
#include <vector>

#include "../device/halves.h"
#include "library.h"

namespace {

enum { kInvalid = 7 };
enum Type { kF32 = 0, kF64 = 1, kF16 = 2, kBF16 = 14 };
enum { kComputeTF32 = 77 };
enum { kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBias = 8 };
enum { kRelu = 2, kAddBias = 4 };
enum { kBatchCount = 5, kBatchStride = 6 };
enum { kWorkspaceBytes = 1, kAlignmentOfA = 5 };

struct Attributes {
  int64_t at[16] = {};
};

struct Operation : Attributes {
  int compute;
};

struct Layout : Attributes {
  Type type;
  int64_t rows, columns, leading;

  int64_t batches() const { return at[kBatchCount] ? at[kBatchCount] : 1; }
  int64_t element_bytes() const { return type == kF64 ? 8 : type == kF32 ? 4 : 2; }
  int64_t index(int64_t batch, int64_t row, int64_t column) const {
    return batch * at[kBatchStride] + row + column * leading;
  }
  size_t bytes() const { return (index(batches() - 1, rows - 1, columns - 1) + 1) * element_bytes(); }
};

// What the heuristic was promised: the alignments of A, B, C, D and the bias.
struct Algorithm {
  int64_t alignments[5];
};

// `wide` has a bit for each attribute that takes eight bytes.
int set(Attributes* attributes, unsigned wide, unsigned attribute, const void* value, size_t bytes) {
  if (attribute >= 16 || bytes != (wide >> attribute & 1 ? 8 : 4)) return kInvalid;
  attributes->at[attribute] = bytes == 8 ? *(const int64_t*)value : *(const int32_t*)value;
  return 0;
}

double load(Type type, const void* memory, int64_t index) {
  if (type == kF64) return ((const double*)memory)[index];
  if (type == kF32) return ((const float*)memory)[index];
  return (type == kF16 ? emulator::from_f16 : emulator::from_bf16)(((const uint16_t*)memory)[index]);
}

void store(Type type, void* memory, int64_t index, double value) {
  if (type == kF64) {
    ((double*)memory)[index] = value;
  } else if (type == kF32) {
    ((float*)memory)[index] = value;
  } else {
    ((uint16_t*)memory)[index] = (type == kF16 ? emulator::to_f16 : emulator::to_bf16)(value);
  }
}

float round_to_tf32(float value) {
  return value != value ? value : __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, value) + 0x1000) & ~0x1fffu);
}

struct Operand {
  Layout layout;
  void* memory;

  // One matrix as `lines` lines of `depth` elements, which are its columns if `columns`, and else its rows.
  std::vector<double> pack(int64_t batch, bool columns, int64_t lines, int64_t depth, bool tf32) const {
    std::vector<double> packed(lines * depth);
    for (int64_t line = 0; line < lines; line++) {
      for (int64_t i = 0; i < depth; i++) {
        double value = load(layout.type, memory, columns ? layout.index(batch, i, line) : layout.index(batch, line, i));
        packed[line * depth + i] = tf32 ? round_to_tf32(value) : value;
      }
    }
    return packed;
  }
};

// Four sums keep the processor busy.
double dot(const double* a, const double* b, int64_t count) {
  double sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int j = 0; j < 4; j++) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < count; i++) sums[0] += a[i] * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void multiply(const Operation& how, double alpha, const Operand& a, const Operand& b, double beta, const Operand& c,
              const Operand& d) {
  int64_t m = d.layout.rows, n = d.layout.columns, k = how.at[kTransposeA] ? a.layout.rows : a.layout.columns;
  Type type = d.layout.type;
  for (int64_t batch = 0; batch < d.layout.batches(); batch++) {
    auto left = a.pack(batch, how.at[kTransposeA], m, k, how.compute == kComputeTF32);
    auto right = b.pack(batch, !how.at[kTransposeB], n, k, how.compute == kComputeTF32);
    for (int64_t row = 0; row < m; row++) {
      for (int64_t column = 0; column < n; column++) {
        double value = alpha * dot(&left[row * k], &right[column * k], k);
        if (beta != 0) value += beta * load(type, c.memory, c.layout.index(batch, row, column));
        if (how.at[kEpilogue] & kAddBias) value += load(type, (void*)how.at[kBias], row);
        if (how.at[kEpilogue] & kRelu && value < 0) value = 0;
        store(type, d.memory, d.layout.index(batch, row, column), value);
      }
    }
  }
}

}  // namespace

EXPORT int cublasLtCreate(void** handle) { return *handle = handle, 0; }
EXPORT int cublasLtMatmulDescCreate(Operation** to, int compute, Type) { return *to = new Operation{{}, compute}, 0; }
EXPORT int cublasLtMatmulPreferenceCreate(Attributes** to) { return *to = new Attributes, 0; }

EXPORT int cublasLtMatrixLayoutCreate(Layout** to, Type type, int64_t rows, int64_t columns, int64_t leading) {
  if (rows < 1 || columns < 1 || leading < rows) return kInvalid;
  *to = new Layout{{}, type, rows, columns, leading};
  return 0;
}

EXPORT int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, 0; }
EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
EXPORT int cublasLtMatmulPreferenceDestroy(Attributes* preference) { return delete preference, 0; }

EXPORT int cublasLtMatmulDescSetAttribute(Operation* operation, unsigned name, const void* value, size_t bytes) {
  return set(operation, 1 << kBias, name, value, bytes);
}

EXPORT int cublasLtMatrixLayoutSetAttribute(Layout* layout, unsigned name, const void* value, size_t bytes) {
  return set(layout, 1 << kBatchStride, name, value, bytes);
}

EXPORT int cublasLtMatmulPreferenceSetAttribute(Attributes* preference, unsigned name, const void* value,
                                                size_t bytes) {
  return set(preference, 1 << kWorkspaceBytes, name, value, bytes);
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, Operation* how, Layout* a, Layout* b, Layout* c, Layout* d,
                                          Attributes* preference, int, Algorithm* algorithm, int* found) {
  ENTER(kSuccess);
  bool transpose_a = how->at[kTransposeA], transpose_b = how->at[kTransposeB];
  bool agree = (transpose_a ? a->columns : a->rows) == d->rows && (transpose_b ? b->rows : b->columns) == d->columns &&
               (transpose_a ? a->rows : a->columns) == (transpose_b ? b->columns : b->rows) && c->rows == d->rows &&
               c->columns == d->columns && a->batches() == d->batches() && b->batches() == d->batches();
  memcpy(algorithm->alignments, &preference->at[kAlignmentOfA], 4 * sizeof(int64_t));
  algorithm->alignments[4] = how->at[kBias] ? how->at[kBias] & -how->at[kBias] : 1;
  *found = 1;
  return agree ? 0 : kInvalid;
}

EXPORT int cublasLtMatmul(void*, Operation* how, const void* alpha, void* a, Layout* a_layout, void* b,
                          Layout* b_layout, const void* beta, void* c, Layout* c_layout, void* d, Layout* d_layout,
                          const Algorithm* algorithm, void* workspace, size_t workspace_bytes, Stream* stream) {
  ENTER(kOutOfResources);
  Operand operands[] = {{*a_layout, a}, {*b_layout, b}, {*c_layout, c}, {*d_layout, d}};
  for (int i = 0; i < 4; i++) {
    auto& [layout, memory] = operands[i];
    if (uintptr_t(memory) % algorithm->alignments[i] || !is_inside(Memory::kDevice, memory, layout.bytes())) {
      return refuse(kInvalidValue, "operand %c of a product is misaligned or out of bounds", "ABCD"[i]), kInvalid;
    }
  }
  if (how->at[kBias] % algorithm->alignments[4] || uintptr_t(workspace) % 256 ||
      !is_inside(Memory::kDevice, workspace, workspace_bytes)) {
    return refuse(kInvalidValue, "a product's bias or workspace is misaligned or out of bounds"), kInvalid;
  }
  Type scale = d_layout->type == kF64 ? kF64 : kF32;
  auto work = [=, how = *how, alpha = load(scale, alpha, 0), beta = load(scale, beta, 0)] {
    return multiply(how, alpha, operands[0], operands[1], beta, operands[2], operands[3]), kSuccess;
  };
  return enqueue(stream, work, counters.library_calls);
}

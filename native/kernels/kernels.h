// The SIMD kernels. Each is written once, compiled for every instruction set, and chosen at run
// time. This header and the kernels use no standard container: the linker could hand its AVX-512
// copy to code that runs on any CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwalk {

// Kernels take rows whose length is a multiple of this many floats, padded with zeros.
inline constexpr size_t kRowAlignment = 16;
// This many pairs share their negatives.
inline constexpr size_t kBatchPairs = 16;
// A batch meets its negatives this many at a time, and its positives with the first group.
inline constexpr size_t kNegativeGroup = 5;

// Skip-gram with negative sampling, by plain SGD. For each group of negatives, all the batch's
// scores are taken first, and the rows then move. Rows are shared between threads without locks.
struct SkipGramBatches {
  float* input_table;
  float* output_table;
  size_t width;
  const uint32_t* inputs;     // kBatchPairs a batch.
  const uint32_t* outputs;    // Likewise.
  const uint32_t* negatives;  // negative_count a batch, rows of the output table.
  size_t negative_count;
  size_t pairs;  // The last batch may be short. Its spare entries must still name real rows.
  float rate;
  float bias;  // Added to every score.
  // Null, or kBatchPairs a batch. The positives then go alone, and these meet the negatives.
  const uint32_t* drawn_inputs = nullptr;
  // Null, or a flag for each row of each table. A flagged row's moves go to `sink`, a spare row.
  const bool *frozen_inputs = nullptr, *frozen_outputs = nullptr;
  float* sink = nullptr;
};

// A product's columns must be a multiple of this.
inline constexpr size_t kProductColumns = 16;

// result = left · right, for blocks small enough to stay in cache. `left` may be transposed, by
// swapping its two strides.
struct Product {
  const float* left;
  size_t left_row_stride, left_inner_stride;
  const float* right;
  size_t right_stride;
  float* result;
  size_t result_stride;
  size_t rows, inner, columns;
  bool accumulate = false;  // Add to the result, not replace it.
};

// Consecutive rows of a CSR matrix. The entry in row r and column c has the value
// row_factors[r] · weight · column_factors[c], where a null array counts as all ones.
struct SparseRows {
  size_t count;
  const int64_t* offsets;
  const uint32_t* columns;
  const float *weights = nullptr, *row_factors = nullptr, *column_factors = nullptr;
};

// result = base + matrix · dense. Rows are `width` floats long, which may be any number. `base`
// has only the first `base_rows`, and may be the result itself.
struct SparseProduct {
  SparseRows matrix;
  const float* dense;
  const float* base;
  size_t base_rows;
  float* result;
  size_t width;
  const uint32_t* order = nullptr;   // If set, the matrix's row i makes the result's row order[i].
  const uint32_t* halves = nullptr;  // If set, it stands for `dense`, as Halving writes it.
};

// Scales rows of an even width, and rounds them to bfloat16, which halves the bytes that a product
// gathers. A row's word i has column i in its low half, and column i + width / 2 in its high half.
struct Halving {
  const float *vectors, *factors;
  uint32_t* halves;
  size_t rows, width;
};

// scores = exp(scale · scores + shift), in place, for a multiple of kProductColumns of them.
// Returns their sum.
using Exponentiate = float(float* scores, size_t count, float scale, float shift);

// Some nodes' edges in one relation, and a vector for each node that the edges can lead to.
struct Neighbours {
  SparseRows matrix;  // Both of its factors must be set.
  const float* vectors;
};

// Moves each row's vector x towards the minimum of
//   sum over its entries of value · (1 - x·y)²  +  sum over k of (mass · gram[k] + ridge) · x[k]²
// by `steps` of conjugate gradients. y is the vector of the entry's column.
struct LeastSquares {
  const Neighbours* relations;
  size_t relation_count;
  float* vectors;
  size_t rows, width;
  const float* gram;             // `width` of them.
  const float *masses, *ridges;  // One for each row. A ridge is above 0.
  size_t steps;
  float* scratch;  // kSolverVectors · width floats.
};
inline constexpr size_t kSolverVectors = 5;

// One step of Adam that keeps one second moment for each row: its gradient's squared length. A
// row moves by about its rate, whatever its width.
struct RowAdam {
  float *values, *means, *squares;
  const float *gradients, *rates;
  size_t rows, width;
  float momentum, square_decay;
};

// Rows of length 1 or 0, and the factor that made each so from its raw row. It is 0 for zeros.
struct UnitRows {
  float *vectors, *scales;
  size_t rows, width;
};

struct Kernels {
  const char* name;
  void (*skip_gram)(const SkipGramBatches&);
  void (*multiply)(const Product&);
  // The same, where each float of `left` and `right` holds two steps of the inner dimension in
  // bfloat16. It is null in a set that has no instruction for that.
  void (*multiply_halves)(const Product&);
  void (*multiply_sparse)(const SparseProduct&);
  void (*halve)(const Halving&);
  // result[i] = vector · rows[i], for a multiple of kProductColumns of rows of any width.
  void (*dot_rows)(const float* vector, size_t width, const float* const* rows, size_t count,
                   float* result);
  Exponentiate* exponentiate;
  // Returns the objective before the move, summed over the rows.
  double (*solve)(const LeastSquares&);
  void (*row_adam)(const RowAdam&);
  // Turns raw rows into unit rows, in place.
  void (*normalise)(const UnitRows&);
  // Turns gradients of the unit rows into gradients of the raw rows, in place.
  void (*normalise_backward)(const UnitRows&, float* gradients);
};

}  // namespace shardwalk

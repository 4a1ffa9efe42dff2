// The work of the ranking models on a block of nodes. Each function checks all that it is given,
// and then touches only the block's own rows of its outputs, so threads may take a block each.
#pragma once

#include <span>

#include "kernels/kernels.h"
#include "types.h"

namespace shardwalk {

// Consecutive rows of a CSR matrix, as kernels.h's SparseRows but not yet checked. The offsets
// need not start at 0. Empty weights or factors count as all ones.
struct Entries {
  std::span<const int64_t> offsets;
  std::span<const uint32_t> columns;
  std::span<const float> weights, row_factors, column_factors;

  // Refuses them unless they fit a matrix of this shape.
  SparseRows checked(size_t row_count, size_t column_count) const;
};

// A block's entries in one relation, and a vector for each of the relation's columns.
struct Term {
  Entries entries;
  Matrix<const float> vectors;
};

// result = base + the sum of each term's entries times its vectors. `base` may have no rows.
// Rows may have any width.
void propagate(std::span<const Term> terms, Matrix<const float> base, Matrix<float> result,
               const Kernels& kernels);

// Runs kernels.h's Halving.
void halve(Matrix<const float> vectors, std::span<const float> factors, Matrix<uint32_t> halves,
           const Kernels& kernels);

// result = base + the entries times the vectors that were halved. `base` may have no rows.
void propagate_halves(const Entries& entries, Matrix<const uint32_t> halves,
                      Matrix<const float> base, Matrix<float> result, const Kernels& kernels);

// Runs kernels.h's LeastSquares, and returns the objective before the move.
double solve_least_squares(std::span<const Term> terms, std::span<const float> gram,
                           std::span<const float> masses, std::span<const float> ridges,
                           size_t steps, Matrix<float> vectors, const Kernels& kernels);

// Adds left · right to a dense result. Neither may have factors, and both must have weights.
void add_sparse_product(const Entries& left, const Entries& right, Matrix<float> result);

// Writes each row's sum of its entries' values.
void sum_entries(const Entries& entries, size_t column_count, std::span<float> sums);

// Adds values[i] to table[rows[i]]. Rows may repeat.
void add_rows(std::span<const Row> rows, Matrix<const float> values, Matrix<float> table);

// These run the kernels of the same names, on rows that lie end to end.
void normalise(Matrix<float> vectors, std::span<float> scales, const Kernels& kernels);
void normalise_backward(Matrix<float> units, std::span<float> scales, Matrix<float> gradients,
                        const Kernels& kernels);
void row_adam(Matrix<const float> gradients, std::span<const float> rates, float momentum,
              float square_decay, Matrix<float> values, Matrix<float> means,
              std::span<float> squares, const Kernels& kernels);

}  // namespace shardwalk

#include "ranking.h"

#include <algorithm>
#include <vector>

#include "dense.h"
#include "dispatch.h"

namespace shardwalk {
namespace {

// The kernels take rows that lie end to end. But for the sparse products, they must be padded too.
template <typename T>
void require_rows(Matrix<T> matrix, size_t rows, size_t width, size_t multiple = kRowAlignment) {
  require(matrix.rows == rows && matrix.columns == width && (matrix.stride == width || rows == 0) &&
              width > 0 && width % multiple == 0,
          "the rows do not fit, or are not padded");
}

const float* or_null(std::span<const float> values, size_t count) {
  require(values.empty() || values.size() == count, "the weights or factors do not fit");
  return values.empty() ? nullptr : values.data();
}

}  // namespace

SparseRows Entries::checked(size_t row_count, size_t column_count) const {
  require(offsets.size() == row_count + 1 && offsets.front() >= 0 &&
              std::ranges::is_sorted(offsets) &&
              static_cast<size_t>(offsets.back()) <= columns.size(),
          "the offsets do not fit");
  uint32_t largest = 0;
  for (int64_t edge = offsets.front(); edge < offsets.back(); ++edge) {
    largest = std::max(largest, columns[static_cast<size_t>(edge)]);
  }
  require(largest < column_count || offsets.front() == offsets.back(), "no such column");
  return {row_count,
          offsets.data(),
          columns.data(),
          or_null(weights, columns.size()),
          or_null(row_factors, row_count),
          or_null(column_factors, column_count)};
}

void propagate(std::span<const Term> terms, Matrix<const float> base, Matrix<float> result,
               const Kernels& kernels) {
  const size_t rows = result.rows, width = result.columns;
  require_rows(result, rows, width, 1);
  if (base.rows > 0) require_rows(base, rows, width, 1);
  const FlushDenormals flush_denormals;
  for (size_t row = 0; terms.empty() && row < rows; ++row) {
    for (size_t c = 0; c < width; ++c) result[row][c] = base.rows > 0 ? base[row][c] : 0;
  }
  for (const auto& [entries, vectors] : terms) {
    require_rows(vectors, vectors.rows, width, 1);
    kernels.multiply_sparse({entries.checked(rows, vectors.rows), vectors.data, base.data,
                             base.rows, result.data, width});
    base = {result.data, rows, width, width};
  }
}

void halve(Matrix<const float> vectors, std::span<const float> factors, Matrix<uint32_t> halves,
           const Kernels& kernels) {
  require_rows(halves, factors.size(), halves.columns, 1);
  require_rows(vectors, factors.size(), 2 * halves.columns, 1);
  const FlushDenormals flush_denormals;
  kernels.halve({vectors.data, factors.data(), halves.data, vectors.rows, vectors.columns});
}

void propagate_halves(const Entries& entries, Matrix<const uint32_t> halves,
                      Matrix<const float> base, Matrix<float> result, const Kernels& kernels) {
  const size_t rows = result.rows, width = 2 * halves.columns;
  require_rows(halves, halves.rows, halves.columns, 1);
  require_rows(result, rows, width, 1);
  if (base.rows > 0) require_rows(base, rows, width, 1);
  const FlushDenormals flush_denormals;
  kernels.multiply_sparse({entries.checked(rows, halves.rows), nullptr, base.data, base.rows,
                           result.data, width, nullptr, halves.data});
}

double solve_least_squares(std::span<const Term> terms, std::span<const float> gram,
                           std::span<const float> masses, std::span<const float> ridges,
                           size_t steps, Matrix<float> vectors, const Kernels& kernels) {
  const size_t rows = vectors.rows, width = gram.size();
  require_rows(vectors, masses.size(), width);
  require(ridges.size() == rows && std::ranges::all_of(ridges, [](float one) { return one > 0; }),
          "each row needs a ridge above 0");
  std::vector<Neighbours> relations;
  for (const auto& [entries, others] : terms) {
    require_rows(others, others.rows, width);
    require(entries.row_factors.size() == rows && entries.column_factors.size() == others.rows,
            "the solver needs both factors");
    relations.push_back({entries.checked(rows, others.rows), others.data});
  }
  const FlushDenormals flush_denormals;
  const Block scratch(kSolverVectors, width);
  return kernels.solve({relations.data(), relations.size(), vectors.data, rows, width, gram.data(),
                        masses.data(), ridges.data(), steps, scratch.data});
}

void add_sparse_product(const Entries& left, const Entries& right, Matrix<float> result) {
  require(!right.offsets.empty() && left.weights.size() == left.columns.size() &&
              right.weights.size() == right.columns.size(),
          "both matrices need weights");
  const size_t inner = right.offsets.size() - 1;
  const SparseRows a = left.checked(result.rows, inner), b = right.checked(inner, result.columns);
  for (size_t row = 0; row < result.rows; ++row) {
    float* const sums = result[row];
    for (int64_t i = a.offsets[row]; i < a.offsets[row + 1]; ++i) {
      const int64_t* const offsets = b.offsets + a.columns[i];
      const float weight = a.weights[i];
      for (int64_t j = offsets[0]; j < offsets[1]; ++j) sums[b.columns[j]] += weight * b.weights[j];
    }
  }
}

void sum_entries(const Entries& entries, size_t column_count, std::span<float> sums) {
  const SparseRows matrix = entries.checked(sums.size(), column_count);
  for (size_t row = 0; row < sums.size(); ++row) {
    double sum = 0;
    for (int64_t edge = matrix.offsets[row]; edge < matrix.offsets[row + 1]; ++edge) {
      sum += (matrix.weights ? matrix.weights[edge] : 1) *
             (matrix.column_factors ? matrix.column_factors[matrix.columns[edge]] : 1);
    }
    sums[row] = static_cast<float>(sum) * (matrix.row_factors ? matrix.row_factors[row] : 1);
  }
}

void add_rows(std::span<const Row> rows, Matrix<const float> values, Matrix<float> table) {
  require(values.rows == rows.size() && values.columns == table.columns &&
              (rows.empty() || std::ranges::max(rows) < table.rows),
          "the values do not fit the table");
  for (size_t i = 0; i < rows.size(); ++i) {
    const float* coming = table[rows[std::min(i + 8, rows.size() - 1)]];
    for (size_t c = 0; c < table.columns; c += 16) __builtin_prefetch(coming + c, 1);
    float* const sums = table[rows[i]];
    for (size_t c = 0; c < table.columns; ++c) sums[c] += values[i][c];
  }
}

void normalise(Matrix<float> vectors, std::span<float> scales, const Kernels& kernels) {
  require_rows(vectors, scales.size(), vectors.columns);
  const FlushDenormals flush_denormals;
  kernels.normalise({vectors.data, scales.data(), vectors.rows, vectors.columns});
}

void normalise_backward(Matrix<float> units, std::span<float> scales, Matrix<float> gradients,
                        const Kernels& kernels) {
  require_rows(units, scales.size(), units.columns);
  require_rows(gradients, units.rows, units.columns);
  const FlushDenormals flush_denormals;
  kernels.normalise_backward({units.data, scales.data(), units.rows, units.columns},
                             gradients.data);
}

void row_adam(Matrix<const float> gradients, std::span<const float> rates, float momentum,
              float square_decay, Matrix<float> values, Matrix<float> means,
              std::span<float> squares, const Kernels& kernels) {
  const size_t rows = values.rows, width = values.columns;
  require_rows(values, squares.size(), width);
  require_rows(means, rates.size(), width);
  require_rows(gradients, rows, width);
  require(means.rows == rows, "the moments do not fit the table");
  const FlushDenormals flush_denormals;
  kernels.row_adam({values.data, means.data, squares.data(), gradients.data, rates.data(), rows,
                    width, momentum, square_decay});
}

}  // namespace shardwalk

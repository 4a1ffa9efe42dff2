// The dense and sparse matrix products. kernels.h states their contracts.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

// A tile of the result stays in registers while the inner dimension goes by: 24 of AVX-512's 32,
// or 12 of the other sets' 16.
constexpr size_t kNarrowVectors = kProductColumns / kLanes;
constexpr size_t kWideVectors = kLanes == 16 ? 4 : kNarrowVectors;
constexpr size_t kTileRows = (kLanes == 16 ? 24 : 12) / kWideVectors;

template <size_t kRows, size_t kVectors>
void multiply_tile(const Product& job, size_t row, size_t column) {
  if constexpr (kRows > 1) {
    if (job.rows - row < kRows) return multiply_tile<kRows - 1, kVectors>(job, row, column);
  }
  const size_t row_stride = job.left_row_stride, inner_stride = job.left_inner_stride;
  Floats sums[kRows][kVectors] = {};
  const float *left = job.left + row * row_stride, *right = job.right + column;
  for (size_t k = job.inner; k > 0; --k, left += inner_stride, right += job.right_stride) {
    for (size_t r = 0; r < kRows; ++r) {
      const Floats factor = splat(left[r * row_stride]);
      for (size_t v = 0; v < kVectors; ++v) sums[r][v] += factor * load(right + v * kLanes);
    }
  }
  float* result = job.result + row * job.result_stride + column;
  const size_t result_stride = job.result_stride;
  const bool accumulate = job.accumulate;
#pragma GCC unroll 6
  for (size_t r = 0; r < kRows; ++r, result += result_stride) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      store(result + v * kLanes, accumulate ? load(result + v * kLanes) + sums[r][v] : sums[r][v]);
    }
  }
}

// A panel of `right` stays in the first cache while the rows go by.
void multiply(const Product& job) {
  for (size_t column = 0; column < job.columns;) {
    const bool is_wide = job.columns - column >= kWideVectors * kLanes;
    for (size_t row = 0; row < job.rows; row += kTileRows) {
      is_wide ? multiply_tile<kTileRows, kWideVectors>(job, row, column)
              : multiply_tile<kTileRows, kNarrowVectors>(job, row, column);
    }
    column += (is_wide ? kWideVectors : kNarrowVectors) * kLanes;
  }
}

// The value of an entry, but for its row's factor.
inline float entry_value(const SparseRows& matrix, int64_t edge) {
  const float factor = matrix.column_factors ? matrix.column_factors[matrix.columns[edge]] : 1;
  return matrix.weights ? factor * matrix.weights[edge] : factor;
}

// Sums kVectors of a row's columns in registers, then passes on what is left of the row.
template <size_t kVectors = 8>
void sum_neighbours(const SparseProduct& job, size_t row, const float* base, float* result,
                    size_t at) {
  constexpr int64_t kAhead = 32;
  const SparseRows matrix = job.matrix;
  const int64_t first = matrix.offsets[row], end = matrix.offsets[row + 1],
                last = matrix.offsets[matrix.count] - 1;
  const float factor = matrix.row_factors ? matrix.row_factors[row] : 1;
  const size_t width = job.width;
  for (; at + kVectors * kLanes <= width; at += kVectors * kLanes) {
    Floats sums[kVectors] = {};
    for (int64_t edge = first; edge < end; ++edge) {
      const float* neighbour = job.dense + matrix.columns[edge] * width + at;
      const float* coming =
          job.dense + matrix.columns[edge + kAhead < last ? edge + kAhead : last] * width + at;
      const Floats value = splat(entry_value(matrix, edge));
      for (size_t v = 0; v < kVectors; ++v) {
        if (v * kLanes % kLineFloats == 0) __builtin_prefetch(coming + v * kLanes);
        sums[v] += value * load(neighbour + v * kLanes);
      }
    }
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t place = at + v * kLanes;
      store(result + place, factor * sums[v] + (base ? load(base + place) : Floats{}));
    }
  }
  if constexpr (kVectors > 1) {
    if (at < width) sum_neighbours<kVectors / 2>(job, row, base, result, at);
  } else {
    for (; at < width; ++at) {
      float sum = 0;
      for (int64_t edge = first; edge < end; ++edge) {
        sum += entry_value(matrix, edge) * job.dense[matrix.columns[edge] * width + at];
      }
      result[at] = factor * sum + (base ? base[at] : 0);
    }
  }
}

void multiply_sparse(const SparseProduct& job) {
  for (size_t row = 0; row < job.matrix.count; ++row) {
    const size_t made = job.order == nullptr ? row : job.order[row];
    const float* base = made < job.base_rows ? job.base + made * job.width : nullptr;
    float* result = job.result + made * job.width;
    // A prefetch never faults, so it may point past the end.
    const size_t ahead = job.order == nullptr ? 2 * job.width : 0;
    for (size_t at = ahead; at < ahead + job.width; at += kLineFloats) {
      __builtin_prefetch(result + at, 1);
      if (base != nullptr) __builtin_prefetch(base + at);
    }
    sum_neighbours(job, row, base, result, 0);
  }
}

float exponentiate(float* scores, size_t count, float scale, float shift) {
  Floats sums = {};
  for (size_t at = 0; at < count; at += kLanes) {
    const Floats powers = exponential(load(scores + at) * scale + shift);
    store(scores + at, powers);
    sums += powers;
  }
  return sum_lanes(sums)[0];
}

}  // namespace
}  // namespace shardwalk

// A small dense matrix product. See Product for its contract.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

// A tile of the result stays in 12 registers while the inner dimension goes by.
constexpr size_t kTileVectors = kProductColumns / kLanes;
constexpr size_t kTileRows = 12 / kTileVectors;

template <size_t kRows>
void multiply_rows(const Product& job, size_t row) {
  if constexpr (kRows > 1) {
    if (job.rows - row < kRows) return multiply_rows<kRows - 1>(job, row);
  }
  const size_t row_stride = job.left_row_stride, inner_stride = job.left_inner_stride;
  for (size_t column = 0; column < job.columns; column += kProductColumns) {
    Floats sums[kRows][kTileVectors] = {};
    const float *left = job.left + row * row_stride, *right = job.right + column;
    for (size_t k = job.inner; k > 0; --k, left += inner_stride, right += job.right_stride) {
      for (size_t r = 0; r < kRows; ++r) {
        const Floats factor = splat(left[r * row_stride]);
        for (size_t v = 0; v < kTileVectors; ++v) sums[r][v] += factor * load(right + v * kLanes);
      }
    }
#pragma GCC unroll 12
    for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (size_t v = 0; v < kTileVectors; ++v) {
        float* result = job.result + (row + r) * job.result_stride + column + v * kLanes;
        store(result, job.accumulate ? load(result) + sums[r][v] : sums[r][v]);
      }
    }
  }
}

void multiply(const Product& job) {
  for (size_t row = 0; row < job.rows; row += kTileRows) multiply_rows<kTileRows>(job, row);
}

}  // namespace
}  // namespace shardwalk

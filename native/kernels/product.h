// The dense and sparse matrix products. kernels.h states their contracts.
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

// Sums kVectors of a row's columns in registers, then passes on what is left of the row.
template <size_t kVectors = 8>
void sum_neighbours(const SparseProduct& job, size_t row, size_t at) {
  constexpr int64_t kAhead = 8;
  const int64_t first = job.offsets[row], end = job.offsets[row + 1],
                last = job.offsets[job.end] - 1;
  for (; at + kVectors * kLanes <= job.width; at += kVectors * kLanes) {
    Floats sums[kVectors] = {};
    for (int64_t edge = first; edge < end; ++edge) {
      const float* neighbour = job.dense + job.columns[edge] * job.width + at;
      const float* coming =
          job.dense + job.columns[edge + kAhead < last ? edge + kAhead : last] * job.width + at;
      const Floats weight = splat(job.weights[edge]);
      for (size_t v = 0; v < kVectors; ++v) {
        if (v * kLanes % kLineFloats == 0) __builtin_prefetch(coming + v * kLanes);
        sums[v] += weight * load(neighbour + v * kLanes);
      }
    }
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t place = row * job.width + at + v * kLanes;
      store(job.result + place, job.base == nullptr ? sums[v] : sums[v] + load(job.base + place));
    }
  }
  if constexpr (kVectors > 1) {
    if (at < job.width) sum_neighbours<kVectors / 2>(job, row, at);
  } else {
    for (; at < job.width; ++at) {
      float sum = job.base == nullptr ? 0 : job.base[row * job.width + at];
      for (int64_t edge = first; edge < end; ++edge) {
        sum += job.weights[edge] * job.dense[job.columns[edge] * job.width + at];
      }
      job.result[row * job.width + at] = sum;
    }
  }
}

void multiply_sparse(const SparseProduct& job) {
  for (size_t row = job.begin; row < job.end; ++row) sum_neighbours(job, row, 0);
}

float exponentiate(float* scores, size_t count, float scale, float shift) {
  Floats sums = {};
  for (size_t at = 0; at < count; at += kLanes) {
    const Floats powers = exponential(load(scores + at) * scale + shift);
    store(scores + at, powers);
    sums += powers;
  }
  float sum = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

}  // namespace
}  // namespace shardwalk

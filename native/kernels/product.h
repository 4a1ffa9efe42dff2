// The dense and sparse matrix products. kernels.h states their contracts.
#pragma once

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

// A tile of the result stays in registers while the inner dimension goes by: 24 of AVX-512's 32,
// or 12 of the other sets' 16.
constexpr size_t kNarrowVectors = kProductColumns / kLanes;
constexpr size_t kWideVectors = kLanes == 16 ? 4 : kNarrowVectors;
constexpr size_t kTileRows = (kLanes == 16 ? 24 : 12) / kWideVectors;

template <bool kHalves>
inline Floats multiply_add(Floats left, Floats right, Floats sums) {
#ifdef __AVX512BF16__
  if constexpr (kHalves) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(left),
                            reinterpret_cast<__m512bh>(right));
  }
#endif
  return sums + left * right;
}

template <bool kHalves, size_t kRows, size_t kVectors>
void multiply_tile(const Product& job, size_t row, size_t column) {
  if constexpr (kRows > 1) {
    if (job.rows - row < kRows)
      return multiply_tile<kHalves, kRows - 1, kVectors>(job, row, column);
  }
  const size_t row_stride = job.left_row_stride, inner_stride = job.left_inner_stride;
  Floats sums[kRows][kVectors] = {};
  const float *left = job.left + row * row_stride, *right = job.right + column;
  for (size_t k = job.inner; k > 0; --k, left += inner_stride, right += job.right_stride) {
    for (size_t r = 0; r < kRows; ++r) {
      const Floats factor = splat(left[r * row_stride]);
      for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = multiply_add<kHalves>(factor, load(right + v * kLanes), sums[r][v]);
      }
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
template <bool kHalves>
void multiply(const Product& job) {
  for (size_t column = 0; column < job.columns;) {
    const bool is_wide = job.columns - column >= kWideVectors * kLanes;
    for (size_t row = 0; row < job.rows; row += kTileRows) {
      is_wide ? multiply_tile<kHalves, kTileRows, kWideVectors>(job, row, column)
              : multiply_tile<kHalves, kTileRows, kNarrowVectors>(job, row, column);
    }
    column += (is_wide ? kWideVectors : kNarrowVectors) * kLanes;
  }
}

#ifdef __AVX512BF16__
constexpr auto kMultiplyHalves = multiply<true>;
#else
constexpr auto kMultiplyHalves = nullptr;
#endif

// The value of an entry, but for its row's factor.
inline float entry_value(const SparseRows& matrix, int64_t edge) {
  const float factor = matrix.column_factors ? matrix.column_factors[matrix.columns[edge]] : 1;
  return matrix.weights ? factor * matrix.weights[edge] : factor;
}

// Narrow slices of a table take vectors of fewer lanes than the instruction set's.
template <size_t kCount>
struct Lanes {
  typedef float Values __attribute__((vector_size(4 * kCount), aligned(4), may_alias));
  typedef uint32_t Words __attribute__((vector_size(4 * kCount), aligned(4), may_alias));
};

// Makes the columns that kVectors vectors of a dense row's words hold, from the word `at` on. The
// sums stay in registers. A word holds kParts columns.
template <size_t kParts, size_t kVectors, size_t kCount>
void sum_neighbours(const SparseProduct& job, size_t at) {
  using Values = typename Lanes<kCount>::Values;
  using Words = typename Lanes<kCount>::Words;
  constexpr int64_t kAhead = 32 * kParts;
  const SparseRows matrix = job.matrix;
  const size_t width = job.width, words = width / kParts;
  const uint32_t* const dense =
      (kParts == 2 ? job.halves : reinterpret_cast<const uint32_t*>(job.dense)) + at;
  const int64_t last = matrix.offsets[matrix.count] - 1;
  for (size_t row = 0; row < matrix.count; ++row) {
    const size_t made = job.order == nullptr ? row : job.order[row];
    const float* const base = made < job.base_rows ? job.base + made * width + at : nullptr;
    float* const result = job.result + made * width + at;
    // A prefetch never faults, so it may point past the end.
    const size_t ahead = job.order == nullptr ? 4 * width : 0;
    for (size_t part = 0; part < kParts; ++part) {
      for (size_t line = 0; line < kVectors * kCount; line += kLineFloats) {
        __builtin_prefetch(result + ahead + part * words + line, 1);
        if (base != nullptr) __builtin_prefetch(base + ahead + part * words + line);
      }
    }
    Values sums[kParts * kVectors] = {};
    for (int64_t edge = matrix.offsets[row], end = matrix.offsets[row + 1]; edge < end; ++edge) {
      const uint32_t* neighbour = dense + matrix.columns[edge] * words;
      const uint32_t* coming =
          dense + matrix.columns[edge + kAhead < last ? edge + kAhead : last] * words;
      const float value = entry_value(matrix, edge);
#pragma GCC unroll 8
      for (size_t v = 0; v < kVectors; ++v) {
        if (v * kCount % kLineFloats == 0) __builtin_prefetch(coming + v * kCount);
        const Words bits = *reinterpret_cast<const Words*>(neighbour + v * kCount);
        if constexpr (kParts == 2) {
          sums[v] += value * reinterpret_cast<Values>(bits << 16);
          sums[kVectors + v] += value * reinterpret_cast<Values>(bits & 0xffff0000);
        } else {
          sums[v] += value * reinterpret_cast<Values>(bits);
        }
      }
    }
    const float factor = matrix.row_factors ? matrix.row_factors[row] : 1;
    // Around a branch, the compiler would fuse the multiply and the add at some widths only.
    const float* const before = base ? base : result;
    const uint32_t mask = -uint32_t{base != nullptr};
#pragma GCC unroll 8
    for (size_t v = 0; v < kParts * kVectors; ++v) {
      const size_t place = v / kVectors * words + v % kVectors * kCount;
      const Words bits = *reinterpret_cast<const Words*>(before + place) & mask;
      *reinterpret_cast<Values*>(result + place) =
          factor * sums[v] + reinterpret_cast<Values>(bits);
    }
  }
}

// Takes as many columns at a time as it can, and passes on what is left.
template <size_t kParts, size_t kVectors = 8 / kParts, size_t kCount = kLanes>
void sum_columns(const SparseProduct& job, size_t at) {
  for (; at + kVectors * kCount <= job.width / kParts; at += kVectors * kCount) {
    sum_neighbours<kParts, kVectors, kCount>(job, at);
  }
  if constexpr (kVectors > 1) {
    sum_columns<kParts, kVectors / 2, kCount>(job, at);
  } else if constexpr (kCount > 1) {
    sum_columns<kParts, 1, kCount / 2>(job, at);
  }
}

void multiply_sparse(const SparseProduct& job) {
  job.halves ? sum_columns<2>(job, 0) : sum_columns<1>(job, 0);
}

template <size_t kCount>
void halve_rows(const Halving& job) {
  using Values = typename Lanes<kCount>::Values;
  using Words = typename Lanes<kCount>::Words;
  const size_t words = job.width / 2;
  if constexpr (kCount > 1) {
    if (words % kCount != 0) return halve_rows<kCount / 2>(job);
  }
  for (size_t row = 0; row < job.rows; ++row) {
    const auto rounded = [&, factor = job.factors[row]](size_t column) {
      const float* const values = job.vectors + row * job.width + column;
      return reinterpret_cast<Words>(factor * *reinterpret_cast<const Values*>(values)) + 0x8000;
    };
    for (size_t at = 0; at < words; at += kCount) {
      *reinterpret_cast<Words*>(job.halves + row * words + at) =
          rounded(at) >> 16 | (rounded(words + at) & 0xffff0000);
    }
  }
}

void halve(const Halving& job) { halve_rows<kLanes>(job); }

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

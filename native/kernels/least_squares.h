// The solver of ALS. kernels.h states its contract.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

// Adds value · (target - x·y) · y to `sums`, for each entry of a row. The target is 1 in the first
// pass over a row, and 0 in the later ones. The first pass also adds value · y² to `squares`,
// and returns the entries' part of the objective.
template <bool kIsFirst>
inline float add_errors(const LeastSquares& job, size_t row, size_t width,
                        const float* __restrict x, float* __restrict sums,
                        float* __restrict squares) {
  constexpr int64_t kAhead = 48;
  constexpr size_t kCachedFloats = 1 << 16;
  constexpr float kTarget = kIsFirst ? 1 : 0;
  Floats loss = {};
  for (size_t r = 0; r < job.relation_count; ++r) {
    const auto [matrix, vectors] = job.relations[r];
    const int64_t end = matrix.offsets[row + 1], last = matrix.offsets[job.rows] - 1;
    const float row_factor = matrix.row_factors[row];
    // The vectors of a long row have left the cache by the next pass.
    const bool fetches =
        kIsFirst || static_cast<size_t>(end - matrix.offsets[row]) * width > kCachedFloats;
    for (int64_t edge = matrix.offsets[row]; edge < end; ++edge) {
      const size_t column = matrix.columns[edge];
      const float* y = vectors + column * width;
      const size_t coming = matrix.columns[edge + kAhead < last ? edge + kAhead : last];
      if (fetches) {
        __builtin_prefetch(matrix.column_factors + coming);
        for (size_t at = 0; at < width; at += kLineFloats) {
          __builtin_prefetch(vectors + coming * width + at);
        }
      }
      const float value =
          row_factor * matrix.column_factors[column] * (matrix.weights ? matrix.weights[edge] : 1);
      const Floats error = kTarget - dot(x, y, width), weighted = value * error;
      loss += weighted * error;
      for (size_t at = 0; at < width; at += kLanes) {
        const Floats part = load(y + at);
        store(sums + at, load(sums + at) + weighted * part);
        if constexpr (kIsFirst) store(squares + at, load(squares + at) + value * part * part);
      }
    }
  }
  return loss[0];
}

// The preconditioner is the diagonal of the row's normal equations.
inline float solve_row(const LeastSquares& job, size_t row, size_t width,
                       float* __restrict scratch) {
  float *const x = job.vectors + row * width, *const diagonal = scratch,
               *const inverse = scratch + width, *const residual = scratch + 2 * width,
               *const direction = scratch + 3 * width, *const change = scratch + 4 * width;
  for (size_t at = 0; at < width; at += kLineFloats) __builtin_prefetch(x + 3 * width + at, 1);
  const float mass = job.masses[row], ridge = job.ridges[row];
  for (size_t at = 0; at < width; at += kLanes) {
    const Floats entry = mass * load(job.gram + at) + ridge;
    store(diagonal + at, entry);
    store(inverse + at, entry);
    store(residual + at, -entry * load(x + at));
  }
  float loss = -dot(x, residual, width)[0];
  loss += add_errors<true>(job, row, width, x, residual, inverse);
  for (size_t at = 0; at < width; at += kLanes) {
    store(inverse + at, 1.0f / load(inverse + at));
    store(direction + at, load(inverse + at) * load(residual + at));
  }
  float error = dot(residual, direction, width)[0];
  for (size_t step = 0; step < job.steps; ++step) {
    for (size_t at = 0; at < width; at += kLanes) {
      store(change + at, -load(diagonal + at) * load(direction + at));
    }
    add_errors<false>(job, row, width, direction, change, nullptr);
    const float curvature = -dot(direction, change, width)[0];
    // Either is 0 once the row is solved exactly.
    if (!(curvature > 0 && error > 0)) break;
    const float length = error / curvature;
    for (size_t at = 0; at < width; at += kLanes) {
      store(x + at, load(x + at) + length * load(direction + at));
      store(residual + at, load(residual + at) + length * load(change + at));
      store(change + at, load(inverse + at) * load(residual + at));
    }
    const float next = dot(residual, change, width)[0], kept = next / error;
    for (size_t at = 0; at < width; at += kLanes) {
      store(direction + at, load(change + at) + kept * load(direction + at));
    }
    error = next;
  }
  return loss;
}

// With a constant width the loops over a row unroll, and the scratch stays in registers.
template <size_t kWidth>
__attribute__((flatten)) double solve_rows(const LeastSquares& job) {
  double loss = 0;
  for (size_t row = 0; row < job.rows; ++row) {
    alignas(64) float scratch[kSolverVectors * kWidth + 1];
    loss += solve_row(job, row, kWidth ? kWidth : job.width, kWidth ? scratch : job.scratch);
  }
  return loss;
}

double solve(const LeastSquares& job) {
  return (job.width == 64    ? solve_rows<64>
          : job.width == 128 ? solve_rows<128>
                             : solve_rows<0>)(job);
}

}  // namespace
}  // namespace shardwalk

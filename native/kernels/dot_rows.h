// One vector's dot products with many rows. kernels.h states the contract.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

void dot_rows(const float* vector, size_t width, const float* const* rows, size_t count,
              float* result) {
  // The rows are usually consecutive, and the search waits on memory more than on arithmetic.
  constexpr size_t kAheadFloats = 2048;
  const size_t whole = width - width % kLanes;
  for (size_t first = 0; first < count; first += kLanes) {
    Floats sums[kLanes];
    for (size_t r = 0; r < kLanes; ++r) {
      const float* row = rows[first + r];
      Floats sum = {};
      for (size_t at = 0; at < whole; at += kLanes) {
        __builtin_prefetch(row + at + kAheadFloats);
        sum += load(vector + at) * load(row + at);
      }
      sums[r] = sum;
    }
    store(result + first, sum_each(sums));
  }
  for (size_t at = whole; at < width; ++at) {
    for (size_t r = 0; r < count; ++r) result[r] += vector[at] * rows[r][at];
  }
}

}  // namespace
}  // namespace shardwalk

// Exact top-k by dot product, a block of items at a time.
#pragma once

#include <span>

#include "kernels/kernels.h"
#include "types.h"

namespace shardwalk {

// Fills each query's row of `best` with items, the best first and on a tie the lowest, and then
// with kNoRow. Query i skips the sorted items seen[seen_offsets[i], seen_offsets[i + 1]).
void top_k(Matrix<const float> queries, Matrix<const float> items,
           std::span<const int64_t> seen_offsets, std::span<const uint32_t> seen,
           Matrix<uint32_t> best, const Kernels& kernels);

}  // namespace shardwalk

// Exact top-k lists.
#pragma once

#include <optional>
#include <span>

#include "kernels/kernels.h"
#include "types.h"

namespace shardwalk {

// Narrows and adjusts a search. Each part may be left empty.
struct SearchOptions {
  std::optional<std::span<const uint32_t>> candidates;  // The only items to rank, in order.
  std::span<const float> scales;                        // A factor on each item's scores.
  std::span<float> scores;                              // Gets the scores of `best`, row by row.
};

// Fills each query's row of `best` with items, the best first and on a tie the lowest, and then
// with kNoRow. Query i skips the sorted items seen[seen_offsets[i], seen_offsets[i + 1]).
void top_k(Matrix<const float> queries, Matrix<const float> items,
           std::span<const int64_t> seen_offsets, std::span<const uint32_t> seen,
           Matrix<uint32_t> best, const Kernels& kernels, const SearchOptions& options = {});

// List i is members[offsets[i], offsets[i + 1]).
struct ListsView {
  std::span<const int64_t> offsets;
  std::span<const uint32_t> members;

  size_t size() const { return offsets.size() - 1; }
  std::span<const uint32_t> operator[](size_t i) const {
    require(i + 1 < offsets.size() && 0 <= offsets[i] && offsets[i] <= offsets[i + 1] &&
                static_cast<size_t>(offsets[i + 1]) <= members.size(),
            "no such list");
    return {members.begin() + offsets[i], members.begin() + offsets[i + 1]};
  }
};

// The same lists for the item-to-item baseline. An item scores the sum of its cosines with the
// query's own items, where an item is the set of its users. Items that score 0 are not listed.
void top_k_by_shared_users(std::span<const uint32_t> queries, ListsView items_of,
                           ListsView users_of, ListsView seen, Matrix<uint32_t> best);

}  // namespace shardwalk

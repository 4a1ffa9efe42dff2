// Reads neighbour lists with one entry for each pair, straight from a packed store or plain arrays.
#pragma once

#include "adjacency.h"
#include "edge_times.h"

namespace shardwalk {

// Sorted lists, in which a column may repeat. Empty weights count as all ones.
struct PlainLists {
  std::span<const int64_t> offsets;
  std::span<const uint32_t> columns;
  std::span<const float> weights;
  Row column_count;
};

struct MergeOptions {
  bool weights = false;            // Whether to add up each pair's weights.
  std::span<const Recency> times;  // Empty, or one for each edge. A pair gets its latest.
  // Empty, or one for each row. A row keeps the `width` columns from `start` on, and after the last
  // column comes the first. Finding them costs only the logarithm of the row's length, unless its
  // weights must be recovered from an alias table.
  std::span<const uint32_t> starts, widths;
};

struct MergedLists {
  std::vector<int64_t> offsets;
  std::vector<uint32_t> columns;
  std::vector<float> weights;
  std::vector<Recency> times;
};

// The sources are counted from the adjacency's first.
MergedLists merge_lists(const Adjacency& adjacency, size_t begin, size_t end,
                        const MergeOptions& options);
MergedLists merge_lists(const PlainLists& lists, const MergeOptions& options);

}  // namespace shardwalk

// Turns blocks of whole text lines into batches of edges or nodes.
// Results borrow their id text from the block.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "ids.h"

namespace shardwalk {

struct EdgeBatch {
  std::vector<Id> sources;
  std::vector<Id> destinations;
  std::vector<float> weights;  // Empty when the input has none.
};

struct NodeBatch {
  std::map<std::string_view, std::vector<Id>> ids_by_type;
};

// Parsing stops at the first line that it cannot take.
struct BadLine {
  enum Cause { kFieldCount, kMissingValue, kBadWeight };

  size_t line;  // Counted from 0 within the block.
  Cause cause;
};

// A space as the separator stands for any run of spaces and tabs. Blank lines are passed over.
std::optional<BadLine> parse_edges(std::string_view block, char separator, bool weighted,
                                   EdgeBatch& batch);
std::optional<BadLine> parse_nodes(std::string_view block, char separator, NodeBatch& batch);

}  // namespace shardwalk

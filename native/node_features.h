// The features on a node's line: `s slot:value,slot:value` and `f 0.5 -1 3e2`, in either order.
#pragma once

#include <optional>

#include "fields.h"
#include "ids.h"

namespace shardwalk {

struct FeatureRows {
  std::vector<uint32_t> counts;  // For each node, how many of `values` are its own.
  std::vector<uint32_t> values;  // The arrival number of each `slot:value`.
  std::vector<uint32_t> widths;  // For each node, how many of `dense` are its own.
  std::vector<float> dense;
  std::vector<uint64_t> by_slot;  // How many values each of the wanted slots has.
  // The first node with a field that cannot be read, and that field. Reading stops there.
  std::optional<std::pair<size_t, std::string>> bad;
};

// Each text is a node's fields, joined by tabs. The `s` and the `f` may be left out.
FeatureRows read_features(std::span<const Id> texts, std::span<const std::string> slots,
                          bool wants_dense, IdTable& vocabulary);

}  // namespace shardwalk

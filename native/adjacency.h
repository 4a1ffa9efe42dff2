// One shard's neighbour lists for one direction of one relation.
#pragma once

#include <vector>

#include "alias.h"
#include "elias_fano.h"
#include "large_vector.h"

namespace shardwalk {

// Where a node's list starts. The next node's entry says where it ends.
struct ListStart {
  uint64_t edge;
  uint64_t byte;
};

// One node's neighbours, numbered within their type.
struct NeighbourList {
  uint32_t degree = 0;
  EliasFano layout;
  const uint8_t* bytes = nullptr;
  const AliasSlot* alias = nullptr;  // Null without weights.
};

// A read-only view. The arrays belong to the caller, in memory or mapped from a cache.
struct Adjacency {
  Row first_source = 0;       // The row of starts[0].
  Row first_destination = 0;  // The first row of the destination's type,
  Row destinations = 0;       // and that type's size.
  std::span<const ListStart> starts;
  std::span<const uint8_t> bytes;
  std::span<const AliasSlot> alias;  // One slot an edge, or empty.
  std::span<const float> strengths;  // Each source's total weight.

  // Refuses arrays that do not fit each other. It reads the starts, and not the lists.
  void check() const {
    require(starts.size() == strengths.size() + 1 && starts[0].edge == 0 && starts[0].byte == 0,
            "one start for each source is needed");
    for (size_t i = 0; i < sources(); ++i) {
      const uint64_t degree = starts[i + 1].edge - starts[i].edge;
      require(degree <= (destinations > 0 ? UINT32_MAX : 0) &&
                  starts[i + 1].byte - starts[i].byte ==
                      EliasFano(static_cast<uint32_t>(degree), destinations).bytes(),
              "a list's length does not fit its degree");
    }
    require(bytes.size() >= starts.back().byte + kBitPadding &&
                (alias.empty() || alias.size() == starts.back().edge),
            "the arrays do not fit the lists");
  }

  size_t sources() const { return starts.size() - 1; }
  bool holds(Row node) const { return node - first_source < sources(); }

  NeighbourList list(Row node) const {
    const ListStart* start = &starts[node - first_source];
    const auto degree = static_cast<uint32_t>(start[1].edge - start[0].edge);
    return {degree, EliasFano(degree, destinations), bytes.data() + start->byte,
            alias.empty() ? nullptr : alias.data() + start->edge};
  }

  // A node's neighbours in order, numbered within their type, with the weight of each.
  void decode(Row node, std::vector<uint32_t>& neighbours, std::vector<float>& weights) const {
    const NeighbourList found = list(node);
    neighbours.resize(found.degree);
    found.layout.decode(found.bytes, neighbours.data());
    weights.assign(found.degree, 1.0f);
    if (found.alias == nullptr) return;
    alias_chances({found.alias, found.degree}, weights.data());
    for (float& weight : weights) weight *= strengths[node - first_source];
  }
};

// Lays lists of the given lengths end to end.
inline LargeVector<ListStart> plan_lists(std::span<const uint64_t> degrees, Row destinations) {
  LargeVector<ListStart> starts(degrees.size() + 1);
  for (size_t i = 0; i < degrees.size(); ++i) {
    if (degrees[i] > UINT32_MAX) throw std::overflow_error("a node has 2^32 edges or more");
    const EliasFano layout(static_cast<uint32_t>(degrees[i]), destinations);
    starts[i + 1] = {starts[i].edge + degrees[i], starts[i].byte + layout.bytes()};
  }
  return starts;
}

}  // namespace shardwalk

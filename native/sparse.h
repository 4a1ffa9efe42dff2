// An adjacency read as a sparse matrix.
#pragma once

#include "adjacency.h"

namespace shardwalk {

// Neighbour lists end to end, numbered within the destination's type.
struct Lists {
  std::vector<uint32_t> degrees, neighbours;
  std::vector<float> weights;  // Empty for a store without weights.
};

// The lists from `begin` on. It stops before `end` once it holds `most_edges`.
Lists unpack_lists(const Adjacency& adjacency, Row begin, Row end, size_t most_edges);

}  // namespace shardwalk

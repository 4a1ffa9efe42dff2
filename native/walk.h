// Random walks: uniform, weighted, metapath and node2vec.
//
// Walks are numbered. Each run of `starts` numbers is one pass, which begins one walk at every
// start node of every metapath, in a scattered order. A walk depends on the plan, its number and
// the graph alone, so any cluster makes the same walks, and lost work can be made again.
#pragma once

#include "shard.h"

namespace shardwalk {

struct Metapath {
  Row first_start = 0;
  Row starts = 0;
  std::vector<Direction> steps;
  bool repeats = true;  // False for a path that does not return to its first type.
};

struct WalkPlan {
  std::vector<Metapath> metapaths;
  uint32_t length = 0;  // Nodes in a whole walk.
  uint64_t seed = 0;
  float p = 1, q = 1;  // node2vec's return and in-out parameters.
};

// Walks end to end. One that meets a dead end is short, and one that cannot start is left out.
struct Walks {
  std::vector<Row> nodes;
  std::vector<uint16_t> lengths;
};

// Moves `group` walkers at a time: few for a local graph, all of them for a remote one.
Walks walk(const Graph& graph, const WalkPlan& plan, uint64_t first, uint32_t count,
           uint32_t group);

// Refuses walks that are not whole, or that name a node at or past `rows`.
void check_walks(std::span<const Row> nodes, std::span<const uint16_t> lengths, size_t rows);

// Keeps each visit with the chance (chances[node] + 1) / 256, as word2vec drops frequent words.
Walks subsample(std::span<const Row> nodes, std::span<const uint16_t> lengths,
                std::span<const uint8_t> chances, uint64_t key);

}  // namespace shardwalk

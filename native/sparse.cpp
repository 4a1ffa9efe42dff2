#include "sparse.h"

namespace shardwalk {

Lists unpack_lists(const Adjacency& adjacency, Row begin, Row end, size_t most_edges) {
  require(begin < end && adjacency.holds(begin) && adjacency.holds(end - 1),
          "the nodes are not in this shard");
  Lists lists;
  std::vector<uint32_t> neighbours;
  std::vector<float> weights;
  for (Row node = begin; node < end && lists.neighbours.size() < most_edges; ++node) {
    adjacency.decode(node, neighbours, weights);
    lists.degrees.push_back(static_cast<uint32_t>(neighbours.size()));
    lists.neighbours.insert(lists.neighbours.end(), neighbours.begin(), neighbours.end());
    if (!adjacency.alias.empty()) {
      lists.weights.insert(lists.weights.end(), weights.begin(), weights.end());
    }
  }
  return lists;
}

}  // namespace shardwalk

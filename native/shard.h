// The questions that walks and samples ask of a graph, and one shard's answers to them.
#pragma once

#include "adjacency.h"

namespace shardwalk {

// Indexes a shard's adjacencies.
using Direction = uint16_t;
// All the directions that leave a node, taken together.
inline constexpr Direction kAnyDirection = UINT16_MAX;

// Questions are parallel arrays, so they travel as they are.
struct Questions {
  std::span<const Row> nodes;
  std::span<const Direction> directions;
  std::span<const uint32_t> arguments;
};

enum class Ask {
  // A neighbour drawn by weight, or kNoRow for a node that has none. The argument is a random
  // ticket, and one ticket always gives one answer.
  kDraw,
  // 1 if the node has an edge to the row in the argument, else 0.
  kHasEdge,
  // The neighbour at a quantile of the node's weight, given as a fraction of 2^32, or kNoRow.
  // Evenly spaced quantiles cover the neighbours evenly. kAnyDirection is refused.
  kAtQuantile,
};

class Graph {
 public:
  virtual ~Graph() = default;
  virtual void answer(Ask ask, const Questions& questions, uint32_t* answers) const = 0;
};

// Refuses a question about a node that it does not hold. Safe to share between threads.
class Shard final : public Graph {
 public:
  explicit Shard(std::vector<Adjacency> adjacencies) : adjacencies_(std::move(adjacencies)) {
    for (const Adjacency& adjacency : adjacencies_) adjacency.check();
  }

  void answer(Ask ask, const Questions& questions, uint32_t* answers) const override;
  const Adjacency& adjacency(Direction direction) const {
    require(direction < adjacencies_.size(), "no such direction");
    return adjacencies_[direction];
  }

 private:
  const Adjacency& holding(Row node, Direction direction) const;
  const Adjacency* pick_direction(Row node, uint64_t bits) const;
  void draw(const Questions& questions, Row* neighbours) const;
  void at_quantiles(const Questions& questions, Row* neighbours) const;
  bool has_edge(Row node, Direction direction, Row other) const;

  std::vector<Adjacency> adjacencies_;
};

}  // namespace shardwalk

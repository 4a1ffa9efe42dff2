// A graph of one type that went through the whole load, beside its edges in plain form.
#pragma once

#include <latch>
#include <map>
#include <thread>

#include "../packer.h"
#include "../shard.h"

namespace shardwalk::tests {

// The threads start and end together: ThreadSanitizer can miss a race with one that has ended.
void on_threads(size_t count, const auto& work) {
  std::latch started(count), finished(count);
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      started.arrive_and_wait();
      work(i);
      finished.arrive_and_wait();
    });
  }
}

// It has two directions: 0 as the lines are written, and 1 backwards.
class SmallGraph {
 public:
  // The load has a thread for each block.
  SmallGraph(const std::vector<std::string>& blocks, bool weighted);
  SmallGraph(const SmallGraph&) = delete;

  const Shard& shard() const { return *shard_; }
  Row nodes() const { return nodes_; }
  // The total weight of each (source, destination) of one direction.
  const std::map<std::pair<Row, Row>, double>& edges(Direction direction) const {
    return directions_.at(direction).edges;
  }
  bool has_edge(Row node, Direction direction, Row other) const;

 private:
  struct Arrays {
    std::map<std::pair<Row, Row>, double> edges;
    std::vector<ListStart> starts;
    std::vector<uint8_t> bytes;
    std::vector<AliasSlot> alias;
    std::vector<float> strengths;
  };

  Adjacency pack(Arrays& arrays, BinLayout layout, const Spill& spill, const EdgeBins& bins,
                 size_t threads);

  Row nodes_ = 0;
  std::array<Arrays, 2> directions_;
  std::optional<Shard> shard_;
};

// Lines among `nodes` ids of every kind. The first node is a hub, and the last ones are dead ends.
std::string random_lines(uint64_t seed, size_t lines, uint32_t nodes, bool weighted);

}  // namespace shardwalk::tests

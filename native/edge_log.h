// The first pass of a load: one relation's edges, spilled by arrival number and counted by node.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "parse.h"
#include "spill.h"

namespace shardwalk {

class EdgeLog {
 public:
  // What the edges add up to at one of their ends, by arrival number.
  struct End {
    LargeVector<uint64_t> counts;
    LargeVector<double> weights;  // Empty for a log without weights.
  };

  EdgeLog(Spill spill, bool weighted) : spill_(spill), weighted_(weighted) {}

  // Safe to call from many threads. An edge of weight 0 is left out, and its nodes are interned.
  void add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids);

  // Copies those of a range of another log's edges whose ends are both flagged. Also thread-safe.
  void add_kept(const EdgeLog& whole, uint64_t first, uint64_t count, std::span<const bool> sources,
                std::span<const bool> destinations);

  // The rest is for after the last add().
  // A record is the source, the destination and, in a weighted log, the weight's bits.
  size_t record_words() const { return weighted_ ? 3 : 2; }
  std::vector<uint32_t> read(uint64_t first, uint64_t count) const;
  // For a relation within one type: each node's edges to itself.
  std::vector<uint64_t> loops(size_t nodes) const;
  uint64_t size() const { return size_; }
  uint64_t zero_weight_edges() const { return zero_weight_edges_; }
  // False when every weight is 1, which needs no memory.
  bool has_weights() const { return has_weights_; }
  // The same for the same edges in any order.
  uint64_t fingerprint() const { return fingerprint_; }
  End take_end(size_t end) { return std::move(ends_.at(end)); }

 private:
  void append(std::span<const uint32_t> records, size_t sources, size_t destinations);
  void count(std::span<const uint32_t> records, size_t end, size_t nodes);

  Spill spill_;
  bool weighted_;
  std::array<End, 2> ends_;
  std::array<std::mutex, 2> end_mutexes_;
  std::atomic<uint64_t> size_ = 0, zero_weight_edges_ = 0, fingerprint_ = 0;
  std::atomic<bool> has_weights_ = false;
};

}  // namespace shardwalk

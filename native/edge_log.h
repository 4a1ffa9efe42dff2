// The first pass of a load, which writes one relation's edges to a file and counts each node's.
// Nodes are known here by their arrival numbers, which IdTable gives in order of first appearance.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>

#include "edge_times.h"
#include "parse.h"
#include "spill.h"

namespace shardwalk {

// How an edge is written in 32-bit words: the source, the destination, perhaps a float for the
// weight, and perhaps a double for the time.
struct RecordLayout {
  bool weighted = false;
  bool timed = false;

  size_t words() const { return 2 + size_t{weighted} + 2 * size_t{timed}; }
  float weight(const uint32_t* record) const {
    return weighted ? std::bit_cast<float>(record[2]) : 1.0f;
  }
  double time(const uint32_t* record) const {
    double time = kNoTime;
    if (timed) std::memcpy(&time, record + 2 + weighted, sizeof time);
    return time;
  }
  void write(uint32_t* record, uint32_t source, uint32_t to, float weight, double time) const {
    record[0] = source;
    record[1] = to;
    if (weighted) record[2] = std::bit_cast<uint32_t>(weight);
    if (timed) std::memcpy(record + 2 + weighted, &time, sizeof time);
  }
  bool operator==(const RecordLayout&) const = default;
};

class EdgeLog {
 public:
  // The degree and the total weight of each node at one end of the edges.
  struct End {
    LargeVector<uint64_t> counts;
    LargeVector<double> weights;  // Empty for a log without weights.
  };

  EdgeLog(Spill spill, bool weighted, bool timed = false)
      : spill_(spill), layout_{weighted, timed} {}

  // Safe to call from many threads. An edge of weight 0 is left out, and its nodes are interned.
  void add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids);

  // Copies those of a range of another log's edges whose ends are both flagged. Also thread-safe.
  void add_kept(const EdgeLog& whole, uint64_t first, uint64_t count, std::span<const bool> sources,
                std::span<const bool> destinations);

  // Adds records in this log's layout, whose ends are below these counts. Also thread-safe.
  void append(std::span<const uint32_t> records, size_t sources, size_t destinations);

  // The rest is for after the last add().
  RecordLayout layout() const { return layout_; }
  size_t record_words() const { return layout_.words(); }
  std::vector<uint32_t> read(uint64_t first, uint64_t count) const;
  // For a relation within one type: each node's edges to itself.
  std::vector<uint64_t> loops(size_t nodes) const;
  uint64_t size() const { return size_; }
  uint64_t zero_weight_edges() const { return zero_weight_edges_; }
  // False when every weight is 1, which needs no memory.
  bool has_weights() const { return has_weights_; }
  // The same for the same edges in any order.
  uint64_t fingerprint() const { return fingerprint_; }
  // The same for the same edges with the same times.
  uint64_t time_fingerprint() const { return time_fingerprint_; }
  // Covers the edges that add() was given, and not those of add_kept().
  AgeLimits age_limits() const { return times_.age_limits(); }
  End take_end(size_t end) { return std::move(ends_.at(end)); }

 private:
  void count(std::span<const uint32_t> records, size_t end, size_t nodes);

  Spill spill_;
  RecordLayout layout_;
  TimeSample times_;
  std::array<End, 2> ends_;
  std::array<std::mutex, 2> end_mutexes_;
  std::atomic<uint64_t> size_ = 0, zero_weight_edges_ = 0, fingerprint_ = 0, time_fingerprint_ = 0;
  std::atomic<bool> has_weights_ = false;
};

}  // namespace shardwalk

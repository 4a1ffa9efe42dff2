// The scan of a load, which writes a relation's edges to a file and counts each node's.
// Nodes are known here by their arrival numbers, which IdTable gives in order of first appearance.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <mutex>

#include "edge_times.h"
#include "parse.h"
#include "spill.h"

namespace shardwalk {

// How an edge is written in 32-bit words: its ends, perhaps a float for the weight, and perhaps a
// double for the time.
struct RecordLayout {
  size_t end_words = 2;
  bool weighted = false;
  bool timed = false;

  size_t words() const { return end_words + size_t{weighted} + 2 * size_t{timed}; }
  float weight(const uint32_t* record) const {
    return weighted ? std::bit_cast<float>(record[end_words]) : 1.0f;
  }
  double time(const uint32_t* record) const {
    double time = kNoTime;
    if (timed) std::memcpy(&time, record + end_words + weighted, sizeof time);
    return time;
  }
  void write(uint32_t* record, float weight, double time) const {
    if (weighted) record[end_words] = std::bit_cast<uint32_t>(weight);
    if (timed) std::memcpy(record + end_words + weighted, &time, sizeof time);
  }
};

// Calls work(layout), in a copy of its own if the records are bare pairs. That is the commonest
// layout, and constants make its loops much shorter.
[[gnu::always_inline]] inline void with_layout(RecordLayout layout, const auto& work) {
  const auto pairs = [&]() __attribute__((flatten)) { work(RecordLayout{}); };
  layout.words() == 2 && layout.end_words == 2 ? pairs() : work(layout);
}

// Room for records, which is not cleared.
using Words = std::unique_ptr<uint32_t[]>;
inline Words make_words(size_t count) { return Words(new uint32_t[count]); }

// The edges of each node at one end of a relation. A count stops at its largest value.
using Degrees = LargeVector<uint32_t>;

class EdgeLog {
 public:
  // The log needs the whole spill. Without `times`, it keeps none.
  EdgeLog(Spill& spill, bool weighted, TimeSample* times)
      : spill_(spill), layout_{2, weighted, times != nullptr}, times_(times) {}

  // Safe to call from many threads. An edge of weight 0 is left out, and its nodes are interned.
  void add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids);

  // The rest is for after the last add().
  RecordLayout layout() const { return layout_; }
  uint64_t size() const { return spill_.size() / record_bytes(); }
  Words read(uint64_t first, uint64_t count) const;
  // Frees the space of this edge and all later ones.
  void discard_from(uint64_t edge) { spill_.truncate(edge * record_bytes()); }
  Degrees take_degrees(size_t end) { return std::move(degrees_.at(end)); }
  // Counts the degrees and has_weights() anew, over the edges whose ends both have a row.
  void recount(std::span<const Row> source_rows, std::span<const Row> destination_rows);
  // For a relation within one type: each node's edges to itself.
  Degrees loops(size_t nodes) const;

  uint64_t zero_weight_edges() const { return zero_weight_edges_; }
  // False when every weight is 1, which needs no memory.
  bool has_weights() const { return has_weights_; }
  // A sum over the edges, so it is the same in any order and adds up over logs.
  uint64_t fingerprint() const { return fingerprint_; }
  // The same, over the edges with their times.
  uint64_t time_fingerprint() const { return time_fingerprint_; }

 private:
  size_t record_bytes() const { return layout_.words() * sizeof(uint32_t); }
  void count(std::span<const uint32_t> records, size_t sources, size_t destinations);
  void for_each_chunk(auto visit) const;

  Spill& spill_;
  RecordLayout layout_;
  TimeSample* times_;
  std::array<Degrees, 2> degrees_;
  std::array<std::mutex, 2> degree_mutexes_;
  std::atomic<uint64_t> zero_weight_edges_ = 0, fingerprint_ = 0, time_fingerprint_ = 0;
  std::atomic<bool> has_weights_ = false;
};

}  // namespace shardwalk

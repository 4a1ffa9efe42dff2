// The shuffle of a load, which sorts logged edges into bins of consecutive sources on disk.
//
// Every server fills the same bins with the edges that it has read. The sources' owner then
// collects a bin from all of them, and packs it alone.
#pragma once

#include "edge_log.h"

namespace shardwalk {

// How one direction's edges lie in its bins. Both ends are numbered within their types.
struct BinLayout {
  Row sources = 0, destinations = 0;
  unsigned shift = 0;  // A bin has 2^shift sources, and a record only its source's low bits.
  bool weighted = false, timed = false;

  size_t bins() const { return divide_up(sources, uint64_t{1} << shift); }
  unsigned destination_bits() const {
    return static_cast<unsigned>(std::bit_width(std::max<Row>(destinations, 2) - 1));
  }
  // If both ends fit one word, the destination is in its low bits. Otherwise it has the first word.
  bool is_narrow() const { return shift + destination_bits() <= 32; }
  // An edge that was taken backwards has its weight negated, so that it is told from the others.
  RecordLayout record() const { return {is_narrow() ? 1u : 2u, weighted, timed}; }
};

class EdgeBins {
 public:
  // A bin takes `extent_bytes` of the spill at a time. One that is not `wanted` stays empty.
  EdgeBins(Spill& spill, BinLayout layout, uint64_t extent_bytes, std::vector<bool> wanted);

  // Safe to call from many threads. `records` hold rows. `flipped` takes each edge backwards.
  void add(std::span<const uint32_t> records, RecordLayout logged, bool flipped);
  // For after the last add(): where each bin's records are.
  const std::vector<std::vector<Extent>>& extents() const { return extents_; }

 private:
  void append(size_t bin, std::span<const std::byte> bytes);

  Spill& spill_;
  BinLayout layout_;
  uint64_t extent_bytes_;
  std::vector<bool> wanted_;
  std::mutex mutex_;
  std::vector<std::vector<Extent>> extents_;
  std::vector<uint64_t> room_;  // What is left after each bin's last extent.
};

// Adds a range of a log to `forward`, and backwards to `backward` unless that is null. The maps
// turn arrival numbers into rows, and an edge is left out if either end has kNoRow.
void shuffle_edges(const EdgeLog& log, uint64_t first, uint64_t count,
                   std::span<const Row> source_rows, std::span<const Row> destination_rows,
                   EdgeBins& forward, EdgeBins* backward);

}  // namespace shardwalk

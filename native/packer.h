// The second pass of a load: sorts logged edges into packed neighbour lists.
//
// Edges are first scattered into bins of consecutive sources on disk, and each bin is then sorted
// and packed alone. Memory beyond the result is therefore one bin for each thread.
#pragma once

#include "adjacency.h"
#include "edge_log.h"

namespace shardwalk {

class Packer {
 public:
  // Packs the sources from `first_source` on, numbered within their type. `bytes` and `alias` are
  // the caller's, sized by `starts`. `alias` is empty for a store without weights.
  Packer(Spill spill, Row first_source, Row destinations, std::span<const ListStart> starts,
         std::span<uint8_t> bytes, std::span<AliasSlot> alias, uint64_t bin_edges);

  // Every scatter() must end before the first pack(). Each may run on many threads at once.
  // The two maps turn arrival numbers into rows. `flipped` takes each edge backwards.
  void scatter(const EdgeLog& log, uint64_t first, uint64_t count, bool flipped,
               std::span<const Row> source_rows, std::span<const Row> destination_rows);
  size_t bins() const { return bin_starts_.size() - 1; }
  void pack(size_t bin);

 private:
  size_t record_words() const { return alias_.empty() ? 2 : 3; }
  uint64_t first_edge(size_t bin) const { return starts_[bin_starts_[bin]].edge; }

  Spill spill_;
  Row first_source_, destinations_;
  std::span<const ListStart> starts_;
  std::span<uint8_t> bytes_;
  std::span<AliasSlot> alias_;
  std::vector<Row> bin_starts_;
  LargeVector<uint16_t> bin_of_;
  std::vector<uint64_t> filled_;
};

}  // namespace shardwalk

// The second pass of a load: sorts logged edges into packed neighbour lists.
//
// Edges are first scattered into bins of consecutive sources on disk, and each bin is then sorted
// and packed alone. Memory beyond the result is therefore one bin for each thread.
#pragma once

#include "adjacency.h"
#include "edge_log.h"

namespace shardwalk {

// Sorts logged edges by source and destination, through bins on disk.
class EdgeSorter {
 public:
  // Takes the sources from `first_source` on, whose degrees `starts` gives.
  EdgeSorter(Spill spill, Row first_source, Row destinations, std::span<const ListStart> starts,
             RecordLayout layout, uint64_t bin_edges);

  // Every scatter() must end before a bin is read. Each call may run on many threads at once.
  // The two maps turn arrival numbers into rows. `flipped` takes each edge backwards.
  void scatter(const EdgeLog& log, uint64_t first, uint64_t count, bool flipped,
               std::span<const Row> source_rows, std::span<const Row> destination_rows);
  size_t bins() const { return bin_starts_.size() - 1; }

  // Copies a bin to a weighted log. The repeats of each pair share a new total weight, which is
  // log(1 + their old total) with `logarithm`, and otherwise 1.
  void reweigh(size_t bin, bool logarithm, EdgeLog& out) const;

 protected:
  // Calls visit(source, neighbours, weights, times) for each of a bin's sources that has an edge.
  // The last two are empty where the layout has none.
  void for_each_list(size_t bin, auto visit) const;
  uint64_t first_edge(size_t bin) const { return starts_[bin_starts_[bin]].edge; }

  Spill spill_;
  Row first_source_, destinations_;
  std::span<const ListStart> starts_;
  RecordLayout layout_;
  std::vector<Row> bin_starts_;
  LargeVector<uint16_t> bin_of_;
  std::vector<uint64_t> filled_;
};

// Packs the sorted edges into the caller's arrays, which are sized by `starts`.
class Packer : public EdgeSorter {
 public:
  // `alias` is empty for a store without weights, and `recency` for one without times.
  Packer(Spill spill, Row first_source, Row destinations, std::span<const ListStart> starts,
         std::span<uint8_t> bytes, std::span<AliasSlot> alias, uint64_t bin_edges,
         std::span<Recency> recency = {}, const AgeLimits& age_limits = {});

  void pack(size_t bin);

 private:
  std::span<uint8_t> bytes_;
  std::span<AliasSlot> alias_;
  std::span<Recency> recency_;
  AgeLimits age_limits_;
};

}  // namespace shardwalk

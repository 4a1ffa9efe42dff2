// The last step of a load, which sorts each bin of edges and packs it into neighbour lists.
// Memory beyond the result is one bin for each thread.
#pragma once

#include "adjacency.h"
#include "shuffle.h"

namespace shardwalk {

// The total weight w that the repeats of a pair share: w as it is, log(1 + w), or 1.
enum class Weighting { kRaw, kLog, kNone };

// The caller's arrays for one direction, sized by `starts`. Any but `starts` may be empty, and is
// then not filled.
struct PackedArrays {
  std::span<const ListStart> starts;
  std::span<uint8_t> bytes;
  std::span<AliasSlot> alias;
  std::span<Recency> recency;
  std::span<float> strengths;  // Each source's total weight.
};

class Packer {
 public:
  // Takes the sources from `first_source` on, and passes over a bin's others.
  Packer(BinLayout layout, Row first_source, PackedArrays arrays, Weighting weighting,
         const AgeLimits& age_limits);

  // `pieces` hold all the bin's records. They come from other servers, and are not trusted.
  // Returns whether the weighting gave a forward edge a weight other than 1. Thread-safe.
  bool pack(size_t bin, std::span<const std::span<const uint32_t>> pieces) const;

 private:
  BinLayout layout_;
  Row first_source_;
  PackedArrays arrays_;
  Weighting weighting_;
  AgeLimits age_limits_;
};

}  // namespace shardwalk

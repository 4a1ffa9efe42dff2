// Cuts walks into (input, output) pairs, sorted so that each worker gets only its own.
//
// A pair is a centre, which is the input, and a node near it in the walk, which is the output.
// Row r lies in partition r % count, at index r / count within it. Each type's rows are also cut
// into slices, so that the rows of one slice in one partition fit in a cache. A cell holds the
// pairs from one such group of inputs to one such group of outputs.
#pragma once

#include <span>
#include <vector>

#include "bits.h"
#include "large_vector.h"
#include "types.h"

namespace shardwalk {

// The output table has the input table's partitions, each cut again 2^output_shift ways.
// Slice k of type t is range t * slices + k, which has the rows from its bound up to the next.
struct Grid {
  Grid(uint32_t inputs, uint32_t output_shift, uint32_t slices, std::vector<Row> bounds);
  bool operator==(const Grid&) const = default;

  uint32_t outputs() const { return inputs << output_shift; }
  size_t ranges() const { return bounds.size() - 1; }
  size_t types() const { return ranges() / slices; }
  size_t cells() const { return ranges() * ranges() * outputs(); }
  size_t cell(size_t input_range, size_t type, size_t partition, size_t slice) const {
    return ((input_range * types() + type) * outputs() + partition) * slices + slice;
  }
  // A pair stores each index as its distance from this one, which takes few bits.
  uint32_t output_base(size_t range) const { return bounds[range] / outputs(); }
  uint32_t input_base(size_t range) const { return output_base(range) << output_shift; }

  uint32_t inputs, output_shift, slices;
  std::vector<Row> bounds;
  unsigned input_bits = 0, output_bits = 0;
};

// How many of the first `rows` rows lie in a partition.
constexpr uint32_t rows_in(uint32_t partition, uint32_t partitions, Row rows) {
  return static_cast<uint32_t>((uint64_t{rows} + partitions - 1 - partition) / partitions);
}

inline constexpr uint32_t kWidestWindow = 255;

// Returns the bytes of a PairBlock for each input partition. Each centre's window shrinks at
// random, as in word2vec, and depends on the key alone. A cell keeps the order of the walks.
std::vector<std::vector<uint8_t>> cut_pairs(std::span<const Row> nodes,
                                            std::span<const uint16_t> lengths, const Grid& grid,
                                            uint32_t window, uint64_t key);

// One input partition's pairs from one batch of walks. Its bytes are the count of pairs in 32 bits,
// the bit-packed pairs cell by cell, padding, and each cell's size as a varint.
class PairBlock {
 public:
  // Refuses bytes that do not fit the grid. It does not check the indexes in the pairs.
  PairBlock(std::span<const uint8_t> bytes, const Grid& grid);

  size_t size() const { return starts_.back(); }
  bool fits(const Grid& grid) const {
    return starts_.size() == grid.cells() + 1 && input_bits_ == grid.input_bits &&
           output_bits_ == grid.output_bits;
  }
  // A cell has the pairs from its start up to the next cell's.
  uint32_t start(size_t cell) const { return starts_[cell]; }
  // Unpacks consecutive pairs, and adds the bases of their ranges.
  void read(size_t first, size_t count, uint32_t input_base, uint32_t output_base, uint32_t* inputs,
            uint32_t* outputs) const;
  void prefetch(size_t pair) const { __builtin_prefetch(pairs_.data() + position(pair) / 8); }

 private:
  uint64_t position(size_t pair) const { return pair * (input_bits_ + output_bits_); }

  // A worker holds its blocks for two episodes. On the heap, small allocations would settle between
  // them, and a long job would grow by the holes.
  LargeVector<uint8_t> pairs_;
  unsigned input_bits_, output_bits_;
  std::vector<uint32_t> starts_;
};

}  // namespace shardwalk

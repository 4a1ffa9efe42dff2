// Finds the (input, output) pairs of a block of walks, one bucket at a time.
//
// A pair is a centre, which is the output, and a node near it in the walk, which is the input.
// Row r lies in partition r % count, at index r / count within it.
#pragma once

#include <span>
#include <vector>

#include "bits.h"
#include "large_vector.h"
#include "types.h"

namespace shardwalk {

// The output table has the input table's partitions, each cut again 2^output_shift ways.
struct Grid {
  uint32_t inputs = 1;
  uint32_t output_shift = 0;

  uint32_t outputs() const { return inputs << output_shift; }
};

struct Bucket {
  uint32_t input = 0;
  uint32_t output = 0;
};

class WalkBlock {
 public:
  static constexpr uint32_t kWidestWindow = 255;

  // Each centre's window shrinks at random, as in word2vec, and is then the same in all buckets.
  WalkBlock(std::span<const Row> nodes, std::span<const uint16_t> lengths, Row node_count,
            Grid grid, uint32_t window, uint64_t key);

  size_t size() const { return reaches_.size(); }
  Row node_count() const { return node_count_; }
  Grid grid() const { return grid_; }

  // For each centre in [begin, end) with its output in the bucket, calls `sink.open(output)`.
  // That returns room for kMostInputs inputs, and `sink.close(count)` says how many there were.
  // Both inputs and outputs are indexes within their partitions.
  void scan(Bucket bucket, size_t begin, size_t end, auto& sink) const {
    const size_t first_word = (begin - std::min<size_t>(begin, kWidestWindow)) / 64;
    const size_t last_word = divide_up(std::min(end + kWidestWindow, size()), 64);
    std::vector<uint64_t> is_input(last_word - first_word + 1);
    for (size_t word = first_word; word < last_word; ++word) {
      is_input[word - first_word] = matching(word, bucket.input, input_planes_);
    }
    const auto* input_bits = reinterpret_cast<const uint8_t*>(is_input.data());
    const uint32_t output_label = label(bucket.output);
    for (size_t word = begin / 64; word * 64 < end; ++word) {
      uint64_t centres = matching(word, output_label, planes_);
      if (word * 64 < begin) centres &= ~low_mask(begin % 64);
      if (word * 64 + 64 > end) centres &= low_mask(end % 64);
      for (; centres != 0; centres &= centres - 1) {
        const size_t centre = word * 64 + static_cast<unsigned>(std::countr_zero(centres));
        const auto [left, right] = reaches_[centre];
        uint32_t* const inputs = sink.open(indexes_[centre] >> grid_.output_shift);
        uint32_t* next = inputs;
        for (size_t from = centre - left; from <= centre + right; from += kBitsPerLoad) {
          const auto width = std::min<size_t>(kBitsPerLoad, centre + right + 1 - from);
          uint64_t near = read_bits(input_bits, from - first_word * 64, unsigned(width));
          if (centre - from < kBitsPerLoad) near &= ~(uint64_t{1} << (centre - from));
          next = copy_marked(&indexes_[from], near, next);
        }
        sink.close(static_cast<size_t>(next - inputs));
      }
    }
  }

  // How many entries scan() may write for one centre, the ones it then discards included.
  static constexpr size_t kMostInputs = 2 * kWidestWindow + 8;

 private:
  struct Reach {
    uint8_t left, right;
  };

  // The bits of an input partition, and above them those that tell its outputs apart.
  uint32_t label(uint32_t output) const {
    return output % grid_.inputs | output / grid_.inputs << input_planes_;
  }

  // Of 64 positions, those whose label agrees with `wanted` in its lowest `planes` bits.
  uint64_t matching(size_t word, uint32_t wanted, unsigned planes) const {
    uint64_t matches = ~uint64_t{0};
    for (unsigned plane = 0; plane < planes; ++plane) {
      matches &= label_planes_[word * planes_ + plane] ^ (uint64_t{wanted >> plane & 1} - 1);
    }
    return matches;
  }

  // Copies in fours whether or not that many are marked: the counts are random, and a wrong
  // guess at a branch costs more than the spare copies.
  static uint32_t* copy_marked(const uint32_t* values, uint64_t marks, uint32_t* out) {
    uint32_t* const end = out + std::popcount(marks);
    do {
      for (int i = 0; i < 4; ++i, marks &= marks - 1) {
        *out++ = values[std::countr_zero(marks | uint64_t{1} << 63)];
      }
    } while (marks != 0);
    return end;
  }

  Row node_count_;
  Grid grid_;
  unsigned input_planes_, planes_;
  LargeVector<uint32_t> indexes_;  // Within the input partition, padded for copy_marked().
  LargeVector<Reach> reaches_;
  std::vector<uint64_t> label_planes_;  // For each 64 positions, a word for each bit of the label.
};

}  // namespace shardwalk

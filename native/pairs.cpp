#include "pairs.h"

#include <algorithm>
#include <numeric>

#include "random.h"

namespace shardwalk {

WalkBlock::WalkBlock(std::span<const Row> nodes, std::span<const uint16_t> lengths, Row node_count,
                     Grid grid, uint32_t window, uint64_t key)
    : node_count_(node_count), grid_(grid), indexes_(nodes.size() + 64), reaches_(nodes.size()) {
  require(grid.inputs >= 1 && grid.inputs <= 4096 && grid.output_shift <= 4, "bad grid");
  require(window >= 1 && window <= kWidestWindow, "bad window");
  require(std::accumulate(lengths.begin(), lengths.end(), size_t{0}) == nodes.size(),
          "the walks' lengths do not add up");
  require(nodes.empty() || std::ranges::max(nodes) < node_count, "a walk names no node");
  input_planes_ = static_cast<unsigned>(std::bit_width(grid.inputs - 1));
  planes_ = input_planes_ + grid.output_shift;

  size_t position = 0;
  uint64_t bits = 0;
  for (uint32_t length : lengths) {
    for (uint32_t step = 0; step < length; ++step, ++position, bits >>= 16) {
      if (position % 4 == 0) bits = random_at(key, position);
      const auto reach = static_cast<uint32_t>(1 + ((bits & 0xffff) * window >> 16));
      reaches_[position] = {static_cast<uint8_t>(std::min(reach, step)),
                            static_cast<uint8_t>(std::min(reach, length - 1 - step))};
    }
  }

  if (planes_ == 0) {
    std::ranges::copy(nodes, indexes_.begin());
    return;
  }
  // Exact for any 32-bit row, and several times faster than a division.
  const unsigned __int128 reciprocal = (unsigned __int128){UINT64_MAX / grid.inputs} + 1;
  label_planes_.resize(divide_up(nodes.size(), 64) * planes_);
  for (size_t first = 0; first < nodes.size(); first += 64) {
    uint8_t labels[2][64] = {};  // The low and the high byte.
    for (size_t i = 0; i < std::min<size_t>(64, nodes.size() - first); ++i) {
      const Row node = nodes[first + i];
      const auto index = static_cast<uint32_t>(reciprocal * node >> 64);
      const auto cut = static_cast<uint32_t>(index & low_mask(grid.output_shift));
      const uint32_t label = (node - index * grid.inputs) | cut << input_planes_;
      indexes_[first + i] = index;
      labels[0][i] = static_cast<uint8_t>(label);
      labels[1][i] = static_cast<uint8_t>(label >> 8);
    }
    for (unsigned plane = 0; plane < planes_; ++plane) {
      uint64_t word = 0;
      for (unsigned i = 0; i < 64; i += 8) {
        // The product gathers the lowest bit of each byte into the top byte.
        const uint64_t ones = load_word(&labels[plane / 8][i]) >> plane % 8 & 0x0101010101010101;
        word |= (ones * 0x0102040810204080 >> 56) << i;
      }
      label_planes_[first / 64 * planes_ + plane] = word;
    }
  }
}

}  // namespace shardwalk

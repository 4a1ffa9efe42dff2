#include "pairs.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "random.h"
#include "walk.h"

namespace shardwalk {
namespace {

constexpr size_t kCountBytes = sizeof(uint32_t);
// A window is copied so many nodes at a time.
constexpr uint32_t kCopied = 4;

size_t sizes_offset(uint64_t pairs, unsigned width) {
  return kCountBytes + divide_up(pairs * width, 8) + kBitPadding;
}

// Where a node belongs in the grid.
struct Place {
  uint32_t cell;      // As an output, among the cells of one input range.
  uint32_t distance;  // As an input, from its range's base.
};

struct Centre {
  uint32_t position;
  uint8_t left, right;
};

class Placer {
 public:
  explicit Placer(const Grid& grid)
      : grid_(grid), reciprocal_((unsigned __int128){UINT64_MAX / grid.inputs} + 1) {
    for (size_t range = 0; range < grid.ranges(); ++range) {
      const size_t cell = grid.cell(0, range / grid.slices, 0, range % grid.slices);
      firsts_.push_back({static_cast<uint32_t>(cell), grid.input_base(range)});
    }
  }

  // Also returns the node's group as an input: its partition, and within that its range.
  std::pair<Place, uint32_t> place(Row node) const {
    size_t range = 0;
    for (size_t left = firsts_.size(); left > 1; left -= left / 2) {
      range += (grid_.bounds[range + left / 2] <= node) * (left / 2);
    }
    // Exact for any 32-bit row, and several times faster than a division.
    const auto index = static_cast<uint32_t>(reciprocal_ * node >> 64);
    const uint32_t input = node - index * grid_.inputs;
    const uint32_t output = input + grid_.inputs * (index & ((1u << grid_.output_shift) - 1));
    return {{firsts_[range].cell + output * grid_.slices, index - firsts_[range].distance},
            static_cast<uint32_t>(input * firsts_.size() + range)};
  }

 private:
  const Grid& grid_;
  unsigned __int128 reciprocal_;
  std::vector<Place> firsts_;
};

// The walks' positions, sorted by the group of their node as an input.
struct Centres {
  Centres(std::span<const Row> nodes, std::span<const uint16_t> lengths, const Grid& grid,
          uint32_t window, uint64_t key)
      : places(nodes.size() + window + kCopied),
        sorted(nodes.size()),
        starts(grid.inputs * grid.ranges() + 2) {
    const Placer placer(grid);
    std::vector<uint32_t> groups(nodes.size());
    for (size_t position = 0; position < nodes.size(); ++position) {
      std::tie(places[position], groups[position]) = placer.place(nodes[position]);
      ++starts[groups[position] + 2];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    uint32_t position = 0;
    uint64_t bits = 0;
    for (uint32_t length : lengths) {
      for (uint32_t step = 0; step < length; ++step, ++position, bits >>= 16) {
        if (position % 4 == 0) bits = random_at(key, position);
        const auto reach = static_cast<uint32_t>(1 + ((bits & 0xffff) * window >> 16));
        sorted[starts[groups[position] + 1]++] = {
            position, static_cast<uint8_t>(std::min(reach, step)),
            static_cast<uint8_t>(std::min(reach, length - 1 - step))};
      }
    }
  }

  std::span<const Centre> of(size_t first_group, size_t groups) const {
    return {sorted.data() + starts[first_group], sorted.data() + starts[first_group + groups]};
  }

  std::vector<Place> places;
  std::vector<Centre> sorted;
  std::vector<uint32_t> starts;
};

// One cell's pairs before they are packed. The input is in the low bits of each.
using Cell = std::vector<uint64_t>;

// Each side of a window is copied at its widest, and the spare entries are then overwritten. The
// widths are random, and a wrong guess at a branch costs more than the spare copies.
void fill_cells(std::span<const Centre> centres, const Place* places, const Grid& grid,
                uint32_t window, Cell* cells) {
  constexpr size_t kAhead = 16, kPairs = 512;
  Place outputs[kPairs + 2 * kWidestWindow + kCopied];
  uint32_t inputs[std::size(outputs)];
  const unsigned output_shift = grid.output_shift, input_bits = grid.input_bits;
  for (size_t i = 0; i < centres.size();) {
    size_t pairs = 0;
    for (; i < centres.size() && pairs < kPairs; ++i) {
      const Centre& coming = centres[std::min(i + kAhead, centres.size() - 1)];
      __builtin_prefetch(places + coming.position - coming.left);
      __builtin_prefetch(places + coming.position);
      __builtin_prefetch(places + coming.position + divide_up(window, kCopied) * kCopied);
      const auto [position, left, right] = centres[i];
      const uint32_t input = places[position].distance;
      const auto copy = [&](const Place* from, size_t count) {
        for (uint32_t k = 0; k < window; k += kCopied) {
          std::memcpy(outputs + pairs + k, from + k, kCopied * sizeof(Place));
          std::fill_n(inputs + pairs + k, kCopied, input);
        }
        pairs += count;
      };
      copy(places + position - left, left);
      copy(places + position + 1, right);
    }
    for (size_t k = 0; k < pairs; ++k) {
      const uint64_t output = outputs[k].distance >> output_shift;
      cells[outputs[k].cell].push_back(inputs[k] | output << input_bits);
    }
  }
}

// Appends fields of one width at a bit position, and overwrites the word after them.
void write_fields(std::span<const uint64_t> fields, unsigned width, uint8_t* bytes,
                  uint64_t position) {
  uint8_t* next = bytes + position / 8;
  unsigned filled = position % 8;
  uint64_t pending = *next & low_mask(filled);
  const auto write = [&](uint64_t bits, unsigned count) {
    pending |= bits << filled, filled += count;
    std::memcpy(next, &pending, sizeof pending);
    next += filled / 8, pending >>= filled & ~7u, filled %= 8;
  };
  if (width <= kBitsPerLoad) {
    for (uint64_t field : fields) write(field, width);
  } else {
    for (uint64_t field : fields) write(field & UINT32_MAX, 32), write(field >> 32, width - 32);
  }
}

// Everything is passed by value, so that the stores cannot make the loop read it again.
void read_fields(const uint8_t* bytes, uint64_t position, size_t count, unsigned low, unsigned high,
                 uint32_t input_base, uint32_t output_base, uint32_t* inputs, uint32_t* outputs) {
  const auto low_bits = static_cast<uint32_t>(low_mask(low));
  const auto high_bits = static_cast<uint32_t>(low_mask(high));
  const auto from = [=](uint64_t at) { return load_word(bytes + at / 8) >> at % 8; };
  const bool fits = low + high <= kBitsPerLoad;
  for (size_t i = 0; i < count; ++i, position += low + high) {
    const uint64_t pair = from(position), output = fits ? pair >> low : from(position + low);
    inputs[i] = input_base + (static_cast<uint32_t>(pair) & low_bits);
    outputs[i] = output_base + (static_cast<uint32_t>(output) & high_bits);
  }
}

std::vector<uint8_t> pack_block(const Centres& centres, const Grid& grid, uint32_t window,
                                uint32_t partition, std::vector<Cell>& cells) {
  const size_t first_group = partition * grid.ranges();
  uint64_t pairs = 0;
  for (const Centre& centre : centres.of(first_group, grid.ranges())) {
    pairs += centre.left + centre.right;
  }
  require(pairs <= UINT32_MAX, "too many pairs");
  const unsigned width = grid.input_bits + grid.output_bits;
  std::vector<uint8_t> bytes;
  // This is room for every size too, so that the bytes are never moved.
  bytes.reserve(sizes_offset(pairs, width) + grid.cells() + pairs / 128);
  bytes.resize(sizes_offset(pairs, width));
  std::memcpy(bytes.data(), &pairs, kCountBytes);
  uint64_t position = 0;
  for (size_t range = 0; range < grid.ranges(); ++range) {
    fill_cells(centres.of(first_group + range, 1), centres.places.data(), grid, window,
               cells.data());
    for (Cell& cell : cells) {
      write_fields(cell, width, bytes.data() + kCountBytes, position);
      position += cell.size() * width;
      size_t size = cell.size();
      for (; size >= 128; size >>= 7) bytes.push_back(static_cast<uint8_t>(size | 128));
      bytes.push_back(static_cast<uint8_t>(size));
      cell.clear();
    }
  }
  return bytes;
}

}  // namespace

Grid::Grid(uint32_t inputs, uint32_t output_shift, uint32_t slices, std::vector<Row> range_bounds)
    : inputs(inputs), output_shift(output_shift), slices(slices), bounds(std::move(range_bounds)) {
  constexpr size_t kMostRanges = 1 << 14, kMostCells = 1 << 28;
  require(inputs >= 1 && inputs <= 4096 && output_shift <= 4 && slices >= 1, "bad grid");
  require(bounds.size() >= 2 && ranges() % slices == 0 && bounds[0] == 0 &&
              std::ranges::is_sorted(bounds),
          "the slices do not cover the rows");
  require(ranges() <= kMostRanges && cells() * inputs <= kMostCells, "the grid is too fine");
  for (size_t range = 0; range < ranges(); ++range) {
    if (bounds[range] == bounds[range + 1]) continue;
    const uint32_t farthest = (bounds[range + 1] - 1) / inputs - input_base(range);
    input_bits = std::max(input_bits, static_cast<unsigned>(std::bit_width(farthest)));
  }
  output_bits = input_bits - std::min(input_bits, output_shift);
}

std::vector<std::vector<uint8_t>> cut_pairs(std::span<const Row> nodes,
                                            std::span<const uint16_t> lengths, const Grid& grid,
                                            uint32_t window, uint64_t key) {
  require(window >= 1 && window <= kWidestWindow, "bad window");
  require(nodes.size() <= UINT32_MAX, "too many steps");
  check_walks(nodes, lengths, grid.bounds.back());
  std::vector<std::vector<uint8_t>> blocks;
  with_fast_bits([&] {
    const Centres centres(nodes, lengths, grid, window, key);
    std::vector<Cell> cells(grid.cells() / grid.ranges());
    // A cell that has to grow is copied, which for a large one takes longer than filling it.
    const size_t mean = nodes.size() * (window + 1) / (grid.cells() * grid.inputs);
    for (Cell& cell : cells) cell.reserve(mean + mean / 8);
    for (uint32_t partition = 0; partition < grid.inputs; ++partition) {
      blocks.push_back(pack_block(centres, grid, window, partition, cells));
    }
  });
  return blocks;
}

PairBlock::PairBlock(std::span<const uint8_t> bytes, const Grid& grid)
    : input_bits_(grid.input_bits), output_bits_(grid.output_bits) {
  require(bytes.size() >= kCountBytes + grid.cells() + kBitPadding, "the pairs are cut short");
  const uint64_t pairs = load_word(bytes.data()) & UINT32_MAX;
  const size_t end = bytes.size();
  size_t at = sizes_offset(pairs, input_bits_ + output_bits_);
  starts_.resize(grid.cells() + 1);
  uint64_t total = 0;
  for (size_t cell = 0; cell < grid.cells(); ++cell) {
    for (unsigned shift = 0, more = 1; more; shift += 7, more = bytes[at++] >> 7) {
      require(at < end && shift < 32, "a cell's size is cut short");
      total += uint64_t{bytes[at] & 127u} << shift;
    }
    starts_[cell + 1] = static_cast<uint32_t>(total);
  }
  require(total == pairs && at == end, "the cells do not add up to the pairs");
  pairs_.assign(bytes.begin() + kCountBytes,
                bytes.begin() + sizes_offset(pairs, input_bits_ + output_bits_));
}

void PairBlock::read(size_t first, size_t count, uint32_t input_base, uint32_t output_base,
                     uint32_t* inputs, uint32_t* outputs) const {
  with_fast_bits([&] {
    read_fields(pairs_.data(), position(first), count, input_bits_, output_bits_, input_base,
                output_base, inputs, outputs);
  });
}

}  // namespace shardwalk

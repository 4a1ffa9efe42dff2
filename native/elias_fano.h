// A sorted list of `count` values below `universe`, in about 2 + log2(universe / count) bits each,
// that gives its i-th value in constant time. Values may repeat.
//
// Lists may come from a damaged cache. Whatever their bits, a read stays within the list and its
// padding, and gives a value below `universe`.
//
// Layout, from a byte boundary:
//   marks   the high part of every kMarkEvery-th value, 32 bits each
//   highs   for each value, its high part's rise in zeros, then a one
//   lows    for each value, its low bits
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "bits.h"
#include "types.h"

namespace shardwalk {

class EliasFano {
 public:
  EliasFano() = default;
  EliasFano(uint32_t count, uint32_t universe) : count_(count), last_(universe - 1) {
    if (count == 0) return;
    if (count < universe) {
      low_bits_ = static_cast<unsigned>(std::countl_zero(count) - std::countl_zero(universe));
      low_bits_ -= (uint64_t{count} << low_bits_) > universe;
    }
    highs_ = 32 * uint64_t{(count - 1) / kMarkEvery};
    lows_ = highs_ + count + (universe >> low_bits_);
  }

  uint64_t bytes() const { return divide_up(lows_ + uint64_t{count_} * low_bits_, 8); }

  // Fills exactly bytes() bytes, so threads may write adjacent lists.
  void encode(std::span<const uint32_t> sorted, uint8_t* list) const {
    if (count_ == 0) return;
    BitWriter writer(list);
    for (size_t i = kMarkEvery; i < count_; i += kMarkEvery) {
      writer.write(sorted[i] >> low_bits_, 32);
    }
    uint32_t high = 0;
    for (uint32_t value : sorted) {
      uint32_t rise = (value >> low_bits_) - high;
      high += rise;
      if (rise >= 32) [[unlikely]] {
        writer.write_zeros(rise);
        rise = 0;
      }
      writer.write(uint64_t{1} << rise, rise + 1);
    }
    writer.write_zeros(lows_ - highs_ - count_ - high);
    for (uint32_t value : sorted) writer.write(value & low_mask(low_bits_), low_bits_);
    writer.finish();
  }

  // A look-up comes in three stages, so that a caller can overlap the cache misses of many.
  void prefetch(const uint8_t* list, uint32_t i) const {
    __builtin_prefetch(list + (i < kMarkEvery ? highs_ / 8 : mark_offset(i)));
    __builtin_prefetch(list + low_position(i) / 8);
  }

  // Where the scan for value i starts.
  uint64_t seek(const uint8_t* list, uint32_t i) const {
    const bool marked = i >= kMarkEvery;
    const uint64_t high = load_word(list + (marked ? mark_offset(i) : 0)) & (marked ? ~0u : 0u);
    return std::min(highs_ + high + (i - i % kMarkEvery), lows_);
  }

  uint32_t read(const uint8_t* list, uint32_t i, uint64_t position) const {
    unsigned skip = i % kMarkEvery;
    uint64_t word = read_bits(list, position, kBitsPerLoad);
    for (unsigned ones; skip >= (ones = static_cast<unsigned>(std::popcount(word)));) {
      skip -= ones;
      position += kBitsPerLoad;
      if (position >= lows_) [[unlikely]]
        return 0;
      word = read_bits(list, position, kBitsPerLoad);
    }
    return join(list, i, position + select_one(word, skip));
  }

  uint32_t at(const uint8_t* list, uint32_t i) const { return read(list, i, seek(list, i)); }

  // Calls visit(index, value) on each value that is at least `least`, until that returns false.
  void scan(const uint8_t* list, uint32_t least, auto visit) const {
    if (count_ == 0) return;
    // Find the last mark whose high part is below that of `least`, then scan on from it.
    const uint32_t high = least >> low_bits_;
    uint32_t i = 0;
    for (uint32_t end = high == 0 ? 0 : (count_ - 1) / kMarkEvery * kMarkEvery; i < end;) {
      const uint32_t middle = i + ((end - i) / kMarkEvery + 1) / 2 * kMarkEvery;
      if (static_cast<uint32_t>(load_word(list + mark_offset(middle))) < high) {
        i = middle;
      } else {
        end = middle - kMarkEvery;
      }
    }
    for (uint64_t position = seek(list, i); i < count_ && position < lows_;
         position += kBitsPerLoad) {
      uint64_t word = read_bits(list, position, kBitsPerLoad);
      const auto ones = static_cast<unsigned>(std::popcount(word));
      if (position + kBitsPerLoad - highs_ - i - ones < high) {
        i += ones;
        continue;
      }
      for (; word != 0 && i < count_; word &= word - 1, ++i) {
        const uint64_t one = position + static_cast<unsigned>(std::countr_zero(word));
        if (one - highs_ - i < high) continue;
        if (const uint32_t found = join(list, i, one); found >= least && !visit(i, found)) return;
      }
    }
  }

  bool contains(const uint8_t* list, uint32_t value) const {
    bool is_found = false;
    scan(list, value, [&](uint32_t, uint32_t next) {
      is_found = next == value;
      return false;
    });
    return is_found;
  }

  void decode(const uint8_t* list, uint32_t* values) const {
    uint32_t i = 0;
    for (uint64_t position = highs_; i < count_ && position < lows_; position += kBitsPerLoad) {
      uint64_t word = read_bits(list, position, kBitsPerLoad);
      for (; word != 0 && i < count_; word &= word - 1, ++i) {
        values[i] = join(list, i, position + static_cast<unsigned>(std::countr_zero(word)));
      }
    }
    std::fill(values + i, values + count_, 0);
  }

 private:
  friend struct WideDecoder;

  static constexpr uint32_t kMarkEvery = 64;

  static uint64_t mark_offset(uint32_t i) { return 4 * (uint64_t{i / kMarkEvery} - 1); }
  uint64_t low_position(uint32_t i) const { return lows_ + uint64_t{i} * low_bits_; }

  uint32_t join(const uint8_t* list, uint32_t i, uint64_t position_of_one) const {
    const uint64_t high = position_of_one - highs_ - i;
    const uint64_t low = read_bits(list, low_position(i), low_bits_);
    return std::min(static_cast<uint32_t>(high << low_bits_ | low), last_);
  }

  uint32_t count_ = 0, last_ = 0;
  unsigned low_bits_ = 0;
  uint64_t highs_ = 0;
  uint64_t lows_ = 0;
};

}  // namespace shardwalk

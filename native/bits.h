// Unaligned access to little-endian bit strings.
// A string must be followed by kBitPadding readable bytes.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace shardwalk {

static_assert(std::endian::native == std::endian::little);

inline constexpr size_t kBitPadding = 8;
// An unaligned 64-bit load always holds this many bits from the wanted position on.
inline constexpr unsigned kBitsPerLoad = 56;

constexpr uint64_t low_mask(unsigned width) { return (uint64_t{1} << width) - 1; }

inline uint64_t load_word(const void* bytes) {
  uint64_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

inline uint64_t read_bits(const uint8_t* bytes, uint64_t position, unsigned width) {
  return (load_word(bytes + position / 8) >> (position % 8)) & low_mask(width);
}

#ifdef __x86_64__
[[gnu::flatten, gnu::target("bmi,bmi2,lzcnt")]] void with_bmi2(const auto& work) { work(); }
#endif

// Runs a copy of `work` compiled for BMI2 if the CPU has it, where shifts and masks cost far less.
void with_fast_bits(const auto& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("bmi2")) return with_bmi2(work);
#endif
  work();
}

// Appends fields of up to 32 bits, and touches no byte beyond the last one it fills.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* bytes) : next_(bytes) {}

  void write(uint64_t value, unsigned width) {
    pending_ |= value << filled_;
    filled_ += width;
    if (filled_ >= 32) {
      std::memcpy(next_, &pending_, 4);
      next_ += 4;
      pending_ >>= 32;
      filled_ -= 32;
    }
  }

  void write_zeros(uint64_t count) {
    for (; count > 32; count -= 32) write(0, 32);
    write(0, static_cast<unsigned>(count));
  }

  void finish() { std::memcpy(next_, &pending_, (filled_ + 7) / 8); }

 private:
  uint8_t* next_;
  uint64_t pending_ = 0;
  unsigned filled_ = 0;
};

}  // namespace shardwalk

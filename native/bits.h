// Unaligned access to little-endian bit strings.
// A string must be followed by kBitPadding readable bytes.
#pragma once

#include <array>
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

// Sets the top bit of the word's lowest byte that equals `mark`, and no bit below it.
inline uint64_t find_byte(uint64_t word, char mark) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  const uint64_t differences = word ^ (kOnes * static_cast<uint8_t>(mark));
  return (differences - kOnes) & ~differences & (kOnes << 7);
}

inline uint64_t read_bits(const uint8_t* bytes, uint64_t position, unsigned width) {
  return (load_word(bytes + position / 8) >> (position % 8)) & low_mask(width);
}

#ifdef __x86_64__
// Zen 1 and 2 have the instruction, but take hundreds of cycles over it.
inline const bool kDepositsFast =
    (__builtin_cpu_init(), __builtin_cpu_supports("bmi2") && !__builtin_cpu_is("amdfam17h"));

// Spreads the low bits of `bits` over the ones of `mask`. It needs BMI2.
inline uint64_t deposit(uint64_t bits, uint64_t mask) {
  asm volatile("pdep %1, %0, %0" : "+r"(bits) : "r"(mask));
  return bits;
}

[[gnu::flatten, gnu::target("bmi,bmi2,lzcnt")]] void with_bmi2(const auto& work) { work(); }
#endif

// Runs a copy of `work` compiled for BMI2 if the CPU has it, where shifts and masks cost far less.
void with_fast_bits(const auto& work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("bmi2")) return with_bmi2(work);
#endif
  work();
}

inline constexpr auto kSelectInByte = [] {
  std::array<std::array<uint8_t, 8>, 256> table{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    unsigned rank = 0;
    for (uint8_t bit = 0; bit < 8; ++bit) {
      if (byte >> bit & 1) table[byte][rank++] = bit;
    }
  }
  return table;
}();

inline unsigned select_by_table(uint64_t word, unsigned rank) {
  constexpr uint64_t kEachByte = 0x0101010101010101, kTopOfEachByte = kEachByte << 7;
  uint64_t sums = word - ((word >> 1) & 0x5555555555555555);
  sums = (sums & 0x3333333333333333) + ((sums >> 2) & 0x3333333333333333);
  sums = ((sums + (sums >> 4)) & 0x0f0f0f0f0f0f0f0f) * kEachByte;
  const uint64_t passed = ((rank * kEachByte | kTopOfEachByte) - sums) & kTopOfEachByte;
  const unsigned shift = 8 * static_cast<unsigned>(std::popcount(passed));
  return shift + kSelectInByte[(word >> shift) & 0xff][rank - ((sums << 8) >> shift & 0xff)];
}

// The position of the one that has `rank` ones below it.
inline unsigned select_one(uint64_t word, unsigned rank) {
#ifdef __x86_64__
  if (kDepositsFast)
    return static_cast<unsigned>(std::countr_zero(deposit(uint64_t{1} << rank, word)));
#endif
  return select_by_table(word, rank);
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

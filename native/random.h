// Counter-based random numbers: a value depends on its key alone, never on threads or shards.
#pragma once

#include <cstdint>

namespace shardwalk {

inline constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// The SplitMix64 finaliser. Node numbering depends on it, so it is part of the stored formats.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// The `counter`-th number of the stream `key`. The result can key a further stream.
constexpr uint64_t random_at(uint64_t key, uint64_t counter) {
  return mix(key + (counter + 1) * kGolden);
}

// Maps random bits onto [0, bound), using mostly the high ones.
constexpr uint64_t below(uint64_t bits, uint64_t bound) {
  return static_cast<uint64_t>((static_cast<unsigned __int128>(bits) * bound) >> 64);
}

// Maps the low 24 bits onto [0, 1), so one number can serve `below` too.
constexpr float fraction(uint64_t bits) { return static_cast<float>(bits & 0xffffff) * 0x1p-24f; }

}  // namespace shardwalk

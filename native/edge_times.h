// Reduces each edge's time to two bytes, which say how recent it is and nothing of the clock.
#pragma once

#include <array>
#include <atomic>
#include <cmath>
#include <limits>
#include <mutex>
#include <span>
#include <vector>

#include "types.h"

namespace shardwalk {

// The high byte is the edge's age: 255 times the square root of the share of the relation's edges
// that are later. The low byte counts the source's other destinations whose last time is later than
// this destination's, up to 255.
using Recency = uint16_t;

// An edge with no time is older than any other.
inline constexpr double kNoTime = -std::numeric_limits<double>::infinity();

// An edge's age is the number of these times that it is before. They do not increase.
using AgeLimits = std::array<double, 255>;

// Keeps the times of the edges with the smallest hashes. The sample therefore depends on the set of
// edges alone, and not on their order or on the threads.
class TimeSample {
 public:
  struct Entry {
    uint64_t hash;  // Of the edge with its time.
    double time;
  };

  // An entry with a larger hash would not be kept.
  uint64_t limit() const { return limit_; }
  // Safe to call from many threads. Samples merge by adding the entries of one to another.
  void add(std::span<const Entry> entries);

  // The rest is for after the last add().
  const std::vector<Entry>& entries() { return trim(), entries_; }
  AgeLimits age_limits();

 private:
  static constexpr size_t kSize = 1 << 16;

  void trim();

  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<uint64_t> limit_ = UINT64_MAX;
};

// Holds the scratch space of one thread.
class RecencyEncoder {
 public:
  explicit RecencyEncoder(const AgeLimits& limits) : limits_(limits) {}

  // Encodes one source's edges, which are sorted by destination.
  void encode(std::span<const uint32_t> neighbours, std::span<const double> times, Recency* out);

 private:
  // The source's last time with one destination.
  struct Visit {
    double time;
    uint32_t last_edge;
  };

  const AgeLimits& limits_;
  std::vector<Visit> visits_, spread_;
  std::vector<uint32_t> ends_;
};

}  // namespace shardwalk

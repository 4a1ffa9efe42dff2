// Reduces each edge's time to two bytes, which say how recent it is and nothing of the clock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>
#include <mutex>
#include <span>
#include <utility>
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
  using Entry = std::pair<uint64_t, double>;  // An edge's hash and its time.

  bool wants(uint64_t hash) const { return hash <= limit_.load(std::memory_order_relaxed); }

  // Safe to call from many threads.
  void add(std::span<const Entry> entries) {
    const std::lock_guard lock(mutex_);
    entries_.insert(entries_.end(), entries.begin(), entries.end());
    if (entries_.size() < 2 * kSize) return;
    std::ranges::nth_element(entries_, entries_.begin() + kSize - 1);
    entries_.resize(kSize);
    limit_ = entries_.back().first;
  }

  // For after the last add().
  AgeLimits age_limits() const {
    std::vector<Entry> kept = entries_;
    std::ranges::sort(kept);
    kept.resize(std::min(kept.size(), kSize));
    std::ranges::sort(kept, std::greater{}, &Entry::second);
    AgeLimits limits;
    limits.fill(kNoTime);
    for (size_t age = 1; age <= limits.size() && !kept.empty(); ++age) {
      // An age is rounded to the nearest, so it starts half a step early.
      const size_t later = divide_up((2 * age - 1) * (2 * age - 1) * kept.size(), 510 * 510);
      limits[age - 1] = kept[later - 1].second;
    }
    return limits;
  }

 private:
  static constexpr size_t kSize = 1 << 16;

  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<uint64_t> limit_ = UINT64_MAX;
};

// Encodes one source's edges, which are sorted by destination. `latest` is scratch.
inline void encode_recency(std::span<const uint32_t> neighbours, std::span<const double> times,
                           const AgeLimits& limits, Recency* out, std::vector<double>& latest) {
  const auto for_each_destination = [&](auto visit) {
    for (size_t begin = 0, end; begin < neighbours.size(); begin = end) {
      double last = times[begin];
      for (end = begin + 1; end < neighbours.size() && neighbours[end] == neighbours[begin];
           ++end) {
        last = std::max(last, times[end]);
      }
      visit(begin, end, last);
    }
  };
  // This binary search does not branch on the times, which a processor could not predict.
  const auto count_later = [](std::span<const double> descending, double time) -> size_t {
    if (time == kNoTime) return 255;
    size_t first = 0;
    for (size_t left = descending.size(); left > 1; left -= left / 2) {
      first += left / 2 * (descending[first + left / 2 - 1] > time);
    }
    return first + (descending[first] > time);
  };
  latest.clear();
  for_each_destination([&](size_t, size_t, double last) { latest.push_back(last); });
  if (latest.size() > 255) {
    std::ranges::nth_element(latest, latest.begin() + 255, std::greater{});
    latest.resize(255);
  }
  std::ranges::sort(latest, std::greater{});
  for_each_destination([&](size_t begin, size_t end, double last) {
    const size_t later = count_later(latest, last);
    for (size_t i = begin; i < end; ++i) {
      out[i] = static_cast<Recency>(count_later(limits, times[i]) << 8 | later);
    }
  });
}

}  // namespace shardwalk

#include "edge_times.h"

#include <algorithm>
#include <functional>

#include "spread_sort.h"

namespace shardwalk {
namespace {

constexpr size_t kMostLater = 255;

}  // namespace

void TimeSample::add(std::span<const Entry> entries) {
  const std::lock_guard lock(mutex_);
  entries_.insert(entries_.end(), entries.begin(), entries.end());
  if (entries_.size() >= 2 * kSize) trim();
}

void TimeSample::trim() {
  if (entries_.size() <= kSize) return;
  std::ranges::nth_element(entries_, entries_.begin() + kSize - 1, {}, &Entry::hash);
  entries_.resize(kSize);
  limit_ = entries_.back().hash;
}

AgeLimits TimeSample::age_limits() {
  std::vector<Entry> kept = entries();
  std::ranges::sort(kept, std::greater{}, &Entry::time);
  AgeLimits limits;
  limits.fill(kNoTime);
  for (size_t age = 1; age <= limits.size() && !kept.empty(); ++age) {
    // An age is rounded to the nearest, so it starts half a step early.
    const size_t later = divide_up((2 * age - 1) * (2 * age - 1) * kept.size(), 510 * 510);
    limits[age - 1] = kept[later - 1].time;
  }
  return limits;
}

void RecencyEncoder::encode(std::span<const uint32_t> neighbours, std::span<const double> times,
                            Recency* out) {
  const size_t count = times.size();
  // These binary searches advance side by side and without branches, so their loads overlap.
  constexpr size_t kGroup = 8;
  for (size_t first = 0; first < count; first += kGroup) {
    double time[kGroup];
    size_t age[kGroup] = {};
    for (size_t i = 0; i < kGroup; ++i) time[i] = times[std::min(first + i, count - 1)];
    for (size_t step = 128; step > 0; step /= 2) {
      for (size_t i = 0; i < kGroup; ++i) age[i] += step * (limits_[age[i] + step - 1] > time[i]);
    }
    for (size_t i = 0; i < std::min(kGroup, count - first); ++i) {
      const size_t byte = time[i] == kNoTime ? limits_.size() : age[i];
      out[first + i] = static_cast<Recency>(byte << 8 | kMostLater);
    }
  }

  visits_.resize(count);
  size_t pairs = 0;
  double last = kNoTime;
  for (size_t i = 0; i < count; ++i) {
    const bool ends_pair = i + 1 == count || neighbours[i + 1] != neighbours[i];
    last = std::max(last, times[i]);
    visits_[pairs] = {last, static_cast<uint32_t>(i)};
    pairs += ends_pair && last != kNoTime;
    last = ends_pair ? kNoTime : last;
  }
  visits_.resize(pairs);
  const auto latest_first = [](const Visit& visit) { return -visit.time; };
  sort_by_spreading(std::span(visits_), spread_, ends_, latest_first, kMostLater);
  for (size_t rank = 0, later = 0; rank < visits_.size(); ++rank) {
    if (visits_[rank].time != visits_[later].time) later = rank;
    if (later >= kMostLater) break;
    size_t edge = visits_[rank].last_edge;
    do {
      out[edge] = static_cast<Recency>((out[edge] & 0xff00) | later);
    } while (edge-- > 0 && neighbours[edge] == neighbours[edge + 1]);
  }
}

}  // namespace shardwalk

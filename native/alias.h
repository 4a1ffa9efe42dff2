// Walker's alias method: an exact weighted draw in constant time.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "random.h"

namespace shardwalk {

struct AliasSlot {
  float keep;      // The chance that a draw landing here stays.
  uint32_t other;  // Where it goes otherwise.
};

// Slots may come from a damaged cache, so `other` is not trusted.
inline uint32_t resolve(std::span<const AliasSlot> slots, uint32_t index, uint64_t bits) {
  const AliasSlot& slot = slots[index];
  return fraction(bits) < slot.keep || slot.other >= slots.size() ? index : slot.other;
}

struct AliasScratch {
  std::vector<double> scaled;
  std::vector<uint32_t> heavies;
};

// Returns the total weight. None may be negative, and at least one must be positive.
inline double build_alias(std::span<const float> weights, AliasSlot* slots, AliasScratch& scratch) {
  auto& [scaled, heavies] = scratch;
  const auto count = static_cast<uint32_t>(weights.size());
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0), scale = count / total;
  if (scaled.size() < count) scaled.resize(count);
  if (heavies.size() <= count) heavies.resize(count + size_t{1});
  uint32_t* heavy = heavies.data();
  for (uint32_t i = 0; i < count; ++i) {
    scaled[i] = weights[i] * scale;
    slots[i] = {1.0f, i};
    *heavy = i;
    heavy += !(scaled[i] < 1);
  }
  *heavy = count;
  heavy = heavies.data();
  for (uint32_t sweep = 0; sweep < count; ++sweep) {
    // A donor that turns light behind the sweep is settled at once; one ahead of it waits.
    for (uint32_t light = sweep; light <= sweep && *heavy < count && scaled[light] < 1;) {
      slots[light] = {static_cast<float>(scaled[light]), *heavy};
      scaled[*heavy] -= 1 - scaled[light];
      light = *heavy;
      heavy += scaled[light] < 1;
    }
  }
  return total;
}

// Recovers each index's chance of being drawn, so the weights need not be stored as well.
inline void alias_chances(std::span<const AliasSlot> slots, float* chances) {
  const float per_slot = 1.0f / static_cast<float>(slots.size());
  std::vector<double> sums(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    sums[i] += slots[i].keep;
    sums[slots[i].other < slots.size() ? slots[i].other : i] += 1.0 - slots[i].keep;
  }
  for (size_t i = 0; i < slots.size(); ++i) chances[i] = static_cast<float>(sums[i]) * per_slot;
}

}  // namespace shardwalk

// Sorts items by a number, with far fewer mispredicted branches than a sort by comparisons has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace shardwalk {

// Spreads the items over equal stretches of the keys' range, which leaves little to compare.
// Only the first `wanted` items, and those that tie with them, are sure to be in place.
// `spread` and `ends` are scratch.
template <typename Item>
void sort_by_spreading(std::span<Item> items, std::vector<Item>& spread,
                       std::vector<uint32_t>& ends, auto key, size_t wanted = SIZE_MAX) {
  constexpr size_t kFew = 16;
  if (items.size() < 2) return;
  auto least = key(items[0]), most = least;
  for (const Item& item : items) {
    least = std::min(least, key(item));
    most = std::max(most, key(item));
  }
  if (least == most) return;
  const size_t buckets = std::min<size_t>(2 * items.size(), 4 * std::min<size_t>(wanted, 1 << 16));
  const double scale = static_cast<double>(buckets - 1) / static_cast<double>(most - least);
  if (!(scale > 0 && std::isfinite(scale))) return void(std::ranges::sort(items, {}, key));
  const auto bucket = [&](const Item& item) {
    return static_cast<int>(static_cast<double>(key(item) - least) * scale);
  };
  ends.assign(buckets, 0);
  for (const Item& item : items) ++ends[bucket(item)];
  const uint32_t fullest = std::ranges::max(ends);
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0u);
  spread.resize(items.size());
  for (const Item& item : items) spread[ends[bucket(item)]++] = item;

  const size_t count =
      items.size() > wanted ? *std::ranges::lower_bound(ends, wanted) : items.size();
  for (size_t i = 0, begin = 0; fullest > kFew && begin < count; begin = ends[i++]) {
    if (ends[i] - begin > kFew) std::ranges::sort(&spread[begin], spread.data() + ends[i], {}, key);
  }
  for (size_t i = 0; i < count; ++i) {
    size_t place = i;
    for (; place > 0 && key(spread[i]) < key(items[place - 1]); --place) {
      items[place] = items[place - 1];
    }
    items[place] = spread[i];
  }
  std::copy(spread.begin() + static_cast<ptrdiff_t>(count), spread.end(), items.data() + count);
}

}  // namespace shardwalk

#include "node_features.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace shardwalk {
namespace {

std::string_view take_until(std::string_view& text, std::string_view marks) {
  const std::string_view piece = text.substr(0, text.find_first_of(marks));
  text.remove_prefix(std::min(text.size(), piece.size() + 1));
  return piece;
}

std::string_view without(std::string_view text, std::string_view blanks) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(blanks)));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

bool add_numbers(std::string_view text, std::vector<float>& dense) {
  while (!text.empty()) {
    const std::string_view word = take_until(text, " ");
    if (word.empty()) continue;
    double number = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error != std::errc{} || end != word.data() + word.size() || !(std::abs(number) < 1e38)) {
      return false;
    }
    dense.push_back(static_cast<float>(number));
  }
  return true;
}

}  // namespace

FeatureRows read_features(std::span<const Id> texts, std::span<const std::string> slots,
                          bool wants_dense, IdTable& vocabulary) {
  FeatureRows rows;
  rows.by_slot.resize(slots.size());
  std::vector<Id> values;
  std::string text;
  Unescaped spelt;
  for (size_t node = 0; node < texts.size() && !rows.bad; ++node) {
    text.clear();
    texts[node].append_to(text);
    const size_t values_before = values.size(), dense_before = rows.dense.size();
    for (std::string_view rest = text; !rest.empty();) {
      const std::string_view whole = without(take_until(rest, "\t,"), " []");
      std::string_view item = whole;
      if (item == "s" || item == "f" || item == "\\N") continue;
      if (item.starts_with("s ") || item.starts_with("f ")) item = without(item.substr(2), " [");
      if (const size_t colon = item.find(':'); colon != item.npos) {
        const auto slot = std::ranges::find(slots, without(item.substr(0, colon), " "));
        const std::string_view value = without(item.substr(colon + 1), " ");
        if (slot == slots.end() || value.empty()) continue;
        ++rows.by_slot[static_cast<size_t>(slot - slots.begin())];
        values.push_back(Id::of(spelt.emplace_back(*slot).append(":").append(value)));
      } else if (!add_numbers(item, rows.dense) && !rows.bad) {
        rows.bad = {node, std::string(whole)};
      }
    }
    if (!wants_dense) rows.dense.clear();
    rows.counts.push_back(static_cast<uint32_t>(values.size() - values_before));
    rows.widths.push_back(static_cast<uint32_t>(rows.dense.size() - dense_before));
  }
  rows.values.resize(values.size());
  vocabulary.intern(values, rows.values.data());
  return rows;
}

}  // namespace shardwalk

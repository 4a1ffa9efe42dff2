#include "ids.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>
#include <tuple>

namespace shardwalk {
namespace {

uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size();
  for (size_t i = 0; i < text.size(); i += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text.data() + i, std::min<size_t>(8, text.size() - i));
    hash = mix(hash + kGolden) ^ word;
  }
  return mix(hash);
}

std::string_view text_of(const Id& id) { return {id.text, id.length}; }

size_t length_of(const Id& id) {
  if (id.kind == Id::kText) return id.length;
  char digits[20];
  const char* end = std::to_chars(digits, std::end(digits), id.key).ptr;
  return static_cast<size_t>(end - digits) + (id.kind == Id::kNegative);
}

std::vector<Id> parse_all(IdListView list) {
  std::vector<Id> ids(list.size());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = Id::of(list[i]);
  return ids;
}

}  // namespace

Id Id::of(std::string_view text) {
  const bool negative = text.starts_with('-');
  const std::string_view digits = text.substr(negative);
  if (text == "0") return {};
  if (!digits.empty() && digits[0] != '0') {
    uint64_t magnitude = 0;
    const char* last = digits.data() + digits.size();
    const auto [end, error] = std::from_chars(digits.data(), last, magnitude);
    if (error == std::errc{} && end == last) {
      return {magnitude, nullptr, 0, negative ? kNegative : kUnsigned};
    }
  }
  return {hash_text(text), text.data(), static_cast<uint32_t>(text.size()), kText};
}

void Id::append_to(std::string& out) const {
  if (kind == kText) {
    out.append(text, length);
    return;
  }
  if (kind == kNegative) out.push_back('-');
  char digits[20];
  out.append(digits, std::to_chars(digits, std::end(digits), key).ptr);
}

Id IdTable::id_in(const Slot& slot) const {
  if (slot.kind != Id::kText) return {slot.key, nullptr, 0, slot.kind};
  const uint64_t begin = texts_.offsets[slot.number], end = texts_.offsets[slot.number + 1];
  return {slot.key, texts_.text.data() + begin, static_cast<uint32_t>(end - begin), Id::kText};
}

// The slot that holds the id, or the free one where it belongs.
inline size_t IdTable::probe(const Id& id, size_t position) const {
  for (;; position = position + 1 == slots_.size() ? 0 : position + 1) {
    const Slot& slot = slots_[position];
    if (slot.number == kNoRow) return position;
    if (slot.key == id.key && slot.kind == id.kind &&
        (id.kind != Id::kText || text_of(id_in(slot)) == text_of(id))) {
      return position;
    }
  }
}

void IdTable::grow() {
  LargeVector<Slot> old(slots_.size() * 3 / 2);
  old.swap(slots_);
  for (const Slot& slot : old) {
    if (slot.number == kNoRow) continue;
    const Id id = id_in(slot);
    slots_[probe(id, home(id))] = slot;
  }
}

void IdTable::find(std::span<const Id> ids, uint32_t* numbers) const {
  constexpr size_t kAhead = 32;
  const std::shared_lock lock(mutex_);
  size_t homes[kAhead];
  for (size_t i = 0; i < ids.size() + kAhead; ++i) {
    size_t& position = homes[i % kAhead];
    if (i >= kAhead) numbers[i - kAhead] = slots_[probe(ids[i - kAhead], position)].number;
    if (i < ids.size()) {
      position = home(ids[i]);
      __builtin_prefetch(&slots_[position]);
      __builtin_prefetch(&slots_[position] + 1);
    }
  }
}

void IdTable::intern(std::span<const Id> ids, uint32_t* numbers) {
  // Most ids are known already, and threads look those up side by side.
  find(ids, numbers);
  if (std::find(numbers, numbers + ids.size(), kNoRow) == numbers + ids.size()) return;
  const std::unique_lock lock(mutex_);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (numbers[i] != kNoRow) continue;
    if (2 * size_ >= slots_.size()) grow();
    const Id& id = ids[i];
    Slot& slot = slots_[probe(id, home(id))];
    if (slot.number == kNoRow) {
      if (size_ == kNoRow) throw std::overflow_error("more than 2^32 - 1 nodes of one type");
      if (id.kind == Id::kText) {
        texts_.offsets.resize(size_ + 1, texts_.text.size());
        texts_.text.append(text_of(id));
        texts_.offsets.push_back(texts_.text.size());
        ++text_ids_;
      }
      id_bytes_ += length_of(id);
      slot = {id.key, static_cast<uint32_t>(size_++), id.kind};
    }
    numbers[i] = slot.number;
  }
}

Numbering IdTable::number(std::span<const bool> keep, uint32_t shard_count) const {
  const std::shared_lock lock(mutex_);
  require(keep.size() == size_ && shard_count > 0, "one flag for each id is needed");
  Numbering result{LargeVector<Row>(size_, kNoRow), std::vector<Row>(shard_count + 1), {}};
  const auto for_each_kept = [&](auto&& visit) {
    for (const Slot& slot : slots_) {
      if (slot.number != kNoRow && keep[slot.number]) {
        visit(slot, below(id_in(slot).hash(), shard_count));
      }
    }
  };
  std::vector<Row>& starts = result.shard_starts;
  for_each_kept([&](const Slot&, size_t shard) { ++starts[shard + 1]; });
  for (size_t shard = 0; shard < shard_count; ++shard) starts[shard + 1] += starts[shard];

  LargeVector<Slot> ordered(starts.back());
  std::vector<Row> cursors = starts;
  for_each_kept([&](const Slot& slot, size_t shard) { ordered[cursors[shard]++] = slot; });
  const auto by_id = [&](const Slot& a, const Slot& b) {
    if (a.kind == Id::kText && b.kind == Id::kText) return text_of(id_in(a)) < text_of(id_in(b));
    return std::tie(a.kind, a.key) < std::tie(b.kind, b.key);
  };
  for (size_t shard = 0; shard < shard_count; ++shard) {
    std::sort(ordered.begin() + starts[shard], ordered.begin() + starts[shard + 1], by_id);
  }

  result.ids.text.reserve(id_bytes_);
  result.ids.offsets.reserve(ordered.size() + 1);
  for (Row row = 0; row < ordered.size(); ++row) {
    result.row_of[ordered[row].number] = row;
    id_in(ordered[row]).append_to(result.ids.text);
    result.ids.offsets.push_back(result.ids.text.size());
  }
  return result;
}

std::vector<uint32_t> IdTable::intern(IdListView ids) {
  std::vector<uint32_t> numbers(ids.size());
  intern(parse_all(ids), numbers.data());
  return numbers;
}

std::vector<uint32_t> IdTable::find(IdListView ids) const {
  std::vector<uint32_t> numbers(ids.size());
  find(parse_all(ids), numbers.data());
  return numbers;
}

IdList spell(std::span<const Id> ids) {
  IdList spelt;
  spelt.offsets.reserve(ids.size() + 1);
  for (const Id& id : ids) {
    id.append_to(spelt.text);
    spelt.offsets.push_back(spelt.text.size());
  }
  return spelt;
}

IdList take_ids(IdListView ids, std::span<const uint32_t> positions) {
  IdList taken;
  taken.offsets.reserve(positions.size() + 1);
  for (uint32_t position : positions) {
    require(position < ids.size(), "no such id");
    taken.text.append(ids[position]);
    taken.offsets.push_back(taken.text.size());
  }
  return taken;
}

}  // namespace shardwalk

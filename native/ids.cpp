#include "ids.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <mutex>
#include <numeric>
#include <tuple>

#include "bits.h"
#include "spread_sort.h"

namespace shardwalk {
namespace {

// Look-ups are announced to the cache this many ids ahead.
constexpr size_t kAhead = 32;
constexpr size_t kGroup = 2048;
// An array by key is kept only while it has at most this many entries for each id.
constexpr uint64_t kMostKeysForAnId = 4;

// Returns a bit for each of the first `count` keys that equals `key`.
template <size_t kSlots>
unsigned equal_keys(const uint64_t (&keys)[kSlots], unsigned count, uint64_t key) {
  unsigned same = 0;
  for (size_t i = kSlots; i-- > 0;) same = 2 * same + (keys[i] == key);
  return same & ((1u << count) - 1);
}

uint64_t hash_text(std::string_view text) {
  uint64_t hash = text.size();
  for (size_t i = 0; i < text.size(); i += 8) {
    uint64_t word = 0;
    if (const size_t left = text.size() - i; left >= 8) {
      word = load_word(&text[i]);
    } else if (i > 0) {
      word = load_word(&text[text.size() - 8]) >> (64 - 8 * left);
    } else {
      for (size_t at = left; at-- > 0;) word = word << 8 | static_cast<uint8_t>(text[at]);
    }
    hash = mix(hash + kGolden) ^ word;
  }
  return mix(hash);
}

std::string_view text_of(const Id& id) { return {id.text, id.length}; }

size_t length_of(const Id& id) {
  if (id.kind == Id::kText) return id.length;
  static constexpr auto kPowers = [] {
    std::array<uint64_t, 20> powers{1};
    for (size_t i = 1; i < powers.size(); ++i) powers[i] = 10 * powers[i - 1];
    return powers;
  }();
  // 1233 / 4096 is just below the logarithm of 2.
  const auto least = static_cast<size_t>(std::bit_width(id.key)) * 1233 >> 12;
  return least + ((id.key | 1) >= kPowers[least]) + (id.kind == Id::kNegative);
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
  if (!digits.empty() && digits[0] > '0' && digits[0] <= '9') {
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

// It does not use Id::hash(), because all of a table's ids may be in one virtual shard.
inline size_t IdTable::home(uint64_t key) const {
  const auto product = static_cast<unsigned __int128>(key ^ 0x243f6a8885a308d3) * kGolden;
  const uint64_t folded = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  return below(folded * 0xbf58476d1ce4e5b9, buckets_.size());
}

inline uint32_t IdTable::probe(const Id& id, size_t& bucket) const {
  for (;; bucket = bucket + 1 == buckets_.size() ? 0 : bucket + 1) {
    const Bucket& slots = buckets_[bucket];
    for (unsigned same = equal_keys(slots.keys, slots.count, id.key); same; same &= same - 1) {
      const Slot slot = slots[static_cast<unsigned>(std::countr_zero(same))];
      if (slot.kind == id.kind && (id.kind != Id::kText || text_of(id_in(slot)) == text_of(id))) {
        return slot.number;
      }
    }
    if (slots.count < Bucket::kSlots) return kNoRow;
  }
}

void IdTable::for_each_group(auto visit) const {
  constexpr size_t kBuckets = 64;
  for (size_t first = 0; first < buckets_.size(); first += kBuckets) {
    Slot slots[kBuckets * Bucket::kSlots];
    size_t count = 0;
    for (size_t at = first; at < std::min(first + kBuckets, buckets_.size()); ++at) {
      for (unsigned i = 0; i < Bucket::kSlots; ++i) slots[count + i] = buckets_[at][i];
      count += buckets_[at].count;
    }
    visit(std::span<const Slot>(slots, count));
  }
}

void IdTable::grow() {
  IdTable old;
  old.buckets_.swap(buckets_);
  by_key_ = LargeVector<uint32_t>();
  buckets_ = LargeVector<Bucket>(old.buckets_.size() * 2);
  const uint64_t small = kMostKeysForAnId * size_;
  uint64_t smalls = 0, largest = 0;
  old.for_each_group([&](std::span<const Slot> slots) {
    for (const Slot& slot : slots) {
      size_t bucket = home(slot.key);
      while (buckets_[bucket].count == Bucket::kSlots) bucket = (bucket + 1) % buckets_.size();
      buckets_[bucket].add(slot);
      smalls += slot.key < small;
      largest = std::max(largest, slot.key < small ? slot.key : 0);
    }
  });
  if (2 * smalls < size_) return;
  old.buckets_ = LargeVector<Bucket>();
  // Ids that rise through the file get room until the next growth.
  by_key_.resize(std::max(largest + largest / 16, 2 * size_), kNoRow);
  for_each_group([&](std::span<const Slot> slots) {
    for (const auto& [key, number, kind] : slots) {
      if (key < by_key_.size() && kind == Id::kUnsigned) by_key_[key] = number;
    }
  });
}

void IdTable::find(std::span<const Id> all, uint32_t* all_numbers) const {
  for (size_t first = 0; first < all.size(); first += kGroup) {
    // A thread that has new ids to add then waits for one group, and not for a whole batch.
    const std::shared_lock lock(mutex_);
    const std::span<const uint32_t> by_key = by_key_;
    const auto ids = all.subspan(first, std::min(kGroup, all.size() - first));
    uint32_t* const numbers = all_numbers + first;
    uint16_t wanted[kGroup];
    size_t count = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!by_key.empty() && i + kAhead < ids.size()) {
        __builtin_prefetch(&by_key[std::min<uint64_t>(ids[i + kAhead].key, by_key.size() - 1)]);
      }
      if (ids[i].key < by_key.size() && ids[i].kind == Id::kUnsigned) {
        numbers[i] = by_key[ids[i].key];
      } else {
        wanted[count++] = static_cast<uint16_t>(i);
      }
    }
    find_in_buckets(ids.data(), {wanted, count}, numbers);
  }
}

// Each step has a loop to itself and announces its loads, so that many cache misses overlap.
void IdTable::find_in_buckets(const Id* ids, std::span<const uint16_t> wanted,
                              uint32_t* numbers) const {
  const Bucket* const buckets = buckets_.data();
  size_t homes[kGroup];
  uint16_t others[kGroup];
  size_t count = 0;
  for (size_t n = 0; n < wanted.size() + kAhead; ++n) {
    if (n < wanted.size())
      __builtin_prefetch(buckets + (homes[wanted[n]] = home(ids[wanted[n]].key)));
    if (n < kAhead) continue;
    const uint16_t i = wanted[n - kAhead];
    const Bucket& bucket = buckets[homes[i]];
    const unsigned same = equal_keys(bucket.keys, bucket.count, ids[i].key);
    const Slot slot =
        bucket[static_cast<unsigned>(std::countr_zero(same | 1u << (Bucket::kSlots - 1)))];
    const bool is_found = (same != 0) & (slot.kind == ids[i].kind);
    numbers[i] = slot.number | (uint32_t{is_found} - 1);
    others[count] = i;
    count += (!is_found) & ((same != 0) | (bucket.count == Bucket::kSlots));
  }
  for (uint16_t i : std::span(others, count)) __builtin_prefetch(buckets + homes[i] + 1);
  if (text_ids_ > 0) {
    // Two texts may share a key, so a number that was found by its key alone may be wrong.
    const std::span<const uint64_t> offsets = texts_.offsets;
    const auto text_at = [&](size_t n) {
      return n < wanted.size() && numbers[wanted[n]] < offsets.size() - 1
                 ? &offsets[numbers[wanted[n]]]
                 : nullptr;
    };
    for (size_t n = 0; n < wanted.size(); ++n) {
      if (const uint64_t* far = text_at(n + 2 * kAhead)) __builtin_prefetch(far);
      if (const uint64_t* near = text_at(n + kAhead)) __builtin_prefetch(&texts_.text[*near]);
      const uint16_t i = wanted[n];
      if (ids[i].kind != Id::kText || numbers[i] == kNoRow) continue;
      if (text_of(id_in({0, numbers[i], Id::kText})) != text_of(ids[i])) others[count++] = i;
    }
  }
  for (uint16_t i : std::span(others, count)) numbers[i] = probe(ids[i], homes[i]);
}

void IdTable::intern(std::span<const Id> ids, uint32_t* numbers) {
  // Most ids are known already, and threads look those up side by side.
  find(ids, numbers);
  std::vector<size_t> missed;
  for (size_t first = 0; first < ids.size(); first += 16) {
    const std::span some(numbers + first, std::min<size_t>(16, ids.size() - first));
    if (std::ranges::count(some, kNoRow) == 0) continue;
    size_t count = missed.size();
    missed.resize(count + some.size());
    for (size_t i = 0; i < some.size(); ++i) {
      missed[count] = first + i;
      count += some[i] == kNoRow;
    }
    missed.resize(count);
  }
  if (missed.empty()) return;
  const std::unique_lock lock(mutex_);
  uint64_t size = size_, id_bytes = id_bytes_, text_ids = text_ids_;
  if (size + missed.size() >= kNoRow) throw std::overflow_error("about 2^32 nodes of one type");
  for (size_t n = 0; n < missed.size(); ++n) {
    if (n + kAhead < missed.size())
      __builtin_prefetch(&buckets_[home(ids[missed[n + kAhead]].key)]);
    if (2 * size >= 7 * buckets_.size()) size_ = size, grow();
    const Id& id = ids[missed[n]];
    size_t bucket = home(id.key);
    uint32_t& number = numbers[missed[n]];
    if ((number = probe(id, bucket)) != kNoRow) continue;
    number = static_cast<uint32_t>(size++);
    buckets_[bucket].add({id.key, number, id.kind});
    id_bytes += length_of(id);
    if (id.kind == Id::kUnsigned && id.key < by_key_.size()) by_key_[id.key] = number;
    if (id.kind == Id::kText) {
      texts_.offsets.resize(size, texts_.text.size());
      texts_.text.append(text_of(id));
      texts_.offsets.push_back(texts_.text.size());
      ++text_ids;
    }
  }
  size_ = size, id_bytes_ = id_bytes, text_ids_ = text_ids;
}

Numbering IdTable::number(std::span<const bool> keep, uint32_t shard_count) const {
  const std::shared_lock lock(mutex_);
  require(keep.size() == size_ && shard_count > 0, "one flag for each id is needed");
  Numbering result{LargeVector<Row>(size_, kNoRow), std::vector<Row>(shard_count + 1), {}};
  const auto for_each_kept = [&](auto visit) {
    for_each_group([&](std::span<const Slot> slots) {
      for (const Slot& slot : slots) {
        if (keep[slot.number]) visit(slot, below(slot.hash(), shard_count));
      }
    });
  };
  std::vector<Row>& starts = result.shard_starts;
  for_each_kept([&](const Slot&, size_t shard) { ++starts[shard + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  std::vector<Slot> ordered(starts.back()), scratch;
  std::vector<Row> cursors = starts;
  for_each_kept([&](const Slot& slot, size_t shard) { ordered[cursors[shard]++] = slot; });
  const auto by_id = [&](const Slot& a, const Slot& b) {
    if (a.kind == Id::kText && b.kind == Id::kText) return text_of(id_in(a)) < text_of(id_in(b));
    return std::tie(a.kind, a.key) < std::tie(b.kind, b.key);
  };
  for (size_t shard = 0; shard < shard_count; ++shard) {
    const auto slots = std::span(ordered).subspan(starts[shard], starts[shard + 1] - starts[shard]);
    if (std::ranges::all_of(slots, [](const Slot& slot) { return slot.kind == Id::kUnsigned; })) {
      sort_by_spreading(slots, scratch, cursors, [](const Slot& slot) { return slot.key; });
    } else {
      std::ranges::sort(slots, by_id);
    }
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

IdRecords IdTable::take_records(uint32_t shard_count,
                                std::span<const std::span<const uint32_t>> counts) {
  const std::unique_lock lock(mutex_);
  require(shard_count > 0, "there must be a virtual shard");
  by_key_ = LargeVector<uint32_t>();
  IdRecords result{};
  result.starts.resize(shard_count + 1);
  result.text_starts.resize(shard_count + 1);
  for_each_group([&](std::span<const Slot> slots) {
    for (const Slot& slot : slots) {
      const size_t shard = below(slot.hash(), shard_count);
      ++result.starts[shard + 1];
      result.text_starts[shard + 1] += id_in(slot).length;
    }
  });
  for (auto* starts : {&result.starts, &result.text_starts}) {
    std::partial_sum(starts->begin(), starts->end(), starts->begin());
  }

  const size_t width = IdRecords::kIdWords + counts.size();
  result.words.resize(size_ * width);
  result.text.resize(result.text_starts.back());
  result.place_of.resize(size_);
  std::vector<uint64_t> cursors = result.starts, text_cursors = result.text_starts;
  for_each_group([&](std::span<const Slot> slots) {
    for (const Slot& slot : slots) {
      __builtin_prefetch(&result.place_of[slot.number]);
      for (const auto column : counts) {
        if (slot.number < column.size()) __builtin_prefetch(&column[slot.number]);
      }
    }
    for (const Slot& slot : slots) {
      const Id id = id_in(slot);
      const size_t shard = below(id.hash(), shard_count);
      result.place_of[slot.number] = static_cast<uint32_t>(cursors[shard]);
      uint32_t* word = &result.words[cursors[shard]++ * width];
      std::memcpy(word, &id.key, sizeof id.key);
      word[2] = id.length << 2 | id.kind;
      word += IdRecords::kIdWords;
      for (const auto column : counts)
        *word++ = slot.number < column.size() ? column[slot.number] : 0;
      if (id.length > 0) std::memcpy(&result.text[text_cursors[shard]], id.text, id.length);
      text_cursors[shard] += id.length;
    }
  });
  buckets_ = IdTable().buckets_;
  IdList none;
  std::swap(texts_, none);
  size_ = id_bytes_ = text_ids_ = 0;
  return result;
}

std::vector<uint32_t> IdMerger::add(std::span<const uint32_t> words, std::string_view text) {
  const size_t width = IdRecords::kIdWords + columns_;
  require(words.size() % width == 0, "a record is cut short");
  std::vector<uint32_t> numbers(words.size() / width);
  std::vector<Id> ids;
  for (size_t first = 0; first < numbers.size(); first += kGroup) {
    ids.resize(std::min(kGroup, numbers.size() - first));
    for (size_t i = 0; i < ids.size(); ++i) {
      const uint32_t* record = &words[(first + i) * width];
      const uint32_t length = record[2] >> 2, kind = record[2] & 3;
      require(kind <= Id::kText && length <= text.size(), "an id does not fit its text");
      ids[i] = {load_word(record), text.data(), length, static_cast<Id::Kind>(kind)};
      text.remove_prefix(length);
    }
    table.intern(ids, &numbers[first]);
    totals.resize(table.size() * columns_);
    for (size_t i = first; i < first + ids.size(); ++i) {
      for (size_t column = 0; column < columns_; ++column) {
        totals[numbers[i] * columns_ + column] += words[i * width + IdRecords::kIdWords + column];
      }
    }
  }
  return numbers;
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

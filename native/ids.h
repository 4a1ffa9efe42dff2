// Node ids, and the table that turns them into dense rows.
#pragma once

#include <atomic>
#include <shared_mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "large_vector.h"
#include "random.h"
#include "types.h"

namespace shardwalk {

// An id is its text. Text that is a 64-bit integer in its one plain spelling is held as a number,
// so `7` is a number, `007` is text, and both come back as written.
struct Id {
  enum Kind : uint32_t { kUnsigned, kNegative, kText };

  uint64_t key = 0;            // The magnitude, or a hash of the text.
  const char* text = nullptr;  // Borrowed, and only for kText.
  uint32_t length = 0;
  Kind kind = kUnsigned;

  static Id of(uint64_t number) { return {number}; }
  static Id of(int64_t number) {
    return number < 0 ? Id{0 - static_cast<uint64_t>(number), nullptr, 0, kNegative}
                      : Id{static_cast<uint64_t>(number)};
  }
  static Id of(std::string_view text);

  // Stable across processes and releases.
  uint64_t hash() const { return random_at(key, kind); }
  void append_to(std::string& out) const;
};

// Ids in Arrow's large-string layout: id i is text[offsets[i], offsets[i + 1]).
struct IdList {
  std::string text;
  std::vector<uint64_t> offsets{0};
};

struct IdListView {
  std::string_view text;
  std::span<const uint64_t> offsets;

  size_t size() const { return offsets.empty() ? 0 : offsets.size() - 1; }
  std::string_view operator[](size_t i) const {
    require(offsets[i] <= offsets[i + 1] && offsets[i + 1] <= text.size(), "bad id offsets");
    return text.substr(offsets[i], offsets[i + 1] - offsets[i]);
  }
};

// One type's final order: by virtual shard, then by id. It depends on the set of ids alone.
struct Numbering {
  LargeVector<Row> row_of;        // By arrival number; kNoRow for a node that was dropped.
  std::vector<Row> shard_starts;  // One more than there are virtual shards.
  IdList ids;
};

// One type's ids in the order of their virtual shards, as servers send them to each other.
struct IdRecords {
  // A record starts with the id's key, and its kind beside its length. Its counts follow.
  static constexpr size_t kIdWords = 3;

  LargeVector<uint32_t> words;
  LargeVector<char> text;  // Of the ids that are not numbers, end to end.
  // Each virtual shard's first record and first byte of text, and then the totals.
  std::vector<uint64_t> starts, text_starts;
  LargeVector<uint32_t> place_of;  // Each arrival number's record.
};

// Gives each distinct id of one type an arrival number. Safe to share between threads.
class IdTable {
 public:
  explicit IdTable(size_t expected = 0) : buckets_(64 + expected / 3) {}

  void intern(std::span<const Id> ids, uint32_t* numbers);
  // Writes kNoRow for an id that was never interned.
  void find(std::span<const Id> ids, uint32_t* numbers) const;
  // The same for ids as text. New ids are numbered in their order.
  std::vector<uint32_t> intern(IdListView ids);
  std::vector<uint32_t> find(IdListView ids) const;
  size_t size() const { return size_; }
  // The length of all the ids as text, and how many are not plain integers.
  uint64_t id_bytes() const { return id_bytes_; }
  uint64_t text_ids() const { return text_ids_; }
  // `keep` holds a flag for each arrival number.
  Numbering number(std::span<const bool> keep, uint32_t shard_count) const;
  // Empties the table. Each of `counts` is by arrival number, and is 0 past its end.
  IdRecords take_records(uint32_t shard_count, std::span<const std::span<const uint32_t>> counts);

 private:
  struct Slot {
    uint64_t key;
    uint32_t number;
    Id::Kind kind;

    uint64_t hash() const { return Id{key, nullptr, 0, kind}.hash(); }
  };

  // One cache line. An id that does not fit its own bucket goes to the next that has room.
  struct alignas(64) Bucket {
    static constexpr unsigned kSlots = 5;

    uint64_t keys[kSlots];
    uint32_t numbers[kSlots];
    uint16_t kinds;  // Two bits each.
    uint16_t count;

    Slot operator[](unsigned i) const {
      return {keys[i], numbers[i], Id::Kind(kinds >> 2 * i & 3)};
    }
    void add(const Slot& slot) {
      keys[count] = slot.key;
      numbers[count] = slot.number;
      kinds |= static_cast<uint16_t>(slot.kind << 2 * count++);
    }
  };

  Id id_in(const Slot& slot) const;
  size_t home(uint64_t key) const;
  // Returns the id's number, or kNoRow with `bucket` moved to where it belongs.
  uint32_t probe(const Id& id, size_t& bucket) const;
  void find_in_buckets(const Id* ids, std::span<const uint16_t> wanted, uint32_t* numbers) const;
  // Calls visit(slots) with a few hundred at a time.
  void for_each_group(auto visit) const;
  void grow();

  mutable std::shared_mutex mutex_;
  LargeVector<Bucket> buckets_;
  // Where ids are counted from about 0, this gives the number of each below its size, or kNoRow.
  LargeVector<uint32_t> by_key_;
  std::atomic<uint64_t> size_ = 0, id_bytes_ = 0, text_ids_ = 0;
  IdList texts_;  // By arrival number, up to the last text id. A number's entry is empty.
};

// Joins the records that several scans made of the same virtual shards.
class IdMerger {
 public:
  IdMerger(size_t columns, size_t expected) : table(expected), columns_(columns) {}

  // Returns each record's arrival number in `table`. The records are not trusted.
  std::vector<uint32_t> add(std::span<const uint32_t> words, std::string_view text);

  IdTable table;
  std::vector<uint64_t> totals;  // The sums of the counts, with a row for each arrival number.

 private:
  size_t columns_;
};

IdList spell(std::span<const Id> ids);
IdList take_ids(IdListView ids, std::span<const uint32_t> positions);

}  // namespace shardwalk

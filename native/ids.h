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

// Gives each distinct id of one type an arrival number. Safe to share between threads.
class IdTable {
 public:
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

 private:
  struct Slot {
    uint64_t key = 0;
    uint32_t number = kNoRow;
    Id::Kind kind = Id::kUnsigned;
  };

  Id id_in(const Slot& slot) const;
  size_t home(const Id& id) const { return below(id.hash(), slots_.size()); }
  size_t probe(const Id& id, size_t position) const;
  void grow();

  mutable std::shared_mutex mutex_;
  LargeVector<Slot> slots_ = LargeVector<Slot>(1024);
  std::atomic<uint64_t> size_ = 0, id_bytes_ = 0, text_ids_ = 0;
  IdList texts_;  // By arrival number, up to the last text id. A number's entry is empty.
};

IdList spell(std::span<const Id> ids);
IdList take_ids(IdListView ids, std::span<const uint32_t> positions);

}  // namespace shardwalk

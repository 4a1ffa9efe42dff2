// Turns blocks of whole text rows into batches of edges. Ids borrow their text from the block.
#pragma once

#include <optional>

#include "conditions.h"
#include "fields.h"
#include "ids.h"
#include "times.h"

namespace shardwalk {

inline constexpr size_t kLongestId = 1 << 14;  // In bytes.

struct EdgeBatch {
  std::vector<Id> sources;
  std::vector<Id> destinations;
  std::vector<float> weights;  // Empty when the input has none.
  std::vector<double> times;   // Likewise.
  Unescaped unescaped;
  bool may_hold_text = false;  // False if every id is known to be an integer.

  void keep_only(std::span<const bool> kept);
  // Moves the flagged edges to a batch of their own, which borrows its text from this one.
  EdgeBatch take_out(std::span<const bool> taken);
  // Appends the reverse of each edge that is not a self-loop.
  void add_reverses();
  // A fraction for each edge that depends on its two ids alone, in either order.
  std::vector<float> lots(uint64_t seed) const;
};

// How one file spells its edges. Columns count from 0.
struct TextFormat {
  char separator = '\t';
  // A row has at least `min_fields`, and nothing but empty ones after `max_fields`.
  size_t min_fields = 2, max_fields = 2;
  // The values of the file's partition columns, which are numbered from `min_fields` on.
  // Ids borrow from these too.
  std::vector<std::string> partition;
  size_t source = 0, destination = 1;
  std::optional<size_t> weight, time;
  DayOrder day_order = DayOrder::kUnknown;
  // Whether an empty time, and one that cannot be read, become NaN and not a bad line.
  bool allows_no_time = false, allows_bad_time = false;
  // Only the rows that pass each comparison, on its column, are taken.
  std::vector<std::pair<size_t, Comparison>> where;
  // A row that repeats these names is passed over.
  std::vector<std::string> header;
  // For node files: the destination is all the other fields, joined by tabs.
  bool takes_rest = false;
  // Each field after the first is a destination, and no other column is read.
  bool is_adjacency = false;
};

struct BadLine {
  enum Cause { kFieldCount, kBadQuote, kLongId, kBadWeight, kBadTime, kNotComparable };

  size_t line;  // Counted from 0 within the block.
  Cause cause;
};

// Counts the rows that gave no edge, apart from empty ones, comments and headers.
struct RowCounts {
  static constexpr size_t kExamples = 5;

  uint64_t filtered = 0;  // By `where`.
  uint64_t empty_id = 0;
  uint64_t negative_weight = 0;
  uint64_t bad = 0;
  std::vector<BadLine> examples;  // The first bad ones.
};

// Passes over the block's first `skip` lines.
RowCounts parse_edges(std::string_view block, size_t skip, const TextFormat& format,
                      EdgeBatch& batch);

// The same for rows that another parser has cut into fields, which the batch takes over.
// Each row counts as one line.
RowCounts parse_rows(std::vector<std::vector<std::string>> rows, const TextFormat& format,
                     EdgeBatch& batch);

// Appends each row's fields to the lists of `cells`, one list for each of the format's
// `min_fields` columns. Only the format's separator, widths and header are used.
RowCounts parse_cells(std::string_view block, const TextFormat& format, std::vector<IdList>& cells);

}  // namespace shardwalk

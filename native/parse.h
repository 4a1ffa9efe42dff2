// Turns blocks of whole text rows into batches of edges. Results borrow their text from the block.
#pragma once

#include <map>
#include <optional>

#include "fields.h"
#include "ids.h"

namespace shardwalk {

inline constexpr size_t kLongestId = 1 << 14;  // In bytes.

struct EdgeBatch {
  std::vector<Id> sources;
  std::vector<Id> destinations;
  std::vector<float> weights;  // Empty when the input has none.
  std::vector<double> times;   // Likewise.
  Unescaped unescaped;

  void keep_only(std::span<const bool> kept);
  // A fraction for each edge that depends on its two ids alone, in either order.
  std::vector<float> lots(uint64_t seed) const;
};

struct NodeBatch {
  std::map<std::string, std::vector<Id>, std::less<>> ids_by_type;
};

// How one file spells its edges. Columns count from 0.
struct TextFormat {
  char separator = '\t';
  // A row has at least `least_fields`, and nothing but empty ones after `most_fields`.
  size_t least_fields = 2, most_fields = 2;
  size_t source = 0, destination = 1;
  std::optional<size_t> weight;
  // Takes only the rows that have this value in this column.
  std::optional<std::pair<size_t, std::string>> where;
  // A row that repeats these names is passed over.
  std::vector<std::string> header;
  std::optional<size_t> time;
  // For node files: the destination is all the other fields, joined by tabs.
  bool takes_rest = false;
};

struct BadLine {
  enum Cause { kFieldCount, kBadQuote, kMissingValue, kLongId, kBadWeight, kBadTime };

  size_t line;  // Counted from 0 within the block.
  Cause cause;
};

// The rows that gave no edge, apart from empty ones, comments and headers.
struct LeftOut {
  static constexpr size_t kExamples = 5;

  uint64_t unwanted = 0;  // By `where`.
  uint64_t bad = 0;
  std::vector<BadLine> examples;  // The first bad ones.
};

// Passes over the block's first `skip` lines.
LeftOut parse_edges(std::string_view block, size_t skip, const TextFormat& format,
                    EdgeBatch& batch);

}  // namespace shardwalk

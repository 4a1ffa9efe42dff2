// Cuts text into rows, and rows into fields.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwalk {

// Owns the fields whose text differs from their spelling, because it had escaped quotes.
using Unescaped = std::deque<std::string>;

struct Fields {
  // Without their quotes, or the blanks around them. They borrow from the block or an Unescaped.
  std::vector<std::string_view> values;
  size_t filled = 0;  // Up to the last value that is not empty. 0 for an empty row or a comment.
  size_t lines = 0;   // More than 1 if a quoted field holds line ends.
  bool bad_quote = false;
  bool is_open = false;  // The text ended while a quoted field might still have closed.
};

// Takes one row off the front of `block`, which must not be empty.
//
// A space as the separator stands for any run of spaces and tabs, and a colon for `::`. Neither
// `::` nor Hive's \x01 knows quotes.
// Between tabs, where most writers quote nothing, a quote that does not close its field is text.
// A line that is `#`, or starts with `# `, is a comment.
void take_row(std::string_view& block, char separator, Fields& row, Unescaped& unescaped);

// The number of the block's last lines that belong to a row which more text may continue.
// The block holds whole lines, and starts with a row.
size_t open_lines(std::string_view block, char separator);

// Whether a field is empty, or is Hive's null.
inline bool is_missing(std::string_view field) { return field.empty() || field == "\\N"; }

// Reads a finite number with a decimal point or comma. It takes `1,5` and `0,125`, but not `1,234`,
// whose comma may mark the thousands.
std::optional<double> parse_decimal(std::string_view field);

// The number of line ends.
size_t count_lines(std::string_view block);

}  // namespace shardwalk

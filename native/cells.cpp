#include "cells.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "fields.h"

namespace shardwalk {
namespace {

std::string_view trimmed(std::string_view text, std::string_view marks) {
  text.remove_prefix(std::min(text.find_first_not_of(marks), text.size()));
  return text.substr(0, text.find_last_not_of(marks) + 1);
}

// Calls `take` for each piece of the cell between any of the `marks`, unless it is empty.
void for_each_piece(std::string_view cell, std::string_view marks, auto take) {
  if (cell.starts_with('[') || cell.starts_with('{')) cell = trimmed(cell, "[]{}");
  while (!cell.empty()) {
    const std::string_view piece = cell.substr(0, cell.find_first_of(marks));
    cell.remove_prefix(std::min(cell.size(), piece.size() + 1));
    if (const auto text = trimmed(piece, " \t\n\"'"); !text.empty()) take(text);
  }
}

}  // namespace

std::vector<double> cells_as_numbers(IdListView cells) {
  std::vector<double> numbers(cells.size());
  for (size_t i = 0; i < cells.size(); ++i) numbers[i] = parse_decimal(cells[i]).value_or(NAN);
  return numbers;
}

std::vector<double> cells_as_times(IdListView cells, DayOrder order) {
  std::vector<double> times(cells.size());
  for (size_t i = 0; i < cells.size(); ++i) times[i] = parse_time(cells[i], order).value_or(NAN);
  return times;
}

std::vector<float> cells_as_vectors(IdListView cells, size_t width) {
  std::vector<float> values(cells.size() * width);
  for (size_t i = 0; i < cells.size(); ++i) {
    const std::span row = std::span(values).subspan(i * width, width);
    size_t count = 0;
    bool is_whole = true;
    for_each_piece(cells[i], ",;| \t\n\x1f", [&](std::string_view piece) {
      const double number = parse_decimal(piece).value_or(NAN);
      is_whole &= count < width && std::abs(number) <= std::numeric_limits<float>::max();
      if (is_whole) row[count++] = static_cast<float>(number);
    });
    if (!is_whole || count < width) std::ranges::fill(row, NAN);
  }
  return values;
}

IdList cells_as_tokens(IdListView cells, char separator, std::vector<uint32_t>& counts) {
  IdList tokens;
  for (size_t i = 0; i < cells.size(); ++i) {
    uint32_t& count = counts.emplace_back();
    // A list from a format that has lists is cut at its own marks.
    const char mark = cells[i].ends_with(kListMark) ? kListMark
                      : separator == kListMark      ? '|'
                                                    : separator;
    for_each_piece(cells[i], {&mark, 1}, [&](std::string_view token) {
      tokens.offsets.push_back(tokens.text.append(token).size());
      ++count;
    });
  }
  return tokens;
}

}  // namespace shardwalk

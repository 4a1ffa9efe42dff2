#include "parse.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "bits.h"
#include "times.h"

namespace shardwalk {
namespace {

std::string_view take_line(std::string_view& block) {
  const std::string_view line = block.substr(0, block.find('\n'));
  block.remove_prefix(std::min(block.size(), line.size() + 1));
  return line;
}

std::optional<float> parse_weight(std::string_view field) {
  const auto wide = parse_decimal(field);
  if (!wide || std::abs(*wide) > std::numeric_limits<float>::max()) return std::nullopt;
  return static_cast<float>(*wide);
}

// Reads a plain unsigned integer eight digits at a time, and returns its end, or null.
// It may look at kLongestNumber bytes.
constexpr size_t kLongestNumber = 24;
const char* read_plain_number(const char* begin, uint64_t& number) {
  static constexpr uint64_t kPowers[] = {1,       10,        100,        1000,       10'000,
                                         100'000, 1'000'000, 10'000'000, 100'000'000};
  number = 0;
  for (const char* at = begin; at < begin + kLongestNumber; at += 8) {
    uint64_t digits = load_word(at) ^ 0x3030303030303030;
    const uint64_t others = ((digits + 0x7676767676767676) | digits) & 0x8080808080808080;
    const auto count = static_cast<unsigned>(std::countr_zero(others)) / 8;
    if (count > 0) {
      digits <<= 64 - 8 * count;
      digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
      digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
      digits = (digits * 10'000 + (digits >> 32)) & 0xffffffff;
      if (__builtin_mul_overflow(number, kPowers[count], &number) ||
          __builtin_add_overflow(number, digits, &number)) {
        return nullptr;
      }
    }
    if (count < 8) {
      const char* end = at + count;
      return end == begin || (*begin == '0' && end > begin + 1) ? nullptr : end;
    }
  }
  return nullptr;
}

// The usual line, two plain integers and perhaps a weight, read in one pass.
// For any other it takes nothing and returns false.
bool take_plain_edge(std::string_view& block, char separator, bool weighted, EdgeBatch& batch) {
  if (block.size() < 2 * kLongestNumber + 2) return false;
  uint64_t source, destination;
  const char* at = read_plain_number(block.data(), source);
  if (at == nullptr || *at != separator) return false;
  at = read_plain_number(at + 1, destination);
  if (at == nullptr || *at != (weighted ? separator : '\n')) return false;
  std::string_view rest = block.substr(static_cast<size_t>(at + 1 - block.data()));
  if (weighted) {
    const std::string_view field = take_line(rest);
    double weight = 0;
    const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), weight);
    if (error != std::errc{} || end != field.data() + field.size()) return false;
    if (!(weight >= 0 && weight <= std::numeric_limits<float>::max())) return false;
    batch.weights.push_back(static_cast<float>(weight));
  }
  batch.sources.emplace_back().key = source;
  batch.destinations.emplace_back().key = destination;
  block = rest;
  return true;
}

bool is_plain(const TextFormat& format) {
  const size_t fields = format.weight ? 3 : 2;
  return format.source == 0 && format.destination == 1 && format.weight.value_or(2) == 2 &&
         format.where.empty() && !format.time && format.min_fields == fields &&
         fields <= format.max_fields && format.separator != ':' && !format.takes_rest;
}

bool repeats_header(const Fields& row, const TextFormat& format) {
  return std::ranges::equal(std::span(row.values).first(row.filled), format.header);
}

Id rest_of(const Fields& row, const TextFormat& format, Unescaped& owner) {
  std::string& rest = owner.emplace_back();
  for (size_t field = 0; field < row.filled; ++field) {
    const auto is_here = [&](const auto& condition) { return condition.first == field; };
    const bool is_used = field == format.source || std::ranges::any_of(format.where, is_here);
    if (is_used && field < format.min_fields) continue;
    rest.append(row.values[field]).push_back('\t');
  }
  return {0, rest.data(), static_cast<uint32_t>(rest.size()), Id::kText};
}

template <typename T>
void filter(std::vector<T>& values, std::span<const bool> kept) {
  size_t count = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    values[count] = values[i];
    count += kept[i];
  }
  values.resize(count);
}

bool is_text(const Id& id) { return id.kind == Id::kText; }

using Fault = std::optional<BadLine::Cause>;

Fault add_edge(const Fields& row, const TextFormat& format, EdgeBatch& batch, RowCounts& counts) {
  if (row.values.size() < format.min_fields || row.filled > format.max_fields) {
    return BadLine::kFieldCount;
  }
  const auto field = [&](size_t column) -> std::string_view {
    if (column < format.min_fields) [[likely]]
      return row.values[column];
    return format.partition[column - format.min_fields];
  };
  bool is_comparable = true;
  for (const auto& [column, comparison] : format.where) {
    const auto holds = comparison.holds(field(column));
    if (holds == false) return ++counts.filtered, std::nullopt;
    is_comparable &= holds.has_value();
  }
  if (!is_comparable) return BadLine::kNotComparable;
  const std::string_view source = field(format.source), destination = field(format.destination);
  if (is_missing(source) || is_missing(destination)) return ++counts.empty_id, std::nullopt;
  if (std::max(source.size(), destination.size()) > kLongestId) return BadLine::kLongId;
  double time = 0;
  if (format.time) {
    const std::string_view text = field(*format.time);
    time = parse_time(text, format.day_order).value_or(NAN);
    const bool may_lack = is_missing(text) ? format.allows_no_time : format.allows_bad_time;
    if (std::isnan(time) && !may_lack) return BadLine::kBadTime;
  }
  if (format.weight) {
    const auto weight = parse_weight(field(*format.weight));
    if (!weight) return BadLine::kBadWeight;
    if (*weight < 0) return ++counts.negative_weight, std::nullopt;
    batch.weights.push_back(*weight);
  }
  if (format.time) batch.times.push_back(time);
  batch.sources.push_back(Id::of(source));
  batch.destinations.push_back(format.takes_rest ? rest_of(row, format, batch.unescaped)
                                                 : Id::of(destination));
  batch.may_hold_text |= is_text(batch.sources.back()) || is_text(batch.destinations.back());
  return std::nullopt;
}

Fault add_neighbours(const Fields& row, EdgeBatch& batch, RowCounts& counts) {
  const auto fields = std::span(row.values).first(row.filled);
  const auto is_long = [](std::string_view id) { return id.size() > kLongestId; };
  if (std::ranges::any_of(fields, is_long)) return BadLine::kLongId;
  if (is_missing(fields[0])) return ++counts.empty_id, std::nullopt;
  const Id source = Id::of(fields[0]);
  for (std::string_view destination : fields.subspan(1)) {
    if (is_missing(destination)) continue;
    batch.sources.push_back(source);
    batch.destinations.push_back(Id::of(destination));
    batch.may_hold_text |= is_text(source) || is_text(batch.destinations.back());
  }
  return std::nullopt;
}

void add_row(const Fields& row, size_t line, const TextFormat& format, EdgeBatch& batch,
             RowCounts& counts) {
  if (row.filled == 0 || repeats_header(row, format)) return;
  const Fault fault = row.bad_quote         ? BadLine::kBadQuote
                      : format.is_adjacency ? add_neighbours(row, batch, counts)
                                            : add_edge(row, format, batch, counts);
  if (fault && counts.bad++ < RowCounts::kExamples) counts.examples.push_back({line, *fault});
}

void require_columns(const TextFormat& format) {
  size_t last = std::max(
      {format.source, format.destination, format.weight.value_or(0), format.time.value_or(0)});
  for (const auto& condition : format.where) last = std::max(last, condition.first);
  require(last < format.min_fields + format.partition.size(), "a column lies past the row's end");
}

}  // namespace

void EdgeBatch::keep_only(std::span<const bool> kept) {
  const auto fits = [&](const auto& values) {
    return values.empty() || values.size() == kept.size();
  };
  require(sources.size() == kept.size() && fits(destinations) && fits(weights) && fits(times),
          "one flag for each edge is needed");
  filter(sources, kept);
  filter(destinations, kept);
  filter(weights, kept);
  filter(times, kept);
}

void EdgeBatch::add_reverses() {
  const size_t count = sources.size();
  require(destinations.size() == count && (weights.empty() || weights.size() == count) &&
              (times.empty() || times.size() == count),
          "the batch's columns differ in length");
  for (size_t i = 0; i < count; ++i) {
    const Id source = sources[i], destination = destinations[i];
    if (source.kind == destination.kind && source.key == destination.key) continue;
    sources.push_back(destination);
    destinations.push_back(source);
    if (!weights.empty()) weights.push_back(weights[i]);
    if (!times.empty()) times.push_back(times[i]);
  }
}

std::vector<float> EdgeBatch::lots(uint64_t seed) const {
  require(sources.size() == destinations.size(), "the batch's columns differ in length");
  std::vector<float> drawn(sources.size());
  for (size_t i = 0; i < drawn.size(); ++i) {
    drawn[i] = fraction(random_at(sources[i].hash() + destinations[i].hash(), seed));
  }
  return drawn;
}

RowCounts parse_edges(std::string_view block, size_t skip, const TextFormat& format,
                      EdgeBatch& batch) {
  require_columns(format);
  batch.sources.reserve(block.size() / 8);
  batch.destinations.reserve(block.size() / 8);
  const bool plain = is_plain(format), weighted = format.weight.has_value();
  const char separator = format.separator;
  RowCounts counts;
  Fields row;
  size_t line = 0;
  for (; line < skip && !block.empty(); ++line) take_line(block);
  while (!block.empty()) {
    if (plain && take_plain_edge(block, separator, weighted, batch)) {
      ++line;
      continue;
    }
    take_row(block, separator, row, batch.unescaped);
    add_row(row, line, format, batch, counts);
    line += row.lines;
  }
  return counts;
}

RowCounts parse_rows(std::vector<std::vector<std::string>> rows, const TextFormat& format,
                     EdgeBatch& batch) {
  require_columns(format);
  RowCounts counts;
  Fields row;
  for (size_t line = 0; line < rows.size(); ++line) {
    row.values.clear();
    // A row whose fields are all empty still counts, as one with an empty id.
    row.filled = rows[line].size();
    for (std::string& field : rows[line]) {
      row.values.push_back(batch.unescaped.emplace_back(std::move(field)));
    }
    add_row(row, line, format, batch, counts);
  }
  return counts;
}

RowCounts parse_cells(std::string_view block, const TextFormat& format,
                      std::vector<IdList>& cells) {
  cells.resize(format.min_fields);
  RowCounts counts;
  Fields row;
  Unescaped unescaped;
  for (size_t line = 0; !block.empty(); line += row.lines) {
    unescaped.clear();
    take_row(block, format.separator, row, unescaped);
    if (row.filled == 0 || repeats_header(row, format)) continue;
    if (row.bad_quote || row.values.size() < format.min_fields || row.filled > format.max_fields) {
      const auto cause = row.bad_quote ? BadLine::kBadQuote : BadLine::kFieldCount;
      if (counts.bad++ < RowCounts::kExamples) counts.examples.push_back({line, cause});
      continue;
    }
    for (size_t column = 0; column < cells.size(); ++column) {
      if (!is_missing(row.values[column])) cells[column].text.append(row.values[column]);
      cells[column].offsets.push_back(cells[column].text.size());
    }
  }
  return counts;
}

}  // namespace shardwalk

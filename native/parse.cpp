#include "parse.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>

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

// Reads digits eight at a time, and returns their end, or null if they do not fit 64 bits.
// It may look at kLongestNumber bytes.
constexpr size_t kLongestNumber = 24;
constexpr uint64_t kPowers[] = {1,       10,        100,        1000,       10'000,
                                100'000, 1'000'000, 10'000'000, 100'000'000};
[[gnu::always_inline]] inline const char* read_digits(const char* begin, uint64_t& number) {
  number = 0;
#pragma GCC unroll 3
  for (size_t at = 0; at < kLongestNumber; at += 8) {
    uint64_t digits = load_word(begin + at) ^ 0x3030303030303030;
    const uint64_t others = ((digits + 0x7676767676767676) | digits) & 0x8080808080808080;
    const auto count = static_cast<unsigned>(std::countr_zero(others)) / 8;
    // A shift by all 64 bits takes two steps.
    digits = digits << (32 - 4 * count) << (32 - 4 * count);
    digits = (digits * (10 << 8 | 1) >> 8) & 0x00ff00ff00ff00ff;
    digits = (digits * (100 << 16 | 1) >> 16) & 0x0000ffff0000ffff;
    digits = digits * (uint64_t{10'000} << 32 | 1) >> 32;
    if (at < 16) {
      number = number * kPowers[count] + digits;
    } else if (__builtin_mul_overflow(number, kPowers[count], &number) ||
               __builtin_add_overflow(number, digits, &number)) {
      return nullptr;
    }
    // With this branch predicted, the next load need not wait for the count.
    if (others != 0) return begin + at + count;
  }
  return nullptr;
}

// Reads a number such as 12 or 0.25 if one division gives it exactly, and returns its end, or null.
[[gnu::always_inline]] inline const char* read_decimal(const char* begin, double& number) {
  uint64_t whole, part;
  const char* point = read_digits(begin, whole);
  if (point == nullptr || point == begin) return nullptr;
  number = static_cast<double>(whole);
  if (*point != '.') return point;
  const char* end = read_digits(point + 1, part);
  if (end == nullptr || end - point > 9 || end - begin > 16) return nullptr;
  const uint64_t power = kPowers[end - point - 1];
  number = static_cast<double>(static_cast<int64_t>(whole * power + part)) /
           static_cast<double>(static_cast<int64_t>(power));
  return end;
}

// Names that are all numbers could be an edge too.
bool may_repeat(const std::vector<std::string>& header) {
  return !std::ranges::all_of(header, [](auto& name) { return Id::of(name).kind != Id::kText; });
}

bool repeats_header(const Fields& row, const TextFormat& format) {
  return std::ranges::equal(std::span(row.values).first(row.filled), format.header) &&
         may_repeat(format.header);
}

// Reads the usual rows in one pass: those on one line, with every field and no blanks or escapes.
// It leaves any other row to the general parser, with which it must agree.
class PlainRows {
 public:
  PlainRows(const TextFormat& format, std::string_view block)
      : format_(format), limit_(block.data()) {
    // A field may be read this far past its line's end.
    constexpr size_t kSlack = 2 * kLongestNumber;
    bool fits = format.separator != ':' && !format.takes_rest && !format.is_adjacency &&
                format.min_fields <= format.max_fields && block.size() > kSlack;
    roles_.resize(format.min_fields, kUnused);
    fields_.resize(format.min_fields);
    const auto assign = [&](std::optional<size_t> column, Role role) {
      if (!column) return;
      fits = fits && *column < roles_.size() && std::exchange(roles_[*column], role) == kUnused;
    };
    assign(format.source, kSource);
    assign(format.destination, kDestination);
    assign(format.weight, kWeight);
    assign(format.time, kTime);
    for (const auto& condition : format.where) fits &= condition.first < roles_.size();
    if (may_repeat(format.header)) first_name_ = &format.header[0];
    if (fits) limit_ += block.rfind('\n', block.size() - kSlack) + 1;
  }

  // Takes rows off the block's front up to the first that is not plain, and returns their number.
  size_t take(std::string_view& block, EdgeBatch& batch, RowCounts& counts) {
    const char* at = block.data();
    size_t rows = 0;
    const auto take_rows = [&](const auto& roles) {
      with_fast_bits([&] {
        for (const char* next; at < limit_ && (next = take_row(roles, at, batch, counts)); ++rows) {
          at = next;
        }
      });
    };
    // The commonest layouts each get a copy of the loop in which the roles are constants.
    if (at >= limit_) {
      return 0;
    } else if (std::ranges::equal(roles_, Fixed<>())) {
      take_rows(Fixed<>());
    } else if (std::ranges::equal(roles_, Fixed<kWeight>())) {
      take_rows(Fixed<kWeight>());
    } else if (std::ranges::equal(roles_, Fixed<kTime>())) {
      take_rows(Fixed<kTime>());
    } else {
      take_rows(std::span<const Role>(roles_));
    }
    block.remove_prefix(static_cast<size_t>(at - block.data()));
    return rows;
  }

 private:
  enum Role { kSource, kDestination, kWeight, kTime, kUnused };

  template <Role... kMore>
  struct Fixed {
    static constexpr Role kRoles[] = {kSource, kDestination, kMore...};
    const Role* begin() const { return kRoles; }
    const Role* end() const { return std::end(kRoles); }
  };

  static bool is_blank(char c) { return c == ' ' || c == '\t'; }

  // Returns the field's end, or null.
  const char* take_text(const char* at, std::string_view& field) const {
    const char separator = format_.separator;
    if (*at == '"' && separator != '\x01') {
      const char* close = find_any(at + 1, '"', '\n', '\n');
      field = {at + 1, close};
      return *close == '"' ? close + 1 : nullptr;
    }
    const char* end = find_any(at, separator, '\n', separator == ' ' ? '\t' : '\n');
    field = {at, end};
    if (at == end) return separator == ' ' ? nullptr : end;
    return is_blank(*at) || is_blank(end[-1]) ? nullptr : end;
  }

  static const char* find_any(const char* at, char a, char b, char c) {
    for (;; at += 8) {
      const uint64_t word = load_word(at);
      const uint64_t found = find_byte(word, a) | find_byte(word, b) | find_byte(word, c);
      if (found) return at + std::countr_zero(found) / 8;
    }
  }

  // Returns the next row's start, or null if it took nothing.
  [[gnu::always_inline]] const char* take_row(const auto& roles, const char* at, EdgeBatch& batch,
                                              RowCounts& counts) {
    if (*at == '#' || *at == '\xef') return nullptr;  // A comment, or a byte-order mark.
    const auto columns = static_cast<size_t>(roles.end() - roles.begin());
    uint64_t keys[2] = {};
    double numbers[2] = {};
    unsigned texts = 0;  // A bit for each role whose field is not a plain number.
#pragma GCC unroll 3
    for (size_t column = 0; column < columns; ++column) {
      const char delimiter = column + 1 == columns ? '\n' : format_.separator;
      const Role role = roles.begin()[column];
      const char* end = nullptr;
      if (role <= kDestination) {
        end = read_digits(at, keys[role]);
        if (end == at || (*at == '0' && end != at + 1)) end = nullptr;
      } else if (role != kUnused) {
        end = read_decimal(at, numbers[role - kWeight]);
      }
      if (end != nullptr && *end == delimiter) [[likely]] {
        fields_[column] = {at, end};
      } else {
        end = take_text(at, fields_[column]);
        if (end == nullptr || *end != delimiter) return nullptr;
        texts |= 1u << role;
      }
      at = end + 1;
    }
    if (first_name_ && fields_[0] == *first_name_) return nullptr;

    const auto is_text = [&](Role role) { return (texts >> role & 1) != 0; };
    const auto is_id = [&](Role role, size_t column) {
      return !is_text(role) ||
             !(is_missing(fields_[column]) || fields_[column].size() > kLongestId);
    };
    if (!is_id(kSource, format_.source) || !is_id(kDestination, format_.destination))
      return nullptr;
    for (const auto& [column, comparison] : format_.where) {
      const auto holds = comparison.holds(fields_[column]);
      if (!holds) return nullptr;
      if (!*holds) return ++counts.filtered, at;
    }
    auto& [weight, time] = numbers;
    if (is_text(kWeight)) {
      weight = parse_weight(fields_[*format_.weight]).value_or(-1);
      if (weight < 0) return nullptr;
    }
    if (is_text(kTime)) {
      time = parse_time(fields_[*format_.time], format_.day_order).value_or(NAN);
      if (std::isnan(time)) return nullptr;
    }
    if (format_.weight) batch.weights.push_back(static_cast<float>(weight));
    if (format_.time) batch.times.push_back(time);
    const auto add = [&](std::vector<Id>& ids, Role role, size_t column) {
      if (!is_text(role)) return void(ids.emplace_back().key = keys[role]);
      batch.may_hold_text |= ids.emplace_back(Id::of(fields_[column])).kind == Id::kText;
    };
    add(batch.sources, kSource, format_.source);
    add(batch.destinations, kDestination, format_.destination);
    return at;
  }

  const TextFormat& format_;
  const char* limit_;  // A row that starts before this has a line end well before the block's.
  std::vector<Role> roles_;
  std::vector<std::string_view> fields_;
  const std::string* first_name_ = nullptr;
};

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

EdgeBatch EdgeBatch::take_out(std::span<const bool> taken) {
  require(sources.size() == taken.size() && destinations.size() == taken.size(),
          "one flag for each edge is needed");
  EdgeBatch others;
  const auto kept = std::make_unique<bool[]>(taken.size());
  for (size_t i = 0; i < taken.size(); ++i) {
    if ((kept[i] = !taken[i])) continue;
    others.sources.push_back(sources[i]);
    others.destinations.push_back(destinations[i]);
    if (i < weights.size()) others.weights.push_back(weights[i]);
    if (i < times.size()) others.times.push_back(times[i]);
  }
  keep_only({kept.get(), taken.size()});
  return others;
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
  PlainRows plain(format, block);
  RowCounts counts;
  Fields row;
  size_t line = 0;
  for (; line < skip && !block.empty(); ++line) take_line(block);
  while (!block.empty()) {
    line += plain.take(block, batch, counts);
    take_row(block, format.separator, row, batch.unescaped);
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

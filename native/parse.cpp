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

bool is_missing(std::string_view field) { return field.empty() || field == "\\N"; }

std::optional<float> parse_weight(std::string_view field) {
  if (field.starts_with('+')) field.remove_prefix(1);
  double wide = 0;
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), wide);
  if (error != std::errc{} || end != field.data() + field.size()) return std::nullopt;
  if (!(wide >= 0 && wide <= std::numeric_limits<float>::max())) return std::nullopt;
  return static_cast<float>(wide);
}

// Takes `1,5` and `0,125`, but not `1,234`, whose comma may mark the thousands.
std::optional<float> parse_decimal_comma(std::string_view field) {
  const size_t comma = field.find(',');
  if (comma == field.npos) return std::nullopt;
  if (field.size() - comma == 4 && comma <= 3 && field[0] != '0') return std::nullopt;
  std::string pointed(field);
  pointed[comma] = '.';
  return parse_weight(pointed);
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
    const auto weight = parse_weight(take_line(rest));
    if (!weight) return false;
    batch.weights.push_back(*weight);
  }
  batch.sources.emplace_back().key = source;
  batch.destinations.emplace_back().key = destination;
  block = rest;
  return true;
}

bool is_plain(const TextFormat& format) {
  const size_t fields = format.weight ? 3 : 2;
  return format.source == 0 && format.destination == 1 && format.weight.value_or(2) == 2 &&
         !format.where && !format.time && format.least_fields <= fields &&
         fields <= format.most_fields;
}

bool repeats_header(const Fields& row, const TextFormat& format) {
  return std::ranges::equal(std::span(row.values).first(row.filled), format.header);
}

Id rest_of(const Fields& row, const TextFormat& format, Unescaped& owner) {
  std::string& rest = owner.emplace_back();
  for (size_t field = 0; field < row.filled; ++field) {
    if (field == format.source || (format.where && field == format.where->first)) continue;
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

std::optional<BadLine::Cause> add_edge(const Fields& row, const TextFormat& format,
                                       EdgeBatch& batch, LeftOut& left_out) {
  if (row.bad_quote) return BadLine::kBadQuote;
  if (row.values.size() < format.least_fields || row.filled > format.most_fields) {
    return BadLine::kFieldCount;
  }
  if (format.where) {
    const std::string_view value = row.values[format.where->first];
    if (is_missing(value)) return BadLine::kMissingValue;
    if (value != format.where->second) {
      ++left_out.unwanted;
      return std::nullopt;
    }
  }
  const std::string_view source = row.values[format.source];
  const std::string_view destination = row.values[format.destination];
  if (is_missing(source) || is_missing(destination)) return BadLine::kMissingValue;
  if (std::max(source.size(), destination.size()) > kLongestId) return BadLine::kLongId;
  const double time = format.time ? parse_time(row.values[*format.time]).value_or(NAN) : 0;
  if (std::isnan(time)) return BadLine::kBadTime;
  if (format.weight) {
    auto weight = parse_weight(row.values[*format.weight]);
    if (!weight) weight = parse_decimal_comma(row.values[*format.weight]);
    if (!weight) return BadLine::kBadWeight;
    batch.weights.push_back(*weight);
  }
  if (format.time) batch.times.push_back(time);
  batch.sources.push_back(Id::of(source));
  batch.destinations.push_back(format.takes_rest ? rest_of(row, format, batch.unescaped)
                                                 : Id::of(destination));
  return std::nullopt;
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

std::vector<float> EdgeBatch::lots(uint64_t seed) const {
  require(sources.size() == destinations.size(), "the batch's columns differ in length");
  std::vector<float> drawn(sources.size());
  for (size_t i = 0; i < drawn.size(); ++i) {
    drawn[i] = fraction(random_at(sources[i].hash() + destinations[i].hash(), seed));
  }
  return drawn;
}

LeftOut parse_edges(std::string_view block, size_t skip, const TextFormat& format,
                    EdgeBatch& batch) {
  require(std::max({format.source, format.destination, format.weight.value_or(0),
                    format.time.value_or(0), format.where ? format.where->first : 0}) <
              format.least_fields,
          "a column lies past the row's end");
  batch.sources.reserve(block.size() / 8);
  batch.destinations.reserve(block.size() / 8);
  const bool plain = is_plain(format), weighted = format.weight.has_value();
  const char separator = format.separator;
  LeftOut left_out;
  Fields row;
  size_t line = 0;
  for (; line < skip && !block.empty(); ++line) take_line(block);
  while (!block.empty()) {
    if (plain && take_plain_edge(block, separator, weighted, batch)) {
      ++line;
      continue;
    }
    take_row(block, separator, row, batch.unescaped);
    if (row.filled > 0 && !repeats_header(row, format)) {
      const auto cause = add_edge(row, format, batch, left_out);
      if (cause && left_out.bad++ < LeftOut::kExamples) left_out.examples.push_back({line, *cause});
    }
    line += row.lines;
  }
  return left_out;
}

}  // namespace shardwalk

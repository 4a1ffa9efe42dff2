#include "parse.h"

#include <charconv>
#include <cmath>

#include "bits.h"

namespace shardwalk {
namespace {

constexpr std::string_view kBlanks = " \t";

std::string_view take_line(std::string_view& block) {
  const std::string_view line = block.substr(0, block.find('\n'));
  block.remove_prefix(std::min(block.size(), line.size() + 1));
  return line;
}

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlanks)));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Trailing empty fields are dropped, so a blank line has none.
void split(std::string_view line, char separator, std::vector<std::string_view>& fields) {
  fields.clear();
  while (!line.empty()) {
    if (separator == ' ') line = trim(line);
    const size_t end = separator == ' ' ? line.find_first_of(kBlanks) : line.find(separator);
    fields.push_back(trim(line.substr(0, end)));
    line.remove_prefix(end == line.npos ? line.size() : end + 1);
  }
  while (!fields.empty() && fields.back().empty()) fields.pop_back();
}

bool is_missing(std::string_view field) { return field.empty() || field == "\\N"; }

std::optional<float> parse_weight(std::string_view field) {
  if (field.starts_with('+')) field.remove_prefix(1);
  double wide = 0;
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), wide);
  const auto weight = static_cast<float>(wide);
  if (error != std::errc{} || end != field.data() + field.size()) return std::nullopt;
  return std::isfinite(weight) && weight >= 0 ? std::optional(weight) : std::nullopt;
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

}  // namespace

std::optional<BadLine> parse_edges(std::string_view block, char separator, bool weighted,
                                   EdgeBatch& batch) {
  batch.sources.reserve(block.size() / 8);
  batch.destinations.reserve(block.size() / 8);
  std::vector<std::string_view> fields;
  for (size_t line = 0; !block.empty(); ++line) {
    if (take_plain_edge(block, separator, weighted, batch)) continue;
    split(take_line(block), separator, fields);
    if (fields.empty()) continue;
    if (fields.size() != (weighted ? 3 : 2)) return BadLine{line, BadLine::kFieldCount};
    if (is_missing(fields[0]) || is_missing(fields[1])) {
      return BadLine{line, BadLine::kMissingValue};
    }
    if (weighted) {
      const auto weight = parse_weight(fields[2]);
      if (!weight) return BadLine{line, BadLine::kBadWeight};
      batch.weights.push_back(*weight);
    }
    batch.sources.push_back(Id::of(fields[0]));
    batch.destinations.push_back(Id::of(fields[1]));
  }
  return std::nullopt;
}

std::optional<BadLine> parse_nodes(std::string_view block, char separator, NodeBatch& batch) {
  std::vector<std::string_view> fields;
  for (size_t line = 0; !block.empty(); ++line) {
    split(take_line(block), separator, fields);
    if (fields.empty()) continue;
    if (fields.size() < 2) return BadLine{line, BadLine::kFieldCount};
    if (is_missing(fields[0]) || is_missing(fields[1])) {
      return BadLine{line, BadLine::kMissingValue};
    }
    batch.ids_by_type[fields[0]].push_back(Id::of(fields[1]));
  }
  return std::nullopt;
}

}  // namespace shardwalk

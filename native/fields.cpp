#include "fields.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "bits.h"

namespace shardwalk {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr size_t kMostQuotedLines = 1000;

class Scanner {
 public:
  Scanner(std::string_view text, char separator)
      : at_(text.data()), end_(text.data() + text.size()), separator_(separator) {}

  std::string_view rest() const { return {at_, end_}; }

  void read(Fields& row, Unescaped& unescaped) {
    while (true) {
      at_ = after_blanks(at_);
      std::optional<std::string_view> value;
      if (at_ < end_ && *at_ == '"' && separator_ != '\x01' && separator_ != ':') {
        value = quoted('"', row, unescaped);
        if (!value) value = quoted('\\', row, unescaped);  // Spark's way.
        row.bad_quote |= !value && spans_lines();
      }
      row.values.push_back(value ? *value : plain());
      if (!row.values.back().empty()) row.filled = row.values.size();
      if (at_ == end_ || *at_++ == '\n') return;
      if (separator_ == ':') ++at_;
    }
  }

 private:
  bool spans_lines() const { return separator_ != '\t' && separator_ != ' '; }
  bool is_blank(char c) const { return c == ' ' || (c == '\t' && separator_ != '\t'); }
  bool ends_field(const char* at) const {
    return at == end_ || *at == separator_ || *at == '\n' || (separator_ == ' ' && *at == '\t');
  }
  bool is_lone_colon(const char* at) const {
    return separator_ == ':' && at < end_ && *at == ':' && (at + 1 == end_ || at[1] != ':');
  }
  const char* after_blanks(const char* at) const {
    while (at < end_ && is_blank(*at)) ++at;
    return at;
  }

  // Looks at eight bytes at a time.
  const char* field_end(const char* at) const {
    for (; end_ - at >= 8; at += 8) {
      const auto find = [word = load_word(at)](char mark) { return find_byte(word, mark); };
      const uint64_t found = find(separator_) | find('\n') | (separator_ == ' ' ? find('\t') : 0);
      if (found) return at + std::countr_zero(found) / 8;
    }
    while (!ends_field(at)) ++at;
    return at;
  }

  std::string_view plain() {
    const char *const begin = at_, *last = at_;
    while (is_lone_colon(last = field_end(last))) ++last;
    at_ = last;
    while (last > begin && is_blank(last[-1])) --last;
    return {begin, last};
  }

  // Takes nothing unless the closing quote ends the field.
  std::optional<std::string_view> quoted(char escape, Fields& row, Unescaped& unescaped) {
    const auto is_escape = [&](const char* at) {
      return *at == escape && at + 1 < end_ && (at[1] == '"' || at[1] == escape);
    };
    const char *const begin = at_ + 1, *close = begin;
    size_t escapes = 0, line_ends = 0;
    for (; close < end_ && (*close != '"' || is_escape(close)); ++close) {
      if (is_escape(close)) ++escapes, ++close;
      if (*close == '\n' && (++line_ends == kMostQuotedLines || !spans_lines()))
        return std::nullopt;
    }
    if (close == end_) return row.is_open = spans_lines(), std::nullopt;
    const char* next = separator_ == ' ' ? close + 1 : after_blanks(close + 1);
    if (!ends_field(next)) return std::nullopt;
    at_ = next;
    row.lines += line_ends;
    if (escapes == 0) return std::string_view(begin, close);
    std::string& text = unescaped.emplace_back();
    for (const char* at = begin; at < close; ++at) text.push_back(is_escape(at) ? *++at : *at);
    return text;
  }

  const char *at_, *end_;
  char separator_;
};

}  // namespace

void take_row(std::string_view& block, char separator, Fields& row, Unescaped& unescaped) {
  row.values.clear();
  row.filled = 0;
  row.lines = 1;
  row.bad_quote = row.is_open = false;
  // Files that were joined end to end have one at the start of each.
  if (block.starts_with(kByteOrderMark)) block.remove_prefix(kByteOrderMark.size());
  if (block.starts_with('#') && (block.size() == 1 || block[1] == ' ' || block[1] == '\n')) {
    block.remove_prefix(std::min(block.find('\n'), block.size() - 1) + 1);
    return;
  }
  Scanner scanner(block, separator);
  scanner.read(row, unescaped);
  block = scanner.rest();
}

size_t open_lines(std::string_view block, char separator) {
  if (block.empty()) return 0;
  const auto* last = static_cast<const char*>(memrchr(block.data(), '"', block.size()));
  if (last == nullptr) return 0;
  // A last quote that can neither open a field nor be escaped leaves nothing open.
  const char before[] = {separator, '\n', ' ', '\t', '"', '\\', kByteOrderMark.back()};
  if (last > block.data() && std::ranges::count(before, last[-1]) == 0) return 0;
  Fields row;
  Unescaped unescaped;
  for (size_t quote; (quote = block.find('"')) != block.npos;) {
    block.remove_prefix(block.rfind('\n', quote) + 1);
    const std::string_view rest = block;
    take_row(block, separator, row, unescaped);
    if (row.is_open) return count_lines(rest);
  }
  return 0;
}

std::optional<double> parse_decimal(std::string_view field) {
  if (field.starts_with('+')) field.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), number);
  if (error != std::errc{} || !std::isfinite(number)) return std::nullopt;
  const auto read = static_cast<size_t>(end - field.data());
  if (read == field.size()) return number;
  const size_t sign = field[0] == '-';
  const bool may_mark_thousands =
      field.size() - read == 4 && read - sign <= 3 && field[sign] != '0';
  if (*end != ',' || may_mark_thousands) return std::nullopt;
  std::string pointed(field);
  pointed[read] = '.';
  return parse_decimal(pointed);
}

size_t count_lines(std::string_view block) {
  size_t count = 0;
  while (!block.empty()) {
    // Sums that fit a byte fill the vector registers.
    const std::string_view run = block.substr(0, 240);
    uint8_t in_run = 0;
    for (char c : run) in_run += c == '\n';
    count += in_run;
    block.remove_prefix(run.size());
  }
  return count;
}

}  // namespace shardwalk

#include "conditions.h"

#include <charconv>
#include <cmath>

#include "fields.h"
#include "times.h"
#include "types.h"

namespace shardwalk {
namespace {

template <typename Number>
std::optional<Number> parse_all(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<long double> parse_number(std::string_view text) {
  if (text == "true" || text == "True" || text == "TRUE") return 1;
  if (text == "false" || text == "False" || text == "FALSE") return 0;
  if (const auto whole = parse_all<int64_t>(text)) return *whole;
  if (const auto whole = parse_all<uint64_t>(text)) return *whole;
  // Longer runs of digits are codes, which a double would round into each other.
  if (text.find_first_not_of("-0123456789") == text.npos) return std::nullopt;
  return parse_decimal(text);
}

}  // namespace

Comparison::Comparison(std::string_view sign, std::string constant)
    : text_(std::move(constant)),
      number_(parse_number(text_)),
      date_(parse_date(text_)),
      if_less_(sign == "!=" || sign.starts_with('<')),
      if_equal_(sign != "!=" && sign.ends_with('=')),
      if_greater_(sign == "!=" || sign.starts_with('>')) {
  require(if_less_ == if_greater_ || number_ || date_, "only numbers and dates have an order");
}

std::optional<bool> Comparison::holds(std::string_view field) const {
  if (is_missing(field)) return false;
  if (field == text_) return if_equal_;
  const auto against = [&](auto value, auto constant) {
    return value < constant ? if_less_ : value > constant ? if_greater_ : if_equal_;
  };
  if (number_) {
    if (const auto number = parse_number(field)) return against(*number, *number_);
  } else if (date_) {
    if (const auto date = parse_date(field)) return against(*date, *date_);
  }
  return if_less_ == if_greater_ ? std::optional(if_less_) : std::nullopt;
}

}  // namespace shardwalk

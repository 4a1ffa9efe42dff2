#include "float_ids.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace shardwalk {
namespace {

struct WholeFloat {
  double value;
  bool is_exact;
};

std::optional<WholeFloat> whole_float(const Id& id) {
  constexpr size_t kLongest = 32;
  if (id.kind != Id::kText || id.length < 3 || id.length > kLongest) return std::nullopt;
  const std::string_view text(id.text, id.length), digits = text.substr(text[0] == '-');
  // Most text is ruled out here, so that it costs no parsing.
  if (text.back() != '0' && digits[1] != '.' && (digits[1] | 0x20) != 'e') return std::nullopt;
  if (digits.starts_with("0E-") || digits.starts_with("0E+")) {  // A decimal type's zero.
    const bool is_zero = digits.find_first_not_of("0123456789", 3) == digits.npos;
    return is_zero ? std::optional(WholeFloat{0, true}) : std::nullopt;
  }
  if (digits[0] < '0' || digits[0] > '9' || (digits[0] == '0' && digits[1] != '.')) {
    return std::nullopt;
  }
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  const size_t point = digits.find('.'), exponent = digits.find_first_of("eE");
  bool is_rounded = false;
  if (exponent == digits.npos) {
    if (point == digits.npos || point + 1 == digits.size()) return std::nullopt;
    if (digits.find_first_not_of('0', point + 1) != digits.npos) return std::nullopt;
  } else {
    // Hexadecimal ids such as 12e45 have neither a point nor a sign.
    const bool has_sign = digits[exponent + 1] == '+';
    if ((point != 1 && !(exponent == 1 && has_sign)) || value != std::trunc(value)) {
      return std::nullopt;
    }
    // Spreadsheets and printf round to six digits, as in 1.23457E+11, and drop a last zero.
    is_rounded = has_sign && (exponent == 6 || exponent == 7) && std::abs(value) >= 1e6;
  }
  return WholeFloat{value, std::abs(value) < 0x1p53 && !is_rounded};
}

}  // namespace

bool has_float_ids(std::span<const Id> ids) {
  return std::ranges::any_of(ids, [](const Id& id) { return whole_float(id).has_value(); });
}

bool are_whole_numbers(std::span<const Id> ids) {
  return std::ranges::all_of(ids, [](const Id& id) {
    if (id.kind != Id::kText || id.length == 0 || whole_float(id)) return true;
    // The null that made the column floats may be spelt out.
    const std::string_view text(id.text, id.length);
    return text == "nan" || text == "NaN" || text == "NA" || text == "null" || text == "NULL";
  });
}

std::optional<std::string> floats_to_integers(std::span<Id> ids) {
  std::optional<std::string> inexact;
  for (Id& id : ids) {
    const auto number = whole_float(id);
    if (number && number->is_exact) {
      id = Id::of(static_cast<int64_t>(number->value));
    } else if (number && !inexact) {
      inexact.emplace(id.text, id.length);
    }
  }
  return inexact;
}

}  // namespace shardwalk

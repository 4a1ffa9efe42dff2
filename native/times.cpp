#include "times.h"

#include <charconv>
#include <chrono>
#include <cmath>

namespace shardwalk {
namespace {

class Reader {
 public:
  explicit Reader(std::string_view text) : text_(text) {}

  bool at_end() const { return text_.empty(); }

  bool skip(std::string_view one_of) {
    if (at_end() || one_of.find(text_[0]) == one_of.npos) return false;
    text_.remove_prefix(1);
    return true;
  }

  std::optional<int> digits(size_t least, size_t most) {
    int number = 0;
    size_t count = 0;
    for (; count < std::min(most, text_.size()) && is_digit(text_[count]); ++count) {
      number = 10 * number + (text_[count] - '0');
    }
    text_.remove_prefix(count);
    return count >= least ? std::optional(number) : std::nullopt;
  }

  double fraction() {
    double sum = 0, place = 1;
    while (const auto digit = digits(1, 1)) sum += *digit * (place /= 10);
    return sum;
  }

  // In seconds east of Greenwich.
  std::optional<int> zone() {
    skip(" ");
    if (at_end() || text_ == "Z" || text_ == "UTC") return 0;
    const int sign = text_[0] == '-' ? -1 : 1;
    const auto hours = skip("+-") ? digits(2, 2) : std::nullopt;
    skip(":");
    const auto minutes = at_end() ? 0 : digits(2, 2);
    if (!hours || !minutes || !at_end()) return std::nullopt;
    return sign * (*hours * 3600 + *minutes * 60);
  }

 private:
  static bool is_digit(char c) { return c >= '0' && c <= '9'; }

  std::string_view text_;
};

}  // namespace

std::optional<double> parse_date(std::string_view date_text) {
  using namespace std::chrono;
  Reader text(date_text);
  const auto y = text.digits(4, 4);
  const auto m = text.skip("-/.") ? text.digits(1, 2) : std::nullopt;
  const auto d = text.skip("-/.") ? text.digits(1, 2) : std::nullopt;
  if (!y || !m || !d) return std::nullopt;
  const year_month_day date = year(*y) / *m / *d;
  if (!date.ok()) return std::nullopt;
  double time = 86400.0 * static_cast<double>(sys_days(date).time_since_epoch().count());
  if (text.at_end()) return time;

  const auto hour = text.skip("T ") ? text.digits(1, 2) : std::nullopt;
  const auto minute = text.skip(":") ? text.digits(2, 2) : std::nullopt;
  const auto second = text.skip(":") ? text.digits(2, 2) : 0;
  if (text.skip(".,")) time += text.fraction();
  const auto zone = text.zone();
  if (!hour || !minute || !second || !zone || *hour > 24 || minute > 59) return std::nullopt;
  return time + (*hour * 3600 + minute.value_or(0) * 60 + *second - *zone);
}

std::optional<double> parse_time(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc{} && end == text.data() + text.size() && std::isfinite(number)) {
    return number;
  }
  return parse_date(text);
}

}  // namespace shardwalk

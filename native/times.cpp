#include "times.h"

#include <algorithm>
#include <chrono>
#include <span>
#include <utility>

#include "fields.h"

namespace shardwalk {
namespace {

constexpr std::string_view kMonths[] = {"january",   "february", "march",    "april",
                                        "may",       "june",     "july",     "august",
                                        "september", "october",  "november", "december"};
constexpr std::string_view kWeekdays[] = {"monday", "tuesday",  "wednesday", "thursday",
                                          "friday", "saturday", "sunday"};

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }

// Whether `word` is `name`, or its first three or more letters, in any case.
bool spells(std::string_view word, std::string_view name) {
  return word.size() >= std::min<size_t>(3, name.size()) && word.size() <= name.size() &&
         std::ranges::equal(word, name.substr(0, word.size()), {}, [](char c) { return c | 0x20; });
}

// Counts from 1, and returns 0 if the word is none of the names.
int position(std::string_view word, std::span<const std::string_view> names) {
  const auto found = std::ranges::find_if(names, [&](auto name) { return spells(word, name); });
  return found == names.end() ? 0 : static_cast<int>(found - names.begin()) + 1;
}

// Collects a date's parts in any order, and then works out which is which.
class DateReader {
 public:
  explicit DateReader(std::string_view text) : text_(text) {}

  std::optional<double> read(DayOrder order) {
    while (!text_.empty()) {
      const char next = text_[0];
      if (!(is_digit(next) ? take_number() : is_letter(next) ? take_word() : take_mark())) {
        return std::nullopt;
      }
    }
    const auto date = calendar_date(order);
    if (!date || !date->ok()) return std::nullopt;
    const auto days = std::chrono::sys_days(*date).time_since_epoch().count();
    return 86400.0 * static_cast<double>(days) + (hour_ * 3600 - zone_) + seconds_;
  }

 private:
  struct Number {
    int value = 0, digits = 0;
  };

  bool skip(char mark) {
    if (!text_.starts_with(mark)) return false;
    text_.remove_prefix(1);
    return true;
  }

  Number digits(int most) {
    Number number;
    for (; number.digits < most && !text_.empty() && is_digit(text_[0]); ++number.digits) {
      number.value = 10 * number.value + (text_[0] - '0');
      text_.remove_prefix(1);
    }
    return number;
  }

  bool take_number() {
    const Number number = digits(9);
    if (number.digits <= 2 && skip(':')) return take_clock(number.value, digits(2));
    if (number.digits == 8 && count_ == 0) {
      numbers_[count_++] = {number.value / 10'000, 4};
      numbers_[count_++] = {number.value / 100 % 100, 2};
      numbers_[count_++] = {number.value % 100, 2};
      return true;
    }
    if (number.digits == 6 && count_ == 3) {
      seconds_ = number.value % 100;
      return take_clock(number.value / 10'000, {number.value / 100 % 100, 2});
    }
    if (count_ == 3 || (number.digits > 2 && number.digits != 4)) return false;
    numbers_[count_++] = number;
    skip(':');  // Web servers' logs have one between the year and the hour.
    return true;
  }

  bool take_clock(int hour, Number minute) {
    if (has_clock_ || hour > 24 || minute.digits != 2 || minute.value > 59) return false;
    has_clock_ = true;
    hour_ = hour;
    seconds_ += 60 * minute.value;
    if (skip(':')) {
      const Number second = digits(2);
      if (second.digits != 2) return false;
      seconds_ += second.value;
    }
    if (skip('.') || skip(',')) {
      double place = 1;
      for (Number digit = digits(1); digit.digits; digit = digits(1)) {
        seconds_ += digit.value * (place /= 10);
      }
    }
    return true;
  }

  bool take_word() {
    const auto length = std::ranges::find_if_not(text_, is_letter) - text_.begin();
    const std::string_view word = text_.substr(0, static_cast<size_t>(length));
    text_.remove_prefix(word.size());
    if (word == "T") return count_ == 3;
    if (has_clock_ && (spells(word, "am") || spells(word, "pm"))) {
      if (hour_ > 12) return false;
      hour_ = hour_ % 12 + (spells(word, "pm") ? 12 : 0);
      return true;
    }
    if (has_clock_ && word == "Z") return true;
    if (const int month = position(word, kMonths)) return std::exchange(month_, month) == 0;
    const bool is_zone = has_clock_ && word.size() <= 4 && word.back() <= 'Z';
    const bool is_ordinal = word == "st" || word == "nd" || word == "rd" || word == "th";
    return is_zone || is_ordinal || position(word, kWeekdays);
  }

  bool take_mark() {
    const char mark = text_[0];
    text_.remove_prefix(1);
    if (has_clock_ && (mark == '+' || mark == '-')) {
      const Number hours = digits(2);
      skip(':');
      const Number minutes = digits(2);
      zone_ = (mark == '-' ? -60 : 60) * (60 * hours.value + minutes.value);
      return hours.digits == 2 && minutes.digits != 1;
    }
    has_points_ |= mark == '.';
    has_joints_ |= mark != ' ' && mark != ',';
    const bool is_mark = mark == '-' || mark == '/' || mark == '.' || mark == ' ' || mark == ',';
    return is_mark && (count_ > 0 || mark != '-');
  }

  std::optional<std::chrono::year_month_day> calendar_date(DayOrder order) const {
    const auto date = [](Number year, int month, int day) {
      // Two digits stand for a year from 1969 to 2068, as in POSIX.
      const int century = year.digits == 4 ? 0 : year.value < 69 ? 2000 : 1900;
      const bool fits = year.digits > 1 && month <= 12 && day <= 31;
      return fits ? std::optional(std::chrono::year(century + year.value) / month / day)
                  : std::nullopt;
    };
    const auto [first, second, third] = numbers_;
    if (month_) {
      if (count_ != 2) return std::nullopt;
      return first.digits == 4 ? date(first, month_, second.value)
                               : date(second, month_, first.value);
    }
    if (first.digits == 4 && count_ == 3) return date(first, second.value, third.value);
    if (first.digits == 4 && count_ == 2 && second.digits == 2 && !has_points_ && !has_clock_) {
      return date(first, second.value, 1);
    }
    if (count_ != 3 || order == DayOrder::kUnknown) return std::nullopt;
    if (!has_joints_ && third.digits != 4) return std::nullopt;  // 3 17 20 is a list.
    return order == DayOrder::kDayFirst ? date(third, second.value, first.value)
                                        : date(third, first.value, second.value);
  }

  std::string_view text_;
  Number numbers_[3];
  int count_ = 0, month_ = 0, hour_ = 0;
  int zone_ = 0;        // In seconds east of Greenwich.
  double seconds_ = 0;  // Past the hour.
  bool has_clock_ = false, has_points_ = false, has_joints_ = false;
};

// Reads 2024-01-31, perhaps with 13:45:00, which is how most logs spell a time.
std::optional<double> parse_usual_date(std::string_view text) {
  constexpr std::string_view kShape = "0000-00-00 00:00:00Z";
  if (text.size() != 10 && text.size() != 19 && text.size() != 20) return std::nullopt;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool fits = kShape[i] == '0' ? is_digit(text[i]) : text[i] == kShape[i];
    if (!fits && !(i == 10 && text[i] == 'T')) return std::nullopt;
  }
  const auto two = [&](size_t i) {
    return i < text.size() ? 10 * (text[i] - '0') + (text[i + 1] - '0') : 0;
  };
  const auto date = std::chrono::year(100 * two(0) + two(2)) / two(5) / two(8);
  if (!date.ok() || two(11) > 24 || two(14) > 59) return std::nullopt;
  const auto days = std::chrono::sys_days(date).time_since_epoch().count();
  return 86400.0 * static_cast<double>(days) + (3600 * two(11) + 60 * two(14) + two(17));
}

}  // namespace

std::optional<double> parse_date(std::string_view text, DayOrder order) {
  return DateReader(text).read(order);
}

std::optional<double> parse_time(std::string_view text, DayOrder order) {
  if (const auto usual = parse_usual_date(text)) return usual;
  const auto number = parse_decimal(text);
  return number ? number : parse_date(text, order);
}

}  // namespace shardwalk

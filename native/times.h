// Reads dates and times as event tables write them.
#pragma once

#include <optional>
#include <string_view>

namespace shardwalk {

// How to read 01/02/2024. With kUnknown, such a date is not read.
enum class DayOrder { kUnknown, kMonthFirst, kDayFirst };

// The seconds since 1970 of a date such as 2024-01-31, 31.1.24, 20240131 or Wed Jan 31 2024,
// perhaps with 13:45, seconds, a fraction, AM or PM, and a zone's offset. A zone's name is ignored.
std::optional<double> parse_date(std::string_view text, DayOrder order = DayOrder::kUnknown);

// A finite number as it stands, or else a date.
std::optional<double> parse_time(std::string_view text, DayOrder order = DayOrder::kUnknown);

}  // namespace shardwalk

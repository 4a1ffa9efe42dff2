// Reads times as event tables write them.
#pragma once

#include <optional>
#include <string_view>

namespace shardwalk {

// The seconds since 1970 of a date that starts with its year: 2024-01-31 or 2024/1/31, perhaps
// with 13:45, seconds, a fraction, and Z, UTC or an offset.
std::optional<double> parse_date(std::string_view date_text);

// A finite number as it stands, or else a date.
std::optional<double> parse_time(std::string_view text);

}  // namespace shardwalk

// Integer ids that were written as floats, as pandas writes a column that has a null.
#pragma once

#include <optional>
#include <span>

#include "ids.h"

namespace shardwalk {

// Whether any id is a whole number in a float's spelling: 1304.0, 1.304e+03 or 1.304E3.
bool has_float_ids(std::span<const Id> ids);

// Whether every id is a whole number, in either spelling. In any other column, 7.0 is text.
bool are_whole_numbers(std::span<const Id> ids);

// Turns whole floats into integers. Leaves those that may have lost digits, and returns the first.
std::optional<std::string> floats_to_integers(std::span<Id> ids);

}  // namespace shardwalk

// Turns a column of cells, as text, into numbers, vectors or tokens.
#pragma once

#include "ids.h"
#include "times.h"

namespace shardwalk {

// Follows each item of a list that came from Parquet or JSON.
inline constexpr char kListMark = '\x1f';

// Each of these gives NaN for a cell that it cannot read.
std::vector<double> cells_as_numbers(IdListView cells);
std::vector<double> cells_as_times(IdListView cells, DayOrder order);
// A cell is `width` numbers between blanks, commas, semicolons or pipes, perhaps in brackets.
std::vector<float> cells_as_vectors(IdListView cells, size_t width);

// Cuts each cell at `separator`, and drops the brackets, quotes and blanks around the tokens.
// Appends the number of each cell's tokens to `counts`.
IdList cells_as_tokens(IdListView cells, char separator, std::vector<uint32_t>& counts);

}  // namespace shardwalk

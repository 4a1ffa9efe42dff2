// Work on rows of a table: first values, the optimiser, and text.
#pragma once

#include <string>

#include "ids.h"

namespace shardwalk {

// Uniform values within ±scale. A row's values depend on the key and its number alone.
void randomise_rows(Matrix<float> rows, uint64_t first_row, uint64_t key, float scale);

struct AdamStep {
  float rate;
  float momentum;  // The first moment's decay.
  uint64_t step;   // From 1.
};

// Moves the given rows of `values`, and no others, by one row of `gradients` each.
void apply_adam(const AdamStep& step, std::span<const Row> rows, Matrix<const float> gradients,
                Matrix<float> values, Matrix<float> means, Matrix<float> squares);

// Lines of `id<mark>v1 v2 …`, with the shortest digits that read back as the same floats.
std::string format_rows(IdListView ids, Matrix<const float> rows, char mark = '\t');

// Reads such lines back. With no columns, each line is an id alone.
std::pair<IdList, std::vector<float>> parse_rows(std::string_view text, size_t columns,
                                                 char mark = '\t');

// Lines of space-separated `type:id`. Type t has the rows from type_starts[t] on.
std::string format_walks(std::span<const Row> nodes, std::span<const uint16_t> lengths,
                         IdListView ids, std::span<const std::string> type_names,
                         std::span<const Row> type_starts);

}  // namespace shardwalk

#include "rows.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "dispatch.h"

namespace shardwalk {

void randomise_rows(Matrix<float> rows, uint64_t first_row, uint64_t key, float scale) {
  for (size_t row = 0; row < rows.rows; ++row) {
    const uint64_t row_key = random_at(key, first_row + row);
    for (size_t column = 0; column < rows.columns; ++column) {
      rows[row][column] = (2 * fraction(random_at(row_key, column)) - 1) * scale;
    }
  }
}

void apply_adam(const AdamStep& step, std::span<const Row> rows, Matrix<const float> gradients,
                Matrix<float> values, Matrix<float> means, Matrix<float> squares) {
  const auto fits = [&](const auto& matrix, size_t count) {
    return matrix.rows == count && matrix.columns == values.columns;
  };
  require(fits(gradients, rows.size()) && fits(means, values.rows) && fits(squares, values.rows) &&
              (rows.empty() || std::ranges::max(rows) < values.rows) && step.step > 0,
          "the gradients do not fit the table");
  // With 0.99, a row's first move is about `rate` even if it comes late in the job.
  constexpr float kSquareDecay = 0.99f, kEpsilon = 1e-12f;
  const auto unbias = [&](float decay) {
    return 1 - std::pow(decay, static_cast<float>(step.step));
  };
  const float rate = step.rate * std::sqrt(unbias(kSquareDecay)) / unbias(step.momentum);
  const float momentum = step.momentum;
  const FlushDenormals flush_denormals;
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row coming = rows[std::min(i + 8, rows.size() - 1)];
    for (size_t c = 0; c < values.columns; c += 16) {
      for (const Matrix<float>& table : {values, means, squares})
        __builtin_prefetch(table[coming] + c);
    }
    const float* __restrict gradient = gradients[i];
    float* __restrict value = values[rows[i]];
    float* __restrict mean = means[rows[i]];
    float* __restrict square = squares[rows[i]];
    for (size_t c = 0; c < values.columns; ++c) {
      mean[c] = momentum * mean[c] + (1 - momentum) * gradient[c];
      square[c] = kSquareDecay * square[c] + (1 - kSquareDecay) * gradient[c] * gradient[c];
      value[c] -= rate * mean[c] / (std::sqrt(square[c]) + kEpsilon);
    }
  }
}

std::string format_rows(IdListView ids, Matrix<const float> rows, char mark) {
  require(ids.size() == rows.rows && rows.columns > 0, "one id for each row is needed");
  constexpr size_t kLongestFloat = 16;
  std::string text, line(rows.columns * (kLongestFloat + 1), '\0');
  text.reserve(rows.rows * rows.columns * 12);
  for (size_t row = 0; row < rows.rows; ++row) {
    char* end = line.data();
    for (size_t column = 0; column < rows.columns; ++column) {
      *end++ = column == 0 ? mark : ' ';
      end = std::to_chars(end, end + kLongestFloat, rows[row][column]).ptr;
    }
    text.append(ids[row]).append(line.data(), end).push_back('\n');
  }
  return text;
}

std::pair<IdList, std::vector<float>> parse_rows(std::string_view text, size_t columns, char mark) {
  IdList ids;
  std::vector<float> values;
  while (!text.empty()) {
    const size_t id_end = text.find(columns == 0 ? '\n' : mark);
    require(id_end != text.npos, "a line is cut short");
    ids.text.append(text.substr(0, id_end));
    ids.offsets.push_back(ids.text.size());
    const char *at = text.data() + id_end, *const end = text.data() + text.size();
    for (size_t column = 0; column < columns; ++column) {
      const auto [next, error] = std::from_chars(at + 1, end, values.emplace_back());
      require(error == std::errc{} && next < end, "a value is not a number");
      at = next;
    }
    require(*at == '\n', "a line has too many values");
    text = {at + 1, end};
  }
  return {std::move(ids), std::move(values)};
}

std::string format_walks(std::span<const Row> nodes, std::span<const uint16_t> lengths,
                         IdListView ids, std::span<const std::string> type_names,
                         std::span<const Row> type_starts) {
  require(!type_starts.empty() && type_starts[0] == 0 && type_starts.size() == type_names.size(),
          "each type needs a name and a start");
  std::string text;
  for (uint16_t length : lengths) {
    require(length > 0 && length <= nodes.size(), "the walks' lengths do not add up");
    for (Row node : nodes.first(length)) {
      require(node < ids.size(), "a walk names no node");
      const auto type = std::ranges::upper_bound(type_starts, node) - type_starts.begin() - 1;
      text.append(type_names[static_cast<size_t>(type)]).append(":").append(ids[node]).append(" ");
    }
    text.back() = '\n';
    nodes = nodes.subspan(length);
  }
  return text;
}

}  // namespace shardwalk

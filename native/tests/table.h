// A matrix that owns its values, which are random unless `scale` is 0.
#pragma once

#include <vector>

#include "../rows.h"

namespace shardwalk::tests {

struct Table {
  Table(size_t rows, size_t columns, uint64_t key = 0, float scale = 0)
      : values(rows * columns), rows{values.data(), rows, columns, columns} {
    randomise_rows(this->rows, 0, key, scale);
  }
  Matrix<const float> read() const { return {rows.data, rows.rows, rows.columns, rows.stride}; }

  std::vector<float> values;
  Matrix<float> rows;
};

}  // namespace shardwalk::tests

#include "dense.h"

#include <algorithm>

#include "dispatch.h"

namespace shardwalk {

Block::Block(size_t row_count, size_t column_count)
    : memory_(row_count * column_count + kRowAlignment) {
  const size_t past_line = reinterpret_cast<uintptr_t>(memory_.data()) / 4 % kRowAlignment;
  data = memory_.data() + (kRowAlignment - past_line);
  rows = row_count;
  columns = stride = column_count;
}

void transpose(Matrix<const float> from, Matrix<float> to) {
  require(to.rows >= from.columns && to.columns >= from.rows, "the shapes do not fit");
  // Sixteen rows at a time fill whole cache lines of the result.
  for (size_t first = 0; first < from.rows; first += 16) {
    const size_t end = std::min(first + 16, from.rows);
    for (size_t c = 0; c < from.columns; ++c) {
      for (size_t r = first; r < end; ++r) to[c][r] = from[r][c];
    }
  }
}

void multiply_dense(Matrix<const float> left, bool transposed, Matrix<const float> right,
                    Matrix<float> result, const Kernels& kernels) {
  const size_t inner = right.rows;
  require((transposed ? left.rows : left.columns) == inner && inner > 0 &&
              (transposed ? left.columns : left.rows) == result.rows &&
              right.columns == result.columns && result.columns % kProductColumns == 0,
          "the shapes do not fit");
  const FlushDenormals flush_denormals;
  // A panel of `right` is copied out, and stays in the first cache while the rows go by.
  constexpr size_t kPanelRows = 128, kPanelColumns = 64;
  Block panel(kPanelRows, kPanelColumns);
  for (size_t k = 0; k < inner; k += kPanelRows) {
    const size_t depth = std::min(kPanelRows, inner - k);
    for (size_t column = 0; column < result.columns; column += kPanelColumns) {
      const size_t width = std::min(kPanelColumns, result.columns - column);
      for (size_t i = 0; i < depth; ++i) std::copy_n(right[k + i] + column, width, panel[i]);
      kernels.multiply({transposed ? left[k] : left.data + k, transposed ? 1 : left.stride,
                        transposed ? left.stride : 1, panel.data, panel.stride,
                        result.data + column, result.stride, result.rows, depth, width, k > 0});
    }
  }
}

}  // namespace shardwalk

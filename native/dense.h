// Dense matrices: scratch blocks, transposes, and products of any size.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "types.h"

namespace shardwalk {

// A matrix of zeros that owns its memory. It starts on a cache line, because a vector load that
// crosses two lines takes twice as long.
class Block : public Matrix<float> {
 public:
  Block(size_t rows, size_t columns);
  Block(Block&&) = default;
  operator Matrix<const float>() const { return {data, rows, columns, stride}; }

 private:
  std::vector<float> memory_;
};

// Writes from[r][c] to to[c][r]. `to` may be larger than that needs.
void transpose(Matrix<const float> from, Matrix<float> to);

// result = left · right, or with `transposed`, leftᵀ · right. The result's columns must be a
// multiple of kProductColumns, and it must not overlap the others. Unlike BLAS, this starts no
// thread, and a row of the result does not depend on which other rows are made with it.
void multiply_dense(Matrix<const float> left, bool transposed, Matrix<const float> right,
                    Matrix<float> result, const Kernels& kernels);

}  // namespace shardwalk

// Graphs and samples of them as sparse matrices.
#pragma once

#include "kernels/kernels.h"
#include "shard.h"

namespace shardwalk {

// Neighbour lists end to end, numbered within the destination's type.
struct Lists {
  std::vector<uint32_t> degrees, neighbours;
  std::vector<float> weights;  // Empty for a store without weights.
};

// The lists from `begin` on. It stops before `end` once it holds `most_edges`.
Lists unpack_lists(const Adjacency& adjacency, Row begin, Row end, size_t most_edges);

// Adds, to each row of `sums`, `scale` times the weighted sum of that node's neighbours' rows in
// `values`. `sums` starts at the node `begin`, and `values` has a row for every node.
void add_neighbour_sums(const Adjacency& adjacency, Row begin, float scale,
                        Matrix<const float> values, Matrix<float> sums, const Kernels& kernels);

// A CSR matrix that owns its arrays, and has checked them.
class SparseMatrix {
 public:
  // Entries may come in any order, and may repeat.
  SparseMatrix(size_t rows, size_t columns, std::span<const uint32_t> entry_rows,
               std::span<const uint32_t> entry_columns, std::span<const float> weights);

  size_t rows() const { return offsets_.size() - 1; }
  size_t columns() const { return column_count_; }
  SparseMatrix transposed() const;
  // For a graph's matrix that is used many times. Rows that share neighbours are then made one
  // after another, and find those in cache. No product changes.
  void group_rows();
  // Does one of `parts` equal shares of result = base + this · dense. `base` may have fewer
  // rows than the result, or none.
  void multiply(Matrix<const float> dense, Matrix<const float> base, Matrix<float> result,
                size_t part, size_t parts, const Kernels& kernels) const;

 private:
  std::vector<uint32_t> groups() const;

  size_t column_count_;
  std::vector<uint32_t> order_;  // Empty, or the row that each stored row is.
  std::vector<int64_t> offsets_;
  std::vector<uint32_t> columns_;
  std::vector<float> weights_;
};

// Numbers distinct rows in the order in which they first come.
class RowSet {
 public:
  void add(std::span<const Row> rows, uint32_t* numbers);
  const std::vector<Row>& rows() const { return rows_; }

 private:
  struct Slot {
    Row row = kNoRow;
    uint32_t number = 0;
  };
  Slot& slot_of(Row row);

  std::vector<Slot> slots_;
  std::vector<Row> rows_;
};

}  // namespace shardwalk

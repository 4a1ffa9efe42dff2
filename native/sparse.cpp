#include "sparse.h"

namespace shardwalk {

Lists unpack_lists(const Adjacency& adjacency, Row begin, Row end, size_t most_edges) {
  require(begin < end && adjacency.holds(begin) && adjacency.holds(end - 1),
          "the nodes are not in this shard");
  Lists lists;
  std::vector<uint32_t> neighbours;
  std::vector<float> weights;
  for (Row node = begin; node < end && lists.neighbours.size() < most_edges; ++node) {
    adjacency.decode(node, neighbours, weights);
    lists.degrees.push_back(static_cast<uint32_t>(neighbours.size()));
    lists.neighbours.insert(lists.neighbours.end(), neighbours.begin(), neighbours.end());
    if (!adjacency.alias.empty()) {
      lists.weights.insert(lists.weights.end(), weights.begin(), weights.end());
    }
  }
  return lists;
}

void add_neighbour_sums(const Adjacency& adjacency, Row begin, float scale,
                        Matrix<const float> values, Matrix<float> sums, const Kernels& kernels) {
  require(values.rows >= size_t{adjacency.first_destination} + adjacency.destinations &&
              values.columns == sums.columns && values.stride == values.columns,
          "the values do not fit the graph");
  std::vector<uint32_t> neighbours;
  std::vector<float> weights;
  for (Row i = 0; i < sums.rows; ++i) {
    if (!adjacency.holds(begin + i)) continue;
    adjacency.decode(begin + i, neighbours, weights);
    for (float& weight : weights) weight *= scale;
    const int64_t offsets[] = {0, static_cast<int64_t>(neighbours.size())};
    kernels.multiply_sparse({{1, offsets, neighbours.data(), weights.data()},
                             values[adjacency.first_destination],
                             sums[i],
                             1,
                             sums[i],
                             sums.columns});
  }
}

SparseMatrix::SparseMatrix(size_t rows, size_t columns, std::span<const uint32_t> entry_rows,
                           std::span<const uint32_t> entry_columns, std::span<const float> weights)
    : column_count_(columns),
      offsets_(rows + 2),
      columns_(weights.size()),
      weights_(weights.size()) {
  require(entry_rows.size() == weights.size() && entry_columns.size() == weights.size(),
          "the entries' arrays differ in length");
  for (size_t i = 0; i < weights.size(); ++i) {
    require(entry_rows[i] < rows && entry_columns[i] < columns, "an entry is outside the matrix");
    ++offsets_[size_t{entry_rows[i]} + 2];
  }
  // Shifted by one, each row's start serves as its cursor, and ends as the next row's start.
  std::partial_sum(offsets_.begin(), offsets_.end(), offsets_.begin());
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto place = static_cast<size_t>(offsets_[size_t{entry_rows[i]} + 1]++);
    columns_[place] = entry_columns[i];
    weights_[place] = weights[i];
  }
  offsets_.pop_back();
}

SparseMatrix SparseMatrix::transposed() const {
  std::vector<uint32_t> entry_rows(columns_.size());
  for (uint32_t row = 0; row < rows(); ++row) {
    std::fill(entry_rows.begin() + offsets_[row], entry_rows.begin() + offsets_[row + 1],
              order_.empty() ? row : order_[row]);
  }
  return {column_count_, rows(), columns_, entry_rows, weights_};
}

void SparseMatrix::multiply(Matrix<const float> dense, Matrix<const float> base,
                            Matrix<float> result, size_t part, size_t parts,
                            const Kernels& kernels) const {
  const size_t width = result.columns;
  const auto fits = [&](const auto& matrix, size_t count) {
    return matrix.rows == count && matrix.columns == width && matrix.stride == width;
  };
  require(fits(dense, column_count_) && fits(result, rows()) && base.rows <= rows() &&
              fits(base, base.rows) && part < parts,
          "the shapes do not fit");
  // A row costs about as much as two entries.
  const auto cost_before = [&](size_t row) { return static_cast<size_t>(offsets_[row]) + 2 * row; };
  const auto cut = [&](size_t share) {
    size_t low = 0, high = rows();
    while (low < high) {
      const size_t middle = (low + high) / 2;
      cost_before(middle) * parts < cost_before(rows())* share ? low = middle + 1 : high = middle;
    }
    return low;
  };
  const size_t begin = cut(part), end = cut(part + 1);
  const SparseRows matrix{end - begin, &offsets_[begin], columns_.data(), weights_.data()};
  if (!order_.empty()) {
    return kernels.multiply_sparse(
        {matrix, dense.data, base.data, base.rows, result.data, width, order_.data() + begin});
  }
  const size_t skipped = std::min(begin, base.rows);
  kernels.multiply_sparse(
      {matrix, dense.data, base[skipped], base.rows - skipped, result[begin], width});
}

// By label propagation: again and again, each row joins the group with most of its weight.
std::vector<uint32_t> SparseMatrix::groups() const {
  constexpr int kRounds = 4;
  std::vector<uint32_t> groups(rows());
  std::iota(groups.begin(), groups.end(), 0);
  std::vector<float> votes(rows());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t row = 0; row < rows(); ++row) {
      const auto first = static_cast<size_t>(offsets_[row]),
                 end = static_cast<size_t>(offsets_[row + 1]);
      uint32_t best = groups[row];
      for (size_t i = first; i < end; ++i) {
        const uint32_t group = groups[columns_[i]];
        if ((votes[group] += weights_[i]) > votes[best]) best = group;
      }
      for (size_t i = first; i < end; ++i) votes[groups[columns_[i]]] = 0;
      groups[row] = best;
    }
  }
  return groups;
}

void SparseMatrix::group_rows() {
  require(rows() == columns() && order_.empty(), "it must be square, and not yet grouped");
  order_.resize(rows());
  std::iota(order_.begin(), order_.end(), 0);
  const std::vector<uint32_t> group_of = groups();
  std::ranges::stable_sort(order_, {}, [&](uint32_t row) { return group_of[row]; });
  const auto reordered = [&](const auto& values) {
    std::remove_cvref_t<decltype(values)> result;
    result.reserve(values.size());
    for (uint32_t row : order_) {
      result.insert(result.end(), values.begin() + offsets_[row],
                    values.begin() + offsets_[row + 1]);
    }
    return result;
  };
  columns_ = reordered(columns_);
  weights_ = reordered(weights_);
  std::vector<int64_t> offsets{0};
  for (uint32_t row : order_) offsets.push_back(offsets.back() + offsets_[row + 1] - offsets_[row]);
  offsets_ = std::move(offsets);
}

RowSet::Slot& RowSet::slot_of(Row row) {
  for (size_t at = below(row * kGolden, slots_.size());;
       at = at + 1 == slots_.size() ? 0 : at + 1) {
    if (slots_[at].row == row || slots_[at].row == kNoRow) return slots_[at];
  }
}

void RowSet::add(std::span<const Row> rows, uint32_t* numbers) {
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] != kNoRow, "not a row");
    if (2 * rows_.size() >= slots_.size()) {
      slots_.assign(std::max<size_t>(1024, 4 * slots_.size()), {});
      for (uint32_t number = 0; number < rows_.size(); ++number) {
        slot_of(rows_[number]) = {rows_[number], number};
      }
    }
    Slot& slot = slot_of(rows[i]);
    if (slot.row == kNoRow) {
      slot = {rows[i], static_cast<uint32_t>(rows_.size())};
      rows_.push_back(rows[i]);
    }
    numbers[i] = slot.number;
  }
}

}  // namespace shardwalk

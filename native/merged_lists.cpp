#include "merged_lists.h"

#include <utility>

#include "wide_decoder.h"

namespace shardwalk {
namespace {

// Builds the result a row at a time.
class Merger {
 public:
  Merger(size_t rows, size_t edges, Row column_count, const MergeOptions& options)
      : options_(options), column_count_(column_count) {
    require(options.starts.size() == options.widths.size() &&
                (options.starts.empty() || options.starts.size() == rows),
            "each row needs a window");
    lists_.offsets.reserve(rows + 1);
    lists_.offsets.push_back(0);
    if (options.starts.empty()) resize(edges);
  }

  // `scan` is as EliasFano's. `weights` may be null. The row's edges are numbered from `first`.
  void add_row(size_t degree, uint64_t first, const float* weights, auto scan) {
    const size_t row = lists_.offsets.size() - 1;
    uint64_t start = 0, end = column_count_;
    if (!options_.starts.empty() && options_.widths[row] < column_count_) {
      start = options_.starts[row];
      end = start + options_.widths[row];
      require(start < column_count_, "no such column");
    }
    // The part of a window that wraps around comes first, which keeps the list sorted.
    if (end > column_count_) add_run(degree, first, weights, scan, 0, end - column_count_);
    add_run(degree, first, weights, scan, static_cast<Row>(start), end);
    lists_.offsets.push_back(static_cast<int64_t>(size_));
  }

  // Adds the row faster, if only its columns are wanted and the processor can. Tells whether it
  // did.
  bool add_wide_row([[maybe_unused]] const NeighbourList& list) {
#ifdef __x86_64__
    if (!options_.weights && options_.times.empty() && options_.starts.empty() &&
        WideDecoder::suits(list.layout)) {
      size_ += WideDecoder::distinct(list.layout, list.bytes, lists_.columns.data() + size_);
      lists_.offsets.push_back(static_cast<int64_t>(size_));
      return true;
    }
#endif
    return false;
  }

  MergedLists finish() {
    resize(size_);
    if (!options_.starts.empty()) {
      lists_.columns.shrink_to_fit();
      lists_.weights.shrink_to_fit();
    }
    return std::move(lists_);
  }

 private:
  void add_run(size_t degree, uint64_t first, const float* weights, auto scan, Row start,
               uint64_t end) {
    if (size_ + degree > lists_.columns.size()) resize(size_ + size_ / 2 + degree);
    uint32_t* const columns = lists_.columns.data();
    size_t size = size_;
    Row previous = kNoRow;
    // Repeats come at random, so they are merged without a branch.
    const auto scan_with = [&](auto add_values) {
      scan(start, [&](size_t i, Row column) {
        if (column >= end) return false;
        const bool is_new = column != std::exchange(previous, column);
        size += is_new;
        columns[size - 1] = column;
        add_values(i, size - 1, is_new);
        return true;
      });
    };
    if (options_.weights || !options_.times.empty()) {
      float* const totals = options_.weights ? lists_.weights.data() : nullptr;
      const Recency* const times = options_.times.empty() ? nullptr : &options_.times[0] + first;
      scan_with([&](size_t i, size_t pair, bool is_new) {
        // A new pair's total is still 0.
        if (totals) totals[pair] += weights ? weights[i] : 1;
        if (times) lists_.times[pair] = is_new ? times[i] : std::min(times[i], lists_.times[pair]);
      });
    } else {
      scan_with([](size_t, size_t, bool) {});
    }
    size_ = size;
  }

  void resize(size_t size) {
    lists_.columns.resize(size);
    lists_.weights.resize(options_.weights ? size : 0);
    lists_.times.resize(options_.times.empty() ? 0 : size);
  }

  const MergeOptions& options_;
  const Row column_count_;
  MergedLists lists_;
  size_t size_ = 0;
};

}  // namespace

MergedLists merge_lists(const Adjacency& adjacency, size_t begin, size_t end,
                        const MergeOptions& options) {
  const auto starts = adjacency.starts;
  require(begin <= end && end <= adjacency.sources(), "the nodes are not in this shard");
  require(options.times.empty() || options.times.size() == starts.back().edge,
          "the times do not fit the lists");
  Merger merger(end - begin, starts[end].edge - starts[begin].edge, adjacency.destinations,
                options);
  std::vector<float> weights;
  with_fast_bits([&] {
    for (size_t source = begin; source < end; ++source) {
      const NeighbourList list = adjacency.list(static_cast<Row>(adjacency.first_source + source));
      if (merger.add_wide_row(list)) continue;
      const bool is_weighted = options.weights && list.alias != nullptr;
      if (is_weighted) {
        weights.resize(list.degree);
        alias_chances({list.alias, list.degree}, weights.data());
        for (float& weight : weights) weight *= adjacency.strengths[source];
      }
      merger.add_row(list.degree, starts[source].edge, is_weighted ? weights.data() : nullptr,
                     [&](Row least, auto visit) { list.layout.scan(list.bytes, least, visit); });
    }
  });
  return merger.finish();
}

MergedLists merge_lists(const PlainLists& lists, const MergeOptions& options) {
  const auto& [offsets, columns, weights, column_count] = lists;
  require(!offsets.empty() && offsets.front() >= 0 && std::ranges::is_sorted(offsets) &&
              static_cast<size_t>(offsets.back()) <= columns.size(),
          "the offsets do not fit");
  require((weights.empty() || weights.size() == columns.size()) &&
              (options.times.empty() || options.times.size() == columns.size()),
          "the weights or times do not fit the lists");
  const size_t rows = offsets.size() - 1;
  Merger merger(rows, static_cast<size_t>(offsets.back() - offsets.front()), column_count, options);
  for (size_t row = 0; row < rows; ++row) {
    const auto first = static_cast<size_t>(offsets[row]);
    const auto list = columns.subspan(first, static_cast<size_t>(offsets[row + 1]) - first);
    const auto scan = [&](Row least, auto visit) {
      auto at = least == 0 ? list.begin() : std::ranges::lower_bound(list, least);
      while (at != list.end() && *at < lists.column_count &&
             visit(static_cast<size_t>(at - list.begin()), *at)) {
        ++at;
      }
    };
    merger.add_row(list.size(), first, weights.empty() ? nullptr : weights.data() + first, scan);
  }
  return merger.finish();
}

}  // namespace shardwalk

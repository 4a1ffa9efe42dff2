#include "top_k.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

namespace shardwalk {
namespace {

// The best k items that one query has met so far.
class BestItems {
 public:
  explicit BestItems(size_t k) : heap_(k, {-std::numeric_limits<float>::infinity(), kNoRow}) {}

  void consider(std::span<const float> scores, const Row* items, std::span<const uint32_t> seen) {
    // Once the list has filled, few blocks hold a contender, and this count is vectorised.
    const float floor = heap_.front().score;
    int contenders = 0;
    for (float score : scores) contenders += score > floor;
    for (Row i = 0; contenders > 0; ++i) {
      contenders -= scores[i] > floor;
      if (!(scores[i] > heap_.front().score) || std::ranges::binary_search(seen, items[i])) {
        continue;
      }
      std::ranges::pop_heap(heap_, better);
      heap_.back() = {scores[i], items[i]};
      std::ranges::push_heap(heap_, better);
    }
  }

  void write(uint32_t* best, float* scores = nullptr) {
    std::ranges::sort_heap(heap_, better);
    std::ranges::transform(heap_, best, &Entry::item);
    if (scores != nullptr) std::ranges::transform(heap_, scores, &Entry::score);
  }

 private:
  struct Entry {
    float score;
    Row item;
  };
  static bool better(const Entry& a, const Entry& b) {
    return a.score > b.score || (a.score == b.score && a.item < b.item);
  }

  std::vector<Entry> heap_;  // The worst on top.
};

}  // namespace

void top_k(Matrix<const float> queries, Matrix<const float> items,
           std::span<const int64_t> seen_offsets, std::span<const uint32_t> seen,
           Matrix<uint32_t> best, const Kernels& kernels, const SearchOptions& options) {
  require(queries.columns == items.columns && best.rows == queries.rows && best.columns > 0,
          "the shapes do not fit");
  require(seen_offsets.size() == queries.rows + 1 && std::ranges::is_sorted(seen_offsets) &&
              seen_offsets.front() >= 0 && static_cast<size_t>(seen_offsets.back()) <= seen.size(),
          "bad offsets");
  require(options.scales.empty() || options.scales.size() == items.rows, "bad scales");
  require(options.scores.empty() || options.scores.size() == best.rows * best.columns,
          "bad scores");
  // A block of items and the scores of one group of queries stay in the first cache.
  constexpr size_t kBlock = 4 * kProductColumns, kGroup = 48;
  // For fewer queries than this, transposing a block costs more than the product saves.
  constexpr size_t kFewQueries = 6;
  const size_t total = options.candidates ? options.candidates->size() : items.rows;
  const size_t width = items.columns;
  const bool is_few = queries.rows < kFewQueries;
  std::vector<BestItems> found(queries.rows, BestItems(best.columns));
  std::vector<float> transposed(is_few ? 0 : width * kBlock), scores(kGroup * kBlock);
  Row block[kBlock];
  const float* rows[kBlock];
  for (size_t first = 0; first < total; first += kBlock) {
    const size_t count = std::min(kBlock, total - first);
    for (size_t i = 0; i < kBlock; ++i) {
      const size_t at = first + std::min(i, count - 1);
      block[i] = options.candidates ? (*options.candidates)[at] : static_cast<Row>(at);
      require(block[i] < items.rows, "no such item");
      rows[i] = items[block[i]];
    }
    for (size_t i = 0; !is_few && i < kBlock; ++i) {
      for (size_t c = 0; c < width; ++c) transposed[c * kBlock + i] = rows[i][c];
    }
    for (size_t begin = 0; begin < queries.rows; begin += kGroup) {
      const size_t group = std::min(kGroup, queries.rows - begin);
      if (!is_few) {
        kernels.multiply({queries[begin], queries.stride, 1, transposed.data(), kBlock,
                          scores.data(), kBlock, group, width, kBlock});
      }
      for (size_t query = begin; query < begin + group; ++query) {
        const std::span own = std::span(scores).subspan((query - begin) * kBlock, count);
        if (is_few) kernels.dot_rows(queries[query], width, rows, kBlock, own.data());
        for (size_t i = 0; !options.scales.empty() && i < count; ++i) {
          own[i] *= options.scales[block[i]];
        }
        found[query].consider(
            own, block,
            {seen.begin() + seen_offsets[query], seen.begin() + seen_offsets[query + 1]});
      }
    }
  }
  for (size_t query = 0; query < queries.rows; ++query) {
    found[query].write(best[query],
                       options.scores.empty() ? nullptr : &options.scores[query * best.columns]);
  }
}

void top_k_by_shared_users(std::span<const uint32_t> queries, ListsView items_of,
                           ListsView users_of, ListsView seen, Matrix<uint32_t> best) {
  require(best.rows == queries.size() && best.columns > 0 && !items_of.offsets.empty() &&
              !users_of.offsets.empty(),
          "the shapes do not fit");
  const auto inverse_length = [&](Row item) {
    return 1 / std::sqrt(static_cast<float>(users_of[item].size()));
  };
  // Only the entries that a query touches are visited, and then cleared.
  std::vector<float> likeness(items_of.size()), scores(users_of.size());
  std::vector<Row> alike, scored;
  const auto add = [](std::span<const Row> to, float value, std::vector<float>& sums,
                      std::vector<Row>& touched) {
    for (Row at : to) {
      require(at < sums.size(), "no such node");
      if (sums[at] == 0) touched.push_back(at);
      sums[at] += value;
    }
  };
  for (size_t query = 0; query < queries.size(); ++query) {
    for (Row item : items_of[queries[query]])
      add(users_of[item], inverse_length(item), likeness, alike);
    for (Row user : alike) add(items_of[user], std::exchange(likeness[user], 0.0f), scores, scored);
    BestItems found(best.columns);
    for (Row item : scored) {
      const float score = std::exchange(scores[item], 0.0f) * inverse_length(item);
      found.consider({&score, 1}, &item, seen[query]);
    }
    found.write(best[query]);
    alike.clear();
    scored.clear();
  }
}

}  // namespace shardwalk

#include "top_k.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

namespace shardwalk {
namespace {

class Leaders {
 public:
  explicit Leaders(size_t k) : heap_(k, {-std::numeric_limits<float>::infinity(), kNoRow}) {}

  void consider(std::span<const float> scores, Row first, std::span<const uint32_t> seen) {
    // Once the list has filled, few blocks hold a contender, and this count is vectorised.
    const float floor = heap_.front().score;
    int contenders = 0;
    for (float score : scores) contenders += score > floor;
    for (Row i = 0; contenders > 0; ++i) {
      contenders -= scores[i] > floor;
      if (!(scores[i] > heap_.front().score) || std::ranges::binary_search(seen, first + i)) {
        continue;
      }
      std::ranges::pop_heap(heap_, better);
      heap_.back() = {scores[i], first + i};
      std::ranges::push_heap(heap_, better);
    }
  }

  void write(uint32_t* best) {
    std::ranges::sort_heap(heap_, better);
    std::ranges::transform(heap_, best, &Entry::item);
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
           Matrix<uint32_t> best, const Kernels& kernels) {
  require(queries.columns == items.columns && best.rows == queries.rows && best.columns > 0,
          "the shapes do not fit");
  require(seen_offsets.size() == queries.rows + 1 && std::ranges::is_sorted(seen_offsets) &&
              seen_offsets.front() >= 0 && static_cast<size_t>(seen_offsets.back()) <= seen.size(),
          "bad offsets");
  constexpr size_t kBlock = 4 * kProductColumns;
  std::vector<Leaders> leaders(queries.rows, Leaders(best.columns));
  std::vector<float> transposed(items.columns * kBlock), scores(queries.rows * kBlock);
  for (size_t first = 0; first < items.rows; first += kBlock) {
    const size_t count = std::min(kBlock, items.rows - first);
    for (size_t i = 0; i < count; ++i) {
      for (size_t c = 0; c < items.columns; ++c) transposed[c * kBlock + i] = items[first + i][c];
    }
    kernels.multiply({queries.data, queries.stride, 1, transposed.data(), kBlock, scores.data(),
                      kBlock, queries.rows, items.columns, kBlock});
    for (size_t query = 0; query < queries.rows; ++query) {
      leaders[query].consider(
          std::span(scores).subspan(query * kBlock, count), static_cast<Row>(first),
          {seen.begin() + seen_offsets[query], seen.begin() + seen_offsets[query + 1]});
    }
  }
  for (size_t query = 0; query < queries.rows; ++query) leaders[query].write(best[query]);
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
    Leaders leaders(best.columns);
    for (Row item : scored) {
      const float score = std::exchange(scores[item], 0.0f) * inverse_length(item);
      leaders.consider({&score, 1}, item, seen[query]);
    }
    leaders.write(best[query]);
    alike.clear();
    scored.clear();
  }
}

}  // namespace shardwalk

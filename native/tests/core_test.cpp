// The load and the kernels, on arrays of their exact sizes, where a sanitizer sees each overrun.
#include <cmath>
#include <numeric>

#include "../dense.h"
#include "../dispatch.h"
#include "../ranking.h"
#include "../rows.h"
#include "../skip_gram.h"
#include "../softmax.h"
#include "../sparse.h"
#include "../top_k.h"
#include "../walk.h"
#include "checks.h"
#include "small_graph.h"
#include "table.h"

using namespace shardwalk;
using tests::SmallGraph;
using tests::Table;

namespace {

bool is_near(double found, double wanted) {
  return std::abs(found - wanted) <= 1e-3 * (1 + std::abs(wanted));
}

double dot(const float* a, const float* b, size_t size) {
  return std::inner_product(a, a + size, b, 0.0);
}

void both_selects_find_each_one() {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    const uint64_t word = random_at(seed, 0) & (seed % 2 ? random_at(seed, 1) : ~uint64_t{0});
    for (unsigned bit = 0, rank = 0; bit < 64; ++bit) {
      if ((word >> bit & 1) == 0) continue;
      CHECK(select_one(word, rank) == bit && select_by_table(word, rank) == bit);
      ++rank;
    }
  }
}

void lists_hold_the_edges(const SmallGraph& graph) {
  for (Direction direction : {0, 1}) {
    const Lists lists =
        unpack_lists(graph.shard().adjacency(direction), 0, graph.nodes(), SIZE_MAX);
    std::map<std::pair<Row, Row>, double> found;
    size_t at = 0;
    for (Row node = 0; node < graph.nodes(); ++node) {
      for (uint32_t n = 0; n < lists.degrees[node]; ++n, ++at) {
        found[{node, lists.neighbours[at]}] += lists.weights.empty() ? 1 : lists.weights[at];
      }
    }
    CHECK(found.size() == graph.edges(direction).size());
    for (const auto& [ends, weight] : graph.edges(direction)) CHECK(is_near(found[ends], weight));
  }
}

void sums_are_those_of_the_neighbours(const SmallGraph& graph, size_t dim, const Kernels& kernels) {
  const Table values(graph.nodes(), dim, 1, 1);
  Table sums(graph.nodes(), dim), wanted(graph.nodes(), dim);
  add_neighbour_sums(graph.shard().adjacency(1), 0, 2, values.read(), sums.rows, kernels);
  for (const auto& [ends, weight] : graph.edges(1)) {
    for (size_t i = 0; i < dim; ++i) {
      wanted.rows[ends.first][i] += float(2 * weight) * values.rows[ends.second][i];
    }
  }
  for (size_t i = 0; i < sums.values.size(); ++i) CHECK(is_near(sums.values[i], wanted.values[i]));
}

void skip_gram_lowers_its_loss(const SmallGraph& graph, size_t dim, const Kernels& kernels) {
  const Row nodes = graph.nodes();
  const Walks walks = walk(graph.shard(), {{{0, nodes, {kAnyDirection}}}, 10, 5}, 0, nodes * 4, 64);
  const Grid grid(1, 0, 1, {0, nodes});
  const auto bytes = cut_pairs(walks.nodes, walks.lengths, grid, 3, 0);
  const PairBlock block(bytes[0], grid);
  const NegativeSampler sampler(std::vector<float>(nodes, 1.0f / float(nodes)), grid, 0);
  const size_t padded = divide_up(dim, kRowAlignment) * kRowAlignment;
  Table inputs(nodes, padded, 2, 0.1f), outputs(nodes, padded);
  std::vector<double> losses;
  for (uint64_t pass = 0; pass < 4; ++pass) {
    const SkipGramTask task{{&block}, 0, 1, 0, {0}, sampler, 5, pass % 2 == 1, pass};
    const SkipGramResult result =
        train_skip_gram(task, {inputs.rows, outputs.rows}, 0.05f, kernels);
    losses.push_back(result.loss_sum / double(result.loss_pairs));
  }
  CHECK(losses.back() < losses.front());
}

void the_best_item_has_the_largest_product(size_t count, size_t dim, const Kernels& kernels) {
  const Table queries(7, dim, 3, 1), items(count, dim, 4, 1);
  std::vector<uint32_t> best(7 * 3);
  top_k(queries.read(), items.read(), std::vector<int64_t>(8), {}, {best.data(), 7, 3, 3}, kernels);
  for (size_t query = 0; query < 7; ++query) {
    const double top = dot(queries.rows[query], items.rows[best[query * 3]], dim);
    for (size_t item = 0; item < count; ++item) {
      CHECK(dot(queries.rows[query], items.rows[item], dim) <= top + 1e-4);
    }
  }
}

void the_softmax_loss_is_the_plain_one(size_t count, size_t dim, const Kernels& kernels) {
  Table vectors(3 * count, dim, 5, 1), gradients(3 * count, dim);
  std::vector<uint32_t> rows(3 * count);
  std::iota(rows.begin(), rows.end(), 0);
  for (uint32_t row : rows) {
    const auto length = float(std::sqrt(dot(vectors.rows[row], vectors.rows[row], dim)));
    for (size_t i = 0; i < dim; ++i) vectors.rows[row][i] /= length;
  }
  double wanted = 0;
  for (size_t pair = 0; pair < count; ++pair) {
    const auto odds = [&](size_t other) {
      return std::exp(dot(vectors.rows[pair], vectors.rows[other], dim) / 0.5);
    };
    double total = 0;
    for (size_t negative = 0; negative < count; ++negative) total += odds(2 * count + negative);
    wanted -= std::log(odds(count + pair) / total);
  }
  const std::span<const uint32_t> all(rows);
  const SoftmaxGroup group{vectors.read(), all.first(count), all.subspan(count, count),
                           all.last(count), 0.5f};
  CHECK(is_near(softmax_loss(group, gradients.rows, kernels), wanted));
}

// Row r of the matrix has the columns r and on, so the last row's list ends with the arrays.
void the_ranking_steps_agree_with_each_other(size_t count, size_t dim, const Kernels& kernels) {
  const size_t width = divide_up(dim, kRowAlignment) * kRowAlignment;
  std::vector<int64_t> offsets{0};
  std::vector<uint32_t> columns;
  Table dense(count, count), sparse(count, width), product(count, width), solved(count, width);
  for (uint32_t row = 0; row < count; ++row) {
    for (uint32_t column = row; column < count; ++column) {
      columns.push_back(column);
      dense.rows[row][column] = 1;
    }
    offsets.push_back(int64_t(columns.size()));
  }
  columns.shrink_to_fit();
  const Table vectors(count, width, 6, 0.3f);
  const std::vector<float> ones(count, 1), gram(width, 1);
  const Term terms[] = {{{offsets, columns, {}, ones, ones}, vectors.read()}};
  propagate(terms, {}, sparse.rows, kernels);
  multiply_dense(dense.read(), false, vectors.read(), product.rows, kernels);
  for (size_t i = 0; i < sparse.values.size(); ++i) {
    CHECK(is_near(sparse.values[i], product.values[i]));
  }
  const double before = solve_least_squares(terms, gram, ones, ones, 3, solved.rows, kernels);
  CHECK(is_near(before, double(columns.size())));
  CHECK(solve_least_squares(terms, gram, ones, ones, 0, solved.rows, kernels) < before);

  // A gradient along a unit row changes only its length, and so counts for nothing.
  std::vector<float> scales(count), squares(count);
  normalise(sparse.rows, scales, kernels);
  normalise_backward(sparse.rows, scales, product.rows, kernels);
  for (float value : product.values) CHECK(is_near(value, 0));
  Table values(count, width), means(count, width);
  row_adam(sparse.read(), ones, 0, 0, values.rows, means.rows, squares, kernels);
  CHECK(is_near(dot(values.rows[count - 1], sparse.rows[count - 1], width), -1));
}

}  // namespace

int main() {
  both_selects_find_each_one();
  for (bool weighted : {false, true}) {
    for (uint32_t nodes : {1, 2, 65, 3000}) {
      std::vector<std::string> blocks;
      for (uint64_t seed = 0; seed < 4; ++seed) {
        blocks.push_back(tests::random_lines(seed, nodes * 2, nodes, weighted));
      }
      lists_hold_the_edges(SmallGraph(blocks, weighted));
    }
  }
  const SmallGraph graph({tests::random_lines(9, 500, 100, true)}, true);
  for (const Kernels* kernels : usable_kernels()) {
    for (size_t dim : {1, 7, 16, 33, 64, 130}) {
      sums_are_those_of_the_neighbours(graph, dim, *kernels);
      skip_gram_lowers_its_loss(graph, dim, *kernels);
      for (size_t count : {1, 13, 70}) {
        the_best_item_has_the_largest_product(count, dim, *kernels);
        the_softmax_loss_is_the_plain_one(count, dim, *kernels);
        the_ranking_steps_agree_with_each_other(count, dim, *kernels);
      }
    }
  }
  std::puts("core_test: passed");
}

// Every native call that Python makes from several threads at once, for ThreadSanitizer.
#include <numeric>

#include "../dispatch.h"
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
using tests::on_threads;
using tests::SmallGraph;
using tests::Table;

namespace {

constexpr size_t kThreads = 8, kDim = 32;
// Each exempt race costs the sanitizer a stack trace.
constexpr double kTrainedPairs = 40;

// The threads share the tables without locks, which races.txt exempts.
void walk_and_train(const SmallGraph& graph, const Kernels& kernels) {
  const Row nodes = graph.nodes();
  const WalkPlan plan{{{0, nodes, {kAnyDirection}}}, 10, 5, 0.5f, 2};
  const Walks all = walk(graph.shard(), plan, 0, nodes, 64);
  const Grid grid(1, 0, 1, {0, nodes});
  const auto bytes = cut_pairs(all.nodes, all.lengths, grid, 3, 0);
  const PairBlock block(bytes[0], grid);
  const NegativeSampler sampler(std::vector<float>(nodes, 1.0f / float(nodes)), grid, 0);
  Table inputs(nodes, kDim, 1, 0.1f), outputs(nodes, kDim);
  on_threads(kThreads, [&](size_t thread) {
    CHECK(walk(graph.shard(), plan, 0, nodes, 64).nodes == all.nodes);
    const double share = kTrainedPairs / double(block.size());
    const SkipGramTask task{{&block}, 0, share, 0, {0}, sampler, 5, thread % 2 == 1, thread};
    CHECK(train_skip_gram(task, {inputs.rows, outputs.rows}, 0.01f, kernels).pairs > 0);
  });
}

void step_and_rank(const SmallGraph& graph, const Kernels& kernels) {
  const size_t nodes = graph.nodes(), each = nodes / kThreads;
  std::vector<uint32_t> owners, members, rows(nodes);
  std::iota(rows.begin(), rows.end(), 0);
  for (const auto& [ends, weight] : graph.edges(0)) {
    owners.push_back(ends.first);
    members.push_back(ends.second);
  }
  const SparseMatrix matrix(nodes, nodes, owners, members, std::vector<float>(owners.size(), 1));
  const Table values(nodes, kDim, 2, 0.1f), no_base(0, kDim);
  Table alone(nodes, kDim), together(nodes, kDim), means(nodes, kDim), squares(nodes, kDim);
  matrix.multiply(values.read(), no_base.read(), alone.rows, 0, 1, kernels);
  on_threads(kThreads, [&](size_t part) {
    matrix.multiply(values.read(), no_base.read(), together.rows, part, kThreads, kernels);
  });
  CHECK(together.values == alone.values);

  on_threads(kThreads, [&](size_t part) {
    const auto own = std::span<const uint32_t>(rows).subspan(part * each, each);
    Table gradients(3 * each, kDim), sums(each, kDim);
    softmax_loss({values.read(), own, own, own, 0.5f}, gradients.rows, kernels);
    add_neighbour_sums(graph.shard().adjacency(0), own[0], 1, values.read(), sums.rows, kernels);
    apply_adam({0.1f, 0.9f, 1}, own, sums.read(), together.rows, means.rows, squares.rows);
    std::vector<uint32_t> best(each);
    top_k(sums.read(), values.read(), std::vector<int64_t>(each + 1), {}, {best.data(), each, 1, 1},
          kernels);
  });
  CHECK(together.values != alone.values);
}

}  // namespace

int main() {
  for (bool weighted : {false, true}) {
    std::vector<std::string> blocks;
    for (uint64_t seed = 0; seed < kThreads; ++seed) {
      blocks.push_back(tests::random_lines(seed, 2000, 2000, weighted));
    }
    const SmallGraph graph(blocks, weighted);
    // The sanitizer sees no access wider than the baseline's 16 bytes.
    walk_and_train(graph, *usable_kernels().front());
    step_and_rank(graph, *usable_kernels().front());
  }
  std::puts("threads_test: passed");
}

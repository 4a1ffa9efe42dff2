#include "small_graph.h"

#include <cstdio>
#include <memory>

#include "checks.h"

namespace shardwalk::tests {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

File scratch_file() { return {std::tmpfile(), std::fclose}; }

}  // namespace

SmallGraph::SmallGraph(const std::vector<std::string>& blocks, bool weighted) {
  TextFormat format;
  if (weighted) {
    format.min_fields = format.max_fields = 3;
    format.weight = 2;
  }
  const File spill = scratch_file();
  EdgeLog log(Spill(fileno(spill.get())), weighted);
  IdTable table;
  std::vector<EdgeBatch> batches(blocks.size());
  on_threads(blocks.size(), [&](size_t i) {
    CHECK(parse_edges(blocks[i], 0, format, batches[i]).bad == 0);
    log.add(batches[i], table, table);
  });
  nodes_ = static_cast<Row>(table.size());
  const auto keep = std::make_unique<bool[]>(nodes_);
  std::fill_n(keep.get(), nodes_, true);
  const Numbering order = table.number({keep.get(), nodes_}, 7);

  for (const EdgeBatch& batch : batches) {
    for (size_t i = 0; i < batch.sources.size(); ++i) {
      const Id ends[] = {batch.sources[i], batch.destinations[i]};
      uint32_t numbers[2];
      table.find(ends, numbers);
      const Row from = order.row_of.at(numbers[0]), to = order.row_of.at(numbers[1]);
      directions_[0].edges[{from, to}] += weighted ? batch.weights[i] : 1;
      directions_[1].edges[{to, from}] += weighted ? batch.weights[i] : 1;
    }
  }
  shard_.emplace(std::vector{pack(log, order.row_of, false, blocks.size()),
                             pack(log, order.row_of, true, blocks.size())});
}

Adjacency SmallGraph::pack(const EdgeLog& log, std::span<const Row> row_of, bool flipped,
                           size_t threads) {
  Arrays& arrays = directions_[flipped];
  std::vector<uint64_t> degrees(nodes_);
  const auto records = log.read(0, log.size());
  for (size_t i = flipped; i < records.size(); i += log.record_words()) {
    ++degrees[row_of[records[i]]];
  }
  arrays.strengths.resize(nodes_);
  for (const auto& [ends, weight] : arrays.edges) arrays.strengths[ends.first] += float(weight);
  const auto starts = plan_lists(degrees, nodes_);
  arrays.starts.assign(starts.begin(), starts.end());
  arrays.bytes.resize(starts.back().byte + kBitPadding);
  arrays.alias.resize(log.has_weights() ? log.size() : 0);

  const File bins = scratch_file();
  Packer packer(Spill(fileno(bins.get())), 0, nodes_, arrays.starts, arrays.bytes, arrays.alias,
                97);
  on_threads(threads, [&](size_t part) {
    const uint64_t first = log.size() * part / threads, end = log.size() * (part + 1) / threads;
    packer.scatter(log, first, end - first, flipped, row_of, row_of);
  });
  on_threads(threads, [&](size_t part) {
    for (size_t bin = part; bin < packer.bins(); bin += threads) packer.pack(bin);
  });
  return {0, 0, nodes_, arrays.starts, arrays.bytes, arrays.alias, arrays.strengths};
}

bool SmallGraph::has_edge(Row node, Direction direction, Row other) const {
  if (direction != kAnyDirection) return edges(direction).contains({node, other});
  return has_edge(node, 0, other) || has_edge(node, 1, other);
}

std::string random_lines(uint64_t seed, size_t lines, uint32_t nodes, bool weighted) {
  const auto id = [](uint64_t node) {
    static constexpr const char* kPrefixes[] = {"", "-", "node ", "0"};
    return kPrefixes[node % 4] + std::to_string(node);
  };
  std::string text;
  for (uint64_t line = 0; line < lines; ++line) {
    const uint64_t key = random_at(seed, line);
    text += id(line % 3 == 0 ? 0 : below(key, nodes - nodes / 8)) + '\t';
    text += id(below(mix(key), nodes));
    if (weighted) text += '\t' + std::to_string(1 + key % 9) + ".5";
    text += '\n';
  }
  return text;
}

}  // namespace shardwalk::tests

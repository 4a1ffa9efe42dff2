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
  Spill spill(fileno(scratch_file().get()));
  EdgeLog log(spill, weighted, nullptr);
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

  Spill binned(fileno(scratch_file().get()));
  const BinLayout layout{nodes_, nodes_, 4, log.has_weights()};
  const std::vector<bool> all(layout.bins(), true);
  EdgeBins forward(binned, layout, 256, all), backward(binned, layout, 256, all);
  const size_t threads = blocks.size();
  on_threads(threads, [&](size_t part) {
    const uint64_t first = log.size() * part / threads, end = log.size() * (part + 1) / threads;
    shuffle_edges(log, first, end - first, order.row_of, order.row_of, forward, &backward);
  });
  std::vector<Adjacency> adjacencies;
  for (size_t end : {0, 1}) {
    std::vector<uint64_t> degrees(nodes_);
    const Degrees counted = log.take_degrees(end);
    for (size_t i = 0; i < counted.size(); ++i) degrees[order.row_of[i]] = counted[i];
    Arrays& arrays = directions_[end];
    const auto starts = plan_lists(degrees, nodes_);
    arrays.starts.assign(starts.begin(), starts.end());
    adjacencies.push_back(pack(arrays, layout, binned, end ? backward : forward, threads));
  }
  shard_.emplace(std::move(adjacencies));
}

Adjacency SmallGraph::pack(Arrays& arrays, BinLayout layout, const Spill& spill,
                           const EdgeBins& bins, size_t threads) {
  arrays.strengths.resize(nodes_);
  arrays.bytes.resize(arrays.starts.back().byte + kBitPadding);
  arrays.alias.resize(layout.weighted ? arrays.starts.back().edge : 0);
  const Packer packer(layout, 0, {arrays.starts, arrays.bytes, arrays.alias, {}, arrays.strengths},
                      Weighting::kRaw, {});
  on_threads(threads, [&](size_t part) {
    for (size_t bin = part; bin < layout.bins(); bin += threads) {
      size_t bytes = 0;
      for (const Extent& extent : bins.extents()[bin]) bytes += extent.size;
      std::vector<uint32_t> records(bytes / sizeof(uint32_t));
      spill.read(bins.extents()[bin], reinterpret_cast<std::byte*>(records.data()));
      const std::span<const uint32_t> piece = records;
      packer.pack(bin, {&piece, 1});
    }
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

// Any walks give pairs of their own nodes, and any bytes from a server are refused or train safely.
#include <set>

#include "../dispatch.h"
#include "../skip_gram.h"
#include "../walk.h"
#include "fuzz_input.h"
#include "table.h"

using namespace shardwalk;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  const uint32_t inputs = input.up_to(5u), shift = input.up_to(2u), slices = input.up_to(3u);
  const uint32_t window = input.mostly_up_to(255u), picked = input.up_to(255u);
  const auto key = input.ConsumeIntegral<uint64_t>();
  std::vector<Row> bounds{0};
  for (uint32_t left = slices * input.up_to(2u); left > 0; --left) {
    bounds.push_back(bounds.back() + input.up_to(40u));
  }
  const size_t damaged = input.up_to<size_t>(4000);
  const auto damage = input.ConsumeIntegral<uint8_t>();
  const auto lengths = input.list<uint16_t>(input.up_to<size_t>(5), 100);
  size_t total = input.up_to(40) == 40;
  for (uint16_t length : lengths) total += length;
  // Long walks with a wide window are valid, and only slow.
  if (total * std::min(window, kWidestWindow) > 150'000) return -1;
  const auto nodes = input.list<Row>(total, bounds.back() - 1);

  const auto chances = input.list<uint8_t>(input.up_to<size_t>(250), 255);
  tests::is_accepted([&] {
    const Walks kept = subsample(nodes, lengths, chances, key);
    CHECK(std::accumulate(kept.lengths.begin(), kept.lengths.end(), size_t{0}) ==
          kept.nodes.size());
  });

  tests::is_accepted([&] {
    const Grid grid(inputs, shift, slices, bounds);
    const uint32_t source = picked % inputs, target = picked / 8 % grid.outputs();
    auto bytes = cut_pairs(nodes, lengths, grid, window, key)[source];
    const std::set<Row> known(nodes.begin(), nodes.end());
    const auto [sources, targets] = list_pairs(PairBlock(bytes, grid), grid, source);
    for (Row row : sources) CHECK(known.contains(row) && row % inputs == source);
    for (Row row : targets) CHECK(known.contains(row));

    bytes[damaged % bytes.size()] ^= damage;
    const PairBlock block(bytes, grid);
    const NegativeSampler sampler(std::vector<float>(bounds.back(), 0.01f), grid, target);
    tests::Table own(rows_in(source, inputs, bounds.back()), kRowAlignment, 1, 0.1f);
    tests::Table others(sampler.rows(), kRowAlignment);
    const SkipGramTask task{{&block}, 0, 1, 0, {slices - 1}, sampler, 2, key % 2 == 1, key};
    train_skip_gram(task, {own.rows, others.rows}, 0.01f, *usable_kernels().front());
  });
  return 0;
}

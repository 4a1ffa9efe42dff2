// A shard's arrays as a damaged cache may hold them.
#include "../sparse.h"
#include "fuzz_input.h"

using namespace shardwalk;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  const Row sources = 1 + input.up_to(3u), destinations = 1 + input.mostly_up_to(5000u) % 1'000'000;
  std::vector<uint64_t> degrees(sources);
  for (uint64_t& degree : degrees) degree = input.up_to(300u);
  auto starts = plan_lists(degrees, destinations);
  std::vector<uint8_t> bytes(starts.back().byte + kBitPadding - (input.up_to(40) == 40));
  std::vector<AliasSlot> alias(input.ConsumeBool() ? starts.back().edge : 0);
  if (input.up_to(9) == 9) {
    starts[input.up_to(sources)] = {input.mostly_up_to<uint64_t>(999), input.mostly_up_to(999u)};
  }
  for (AliasSlot& slot : std::span(alias).first(std::min<size_t>(alias.size(), 16))) {
    slot = {std::bit_cast<float>(input.ConsumeIntegral<uint32_t>()), input.mostly_up_to(400u)};
  }
  input.ConsumeData(bytes.data(), bytes.size());
  const std::vector<float> strengths(sources, 1);

  tests::is_accepted([&] {
    const Shard shard({{0, 0, destinations, starts, bytes, alias, strengths}});
    for (Row found : unpack_lists(shard.adjacency(0), 0, sources, 9999).neighbours) {
      CHECK(found < destinations);
    }
    constexpr uint32_t kAsked = 256;
    std::vector<uint32_t> nodes(kAsked), tickets(kAsked), answers(kAsked);
    for (uint32_t i = 0; i < kAsked; ++i) nodes[i] = i % sources, tickets[i] = i << 24 | i;
    const std::vector<Direction> directions(kAsked);
    const auto is_sound = [&](Row row) { return row < destinations || row == kNoRow; };
    shard.answer(Ask::kDraw, {nodes, directions, tickets}, answers.data());
    CHECK(std::ranges::all_of(answers, is_sound));
    shard.answer(Ask::kAtQuantile, {nodes, directions, tickets}, answers.data());
    CHECK(std::ranges::all_of(answers, is_sound));
    for (uint32_t& ticket : tickets) ticket %= destinations;
    shard.answer(Ask::kHasEdge, {nodes, directions, tickets}, answers.data());
  });
  return 0;
}

// Any plan is refused, or gives walks along edges that do not depend on the group's size.
#include <bit>

#include "../walk.h"
#include "fuzz_input.h"
#include "small_graph.h"

using namespace shardwalk;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const tests::SmallGraph graph({tests::random_lines(3, 400, 90, true)}, true);
  tests::Input input(data, size);
  const auto parameter = [&] {
    const uint32_t bits = input.mostly_up_to(3u);
    return bits <= 3 ? std::array{1.0f, 0.25f, 4.0f, 0.5f}[bits] : std::bit_cast<float>(bits);
  };
  WalkPlan plan{
      {}, input.mostly_up_to(12u), input.ConsumeIntegral<uint64_t>(), parameter(), parameter()};
  // Long walks are valid, and only slow.
  if (plan.length > 300 && plan.length <= UINT16_MAX) return -1;
  for (int paths = input.up_to(3); paths > 0; --paths) {
    auto steps = input.list<Direction>(input.up_to<size_t>(3), 2);
    std::replace(steps.begin(), steps.end(), Direction{2}, kAnyDirection);
    plan.metapaths.push_back(
        {input.mostly_up_to(40u), input.mostly_up_to(50u), steps, input.ConsumeBool()});
  }
  const auto first = input.mostly_up_to<uint64_t>(200);
  const uint32_t count = input.up_to(70u), group = input.mostly_up_to(80u);

  Walks walks;
  if (!tests::is_accepted([&] { walks = walk(graph.shard(), plan, first, count, group); })) {
    return 0;
  }
  size_t at = 0;
  for (uint16_t length : walks.lengths) {
    CHECK(2 <= length && length <= plan.length);
    for (size_t step = 1; step < length; ++step) {
      CHECK(
          graph.has_edge(walks.nodes.at(at + step - 1), kAnyDirection, walks.nodes.at(at + step)));
    }
    at += length;
  }
  CHECK(at == walks.nodes.size());
  CHECK(walk(graph.shard(), plan, first, count, 7).nodes == walks.nodes);
  return 0;
}

// What a peer may ask of a shard: draws, edges and lists.
#include "../sparse.h"
#include "fuzz_input.h"
#include "small_graph.h"

using namespace shardwalk;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const tests::SmallGraph plain({tests::random_lines(1, 900, 120, false)}, false);
  static const tests::SmallGraph weighted({tests::random_lines(2, 900, 120, true)}, true);
  tests::Input input(data, size);
  const tests::SmallGraph& graph = input.ConsumeBool() ? plain : weighted;

  tests::is_accepted([&] {
    const auto direction = input.mostly_up_to<Direction>(1);
    const Row begin = input.mostly_up_to(graph.nodes()), end = input.mostly_up_to(graph.nodes());
    const Lists lists =
        unpack_lists(graph.shard().adjacency(direction), begin, end, input.mostly_up_to(999u));
    size_t at = 0;
    for (Row i = 0; i < lists.degrees.size(); ++i) {
      for (uint32_t n = 0; n < lists.degrees[i]; ++n) {
        CHECK(graph.has_edge(begin + i, direction, lists.neighbours.at(at++)));
      }
    }
  });

  const Ask ask = input.PickValueInArray({Ask::kDraw, Ask::kHasEdge, Ask::kAtQuantile});
  const size_t count = input.up_to<size_t>(150);
  const auto nodes = input.list<Row>(count, graph.nodes() - 1);
  auto directions = input.list<Direction>(count + (input.up_to(40) == 40), 2);
  std::replace(directions.begin(), directions.end(), Direction{2}, kAnyDirection);
  const auto arguments = input.list<uint32_t>(count, graph.nodes());
  std::vector<uint32_t> answers(count);
  const Questions questions{nodes, directions, arguments};
  if (!tests::is_accepted([&] { graph.shard().answer(ask, questions, answers.data()); })) return 0;
  for (size_t i = 0; i < count; ++i) {
    if (ask == Ask::kHasEdge) {
      CHECK(answers[i] == graph.has_edge(nodes[i], directions[i], arguments[i]));
    } else {
      CHECK(answers[i] == kNoRow || graph.has_edge(nodes[i], directions[i], answers[i]));
    }
  }
  return 0;
}

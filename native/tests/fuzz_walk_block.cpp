// Any walks from a server are refused, or give pairs of their own nodes in the right bucket.
#include <set>

#include "../pairs.h"
#include "fuzz_input.h"

using namespace shardwalk;

namespace {

struct CheckingSink {
  const std::set<Row>& nodes;
  Grid grid;
  Bucket bucket;
  std::vector<uint32_t> inputs = std::vector<uint32_t>(WalkBlock::kMostInputs);

  uint32_t* open(uint32_t output) {
    CHECK(nodes.contains(output * grid.outputs() + bucket.output));
    return inputs.data();
  }
  void close(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      CHECK(nodes.contains(inputs.at(i) * grid.inputs + bucket.input));
    }
  }
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  const Grid grid{input.mostly_up_to(5u), input.mostly_up_to(2u)};
  const uint32_t window = input.mostly_up_to(255u);
  const Row node_count = input.mostly_up_to(200u);
  const auto key = input.ConsumeIntegral<uint64_t>();
  const uint32_t first = input.up_to(255u), picked = input.up_to(255u);
  const auto lengths = input.list<uint16_t>(input.up_to<size_t>(5), 300);
  size_t total = input.up_to(40) == 40;
  for (uint16_t length : lengths) total += length;
  const auto nodes = input.list<Row>(std::min<size_t>(total, 2000), node_count - 1);

  tests::is_accepted([&] {
    const WalkBlock block(nodes, lengths, node_count, grid, window, key);
    const std::set<Row> known(nodes.begin(), nodes.end());
    CheckingSink sink{known, grid, {picked % grid.inputs, picked / 8 % grid.outputs()}};
    block.scan(sink.bucket, std::min<size_t>(first, block.size()), block.size(), sink);
  });
  return 0;
}

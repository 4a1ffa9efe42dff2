// Any bytes as another server's ids and bins. They are refused, or are used within bounds.
#include "../packer.h"
#include "fuzz_input.h"

using namespace shardwalk;

namespace {

std::vector<uint32_t> some_words(tests::Input& input) {
  std::vector<uint32_t> words(input.up_to<size_t>(40));
  for (uint32_t& word : words) {
    word = input.ConsumeBool() ? input.up_to<uint32_t>(15) : input.ConsumeIntegral<uint32_t>();
  }
  return words;
}

void merge_ids(tests::Input& input) {
  const size_t columns = input.up_to<size_t>(2);
  IdMerger merger(columns, 0);
  const std::vector<uint32_t> words = some_words(input);
  const std::vector<char> text = input.ConsumeRemainingBytes<char>();
  if (!tests::is_accepted([&] { merger.add(words, {text.data(), text.size()}); })) return;
  const size_t count = merger.table.size();
  CHECK(merger.totals.size() == count * columns);
  const auto keep = std::make_unique<bool[]>(count);
  std::fill_n(keep.get(), count, true);
  CHECK(merger.table.number({keep.get(), count}, 3).ids.offsets.size() == count + 1);
}

void pack_bin(tests::Input& input) {
  const BinLayout layout{4, 1 + input.up_to<Row>(kNoRow - 1), 2, input.ConsumeBool(),
                         input.ConsumeBool()};
  std::vector<uint64_t> degrees(1 + input.up_to<size_t>(2));
  for (uint64_t& degree : degrees) degree = input.up_to<uint64_t>(3);
  const auto starts = plan_lists(degrees, layout.destinations);
  std::vector<uint8_t> bytes(starts.back().byte + kBitPadding);
  std::vector<AliasSlot> alias(starts.back().edge * layout.weighted);
  std::vector<Recency> recency(starts.back().edge * layout.timed);
  std::vector<float> strengths(degrees.size());
  const auto weighting = static_cast<Weighting>(input.up_to(2) * layout.weighted);
  const Packer packer(layout, input.up_to<Row>(1), {starts, bytes, alias, recency, strengths},
                      weighting, {});
  const std::vector<uint32_t> words = some_words(input);
  const std::span<const uint32_t> piece = words;
  if (!tests::is_accepted([&] { packer.pack(0, {&piece, 1}); })) return;
  for (size_t i = 0; i < degrees.size(); ++i) CHECK(degrees[i] > 0 || strengths[i] == 0);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  input.ConsumeBool() ? merge_ids(input) : pack_bin(input);
  return 0;
}

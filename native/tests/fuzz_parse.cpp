// Any bytes, in any format. The fast path must agree with the general one.
#include <cmath>

#include "../cells.h"
#include "../float_ids.h"
#include "../node_features.h"
#include "../parse.h"
#include "fuzz_input.h"

using namespace shardwalk;

namespace {

std::string text_of(const EdgeBatch& batch) {
  std::string text;
  for (size_t i = 0; i < batch.sources.size(); ++i) {
    batch.sources[i].append_to(text);
    text += '\0';
    batch.destinations[i].append_to(text);
    text += '\0';
  }
  return text;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  TextFormat format;
  format.separator = input.PickValueInArray({'\t', ',', ';', '|', ' ', ':', '\x01'});
  if (input.ConsumeBool()) {
    format.min_fields = format.max_fields = 3;
    format.weight = 2;
  }
  if (input.up_to(3) == 3) {
    format.min_fields = input.up_to<size_t>(5);
    format.max_fields = input.up_to<size_t>(5);
    format.source = input.up_to<size_t>(4);
    format.where = {{input.up_to<size_t>(4), {"=", "a"}}};
    if (input.ConsumeBool()) format.where = {{input.up_to<size_t>(4), {">=", "2.5"}}};
    format.partition = {"a"};
    format.header = {"a", "b"};
    if (input.ConsumeBool()) format.time = input.up_to<size_t>(4);
    format.day_order = input.PickValueInArray({DayOrder::kUnknown, DayOrder::kDayFirst});
    format.takes_rest = input.ConsumeBool();
  }
  const size_t skip = input.up_to<size_t>(2);
  // On the heap and with no terminator, so that a read past the end is caught.
  const std::vector<char> bytes = input.ConsumeRemainingBytes<char>();
  const std::string_view block(bytes.data(), bytes.size());

  EdgeBatch batch;
  RowCounts counts;
  if (!tests::is_accepted([&] { counts = parse_edges(block, skip, format, batch); })) return 0;
  const size_t lines = count_lines(block) + 1;
  CHECK(lines == 1 + size_t(std::count(block.begin(), block.end(), '\n')));
  CHECK(batch.sources.size() + counts.bad + counts.filtered + counts.empty_id +
            counts.negative_weight <=
        lines);
  CHECK(batch.destinations.size() == batch.sources.size());
  CHECK(batch.weights.size() == (format.weight ? batch.sources.size() : 0));
  for (float weight : batch.weights) CHECK(std::isfinite(weight) && weight >= 0);
  for (const BadLine& bad : counts.examples) CHECK(skip <= bad.line && bad.line < lines);

  CHECK(batch.times.size() == (format.time ? batch.sources.size() : 0));
  if (format.takes_rest) {
    IdTable vocabulary;
    const std::string slots[] = {"1", "a"};
    const FeatureRows rows = read_features(batch.destinations, slots, true, vocabulary);
    CHECK(rows.bad || rows.counts.size() == batch.sources.size());
    for (uint32_t value : rows.values) CHECK(value < vocabulary.size());
    for (float value : rows.dense) CHECK(std::isfinite(value));
    return 0;
  }

  // A row that is parsed alone, with no line end, never takes the fast path.
  const bool has_no_long_row = format.separator == '\t' || block.find('"') == block.npos;
  if (has_no_long_row && skip == 0) {
    EdgeBatch slow;
    uint64_t bad = 0, filtered = 0;
    for (std::string_view rest = block; !rest.empty();) {
      const size_t length = std::min(rest.find('\n'), rest.size());
      const RowCounts one = parse_edges(rest.substr(0, length), 0, format, slow);
      bad += one.bad, filtered += one.filtered;
      rest.remove_prefix(std::min(length + 1, rest.size()));
    }
    CHECK(bad == counts.bad && filtered == counts.filtered && slow.times == batch.times);
    CHECK(text_of(slow) == text_of(batch) && slow.weights == batch.weights);
  }
  CHECK(open_lines(block, format.separator) < lines);

  CHECK(batch.may_hold_text || !has_float_ids(batch.sources));
  const bool is_inexact = floats_to_integers(batch.sources).has_value();
  CHECK(is_inexact == has_float_ids(batch.sources));
  format.is_adjacency = true;
  EdgeBatch lists;
  parse_edges(block, skip, format, lists);
  CHECK(lists.sources.size() == lists.destinations.size());

  std::vector<IdList> columns;
  parse_cells(block, format, columns);
  for (const IdList& column : columns) {
    const IdListView cells{column.text, column.offsets};
    std::vector<uint32_t> sizes;
    cells_as_tokens(cells, '|', sizes);
    CHECK(sizes.size() == cells.size() && cells_as_vectors(cells, 2).size() == 2 * cells.size());
    for (double time : cells_as_times(cells, DayOrder::kMonthFirst)) CHECK(!std::isinf(time));
  }
  return 0;
}

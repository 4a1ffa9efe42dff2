// Embedding lines, and lists of ids with any offsets.
#include <cstring>

#include "../rows.h"
#include "fuzz_input.h"

using namespace shardwalk;

namespace {

void read_and_write_rows(std::string_view text, size_t columns) {
  const auto [ids, values] = parse_rows(text, columns);
  const IdListView view{ids.text, ids.offsets};
  CHECK(values.size() == view.size() * columns);
  const std::string written = format_rows(view, {values.data(), view.size(), columns, columns});
  const auto [again, same] = parse_rows(written, columns);
  CHECK(again.text == ids.text && again.offsets == ids.offsets);
  for (size_t i = 0; i < values.size(); ++i) CHECK(same[i] == values[i] || values[i] != values[i]);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::Input input(data, size);
  const size_t columns = input.up_to<size_t>(3);
  const auto offsets = input.list<uint64_t>(input.up_to<size_t>(6), 30);
  const auto positions = input.list<uint32_t>(input.up_to<size_t>(4), 5);
  const auto lengths = input.list<uint16_t>(input.up_to<size_t>(2), 3);
  const std::vector<char> bytes = input.ConsumeRemainingBytes<char>();
  const IdListView ids{{bytes.data(), bytes.size()}, offsets};

  tests::is_accepted([&] { read_and_write_rows(ids.text, columns); });
  tests::is_accepted([&] {
    const IdList taken = take_ids(ids, positions);
    const IdListView view{taken.text, taken.offsets};
    for (size_t i = 0; i < positions.size(); ++i) CHECK(view[i] == ids[positions[i]]);
    IdTable table;
    table.intern(ids);
    const auto found = table.find(view);
    for (size_t i = 0; i < positions.size(); ++i) CHECK(found[i] < ids.size());
  });
  tests::is_accepted([&] {
    const std::string names[] = {"user", "item"};
    const Row starts[] = {0, 2};
    format_walks(positions, lengths, ids, names, starts);
  });
  return 0;
}

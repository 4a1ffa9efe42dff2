// Packed numbers and 8-bit rows, as a peer may send them.
#include <cmath>

#include "../codecs.h"
#include "fuzz_input.h"

using namespace shardwalk;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tests::is_accepted([&] {
    const auto numbers = unpack_bits({data, size}, 5000);
    CHECK(numbers.size() <= 5000 && unpack_bits(pack_bits(numbers), 5000) == numbers);
  });

  tests::Input input(data, size);
  const auto numbers = input.list<uint32_t>(input.up_to<size_t>(40), input.up_to(70'000u));
  CHECK(unpack_bits(pack_bits(numbers), 40) == numbers);

  const size_t columns = 1 + input.up_to<size_t>(20);
  std::vector<float> row(columns), back(columns), scale(1);
  input.ConsumeData(row.data(), columns * sizeof(float));
  std::vector<int8_t> steps(columns);
  quantise_rows({row.data(), 1, columns, columns}, size, {steps.data(), 1, columns, columns},
                scale);
  dequantise_rows({steps.data(), 1, columns, columns}, scale, {back.data(), 1, columns, columns});
  for (size_t c = 0; c < columns; ++c) {
    if (!std::isfinite(row[c])) CHECK(!std::isfinite(back[c]));
    if (scale[0] < 1e36f) CHECK(std::abs(back[c] - row[c]) <= 1.01f * scale[0] + 1e-35f);
  }
  return 0;
}

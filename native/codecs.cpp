#include "codecs.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "bits.h"
#include "random.h"

namespace shardwalk {
namespace {

template <typename From, typename To>
void require_alike(Matrix<From> from, Matrix<To> to) {
  require(from.rows == to.rows && from.columns == to.columns, "the rows differ in shape");
}

template <typename From, typename To>
void convert(Matrix<From> from, Matrix<To> to, auto each) {
  require_alike(from, to);
  for (size_t row = 0; row < from.rows; ++row) {
    std::transform(from[row], from[row] + from.columns, to[row], each);
  }
}

struct PackedHead {
  uint32_t count, least, width;
};

size_t packed_size(const PackedHead& head) {
  return sizeof head + divide_up(uint64_t{head.count} * head.width, 8) + kBitPadding;
}

}  // namespace

void narrow_rows(Matrix<const float> from, Matrix<uint16_t> to) {
  convert(from, to, [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    // Rounding could carry a NaN over into a zero.
    return static_cast<uint16_t>((value == value ? bits + 0x7fff + (bits >> 16 & 1) : ~0u) >> 16);
  });
}

void widen_rows(Matrix<const uint16_t> from, Matrix<float> to) {
  convert(from, to, [](uint16_t value) { return std::bit_cast<float>(uint32_t{value} << 16); });
}

void quantise_rows(Matrix<const float> from, uint64_t key, Matrix<int8_t> to,
                   std::span<float> scales) {
  require_alike(from, to);
  require(scales.size() == from.rows, "one scale for each row is needed");
  // Rows take their noise from random places in one short list, which keeps the loop vectorised.
  constexpr size_t kNoises = 1024;
  std::vector<float> noise(kNoises + from.columns);
  for (size_t i = 0; i < noise.size(); ++i) noise[i] = 128 + 0.9999f * fraction(random_at(key, i));
  for (size_t row = 0; row < from.rows; ++row) {
    const float* __restrict values = from[row];
    int8_t* __restrict steps = to[row];
    const size_t columns = from.columns;
    int32_t largest = 0;  // Magnitudes sort as their bits do, with NaN last.
    for (size_t c = 0; c < columns; ++c) {
      largest = std::max(largest, std::bit_cast<int32_t>(values[c]) & 0x7fffffff);
    }
    scales[row] = std::bit_cast<float>(largest) / 127;
    if (!std::isnormal(scales[row])) {
      std::fill_n(steps, columns, 0);
      continue;
    }
    const float inverse = 1 / scales[row];
    const float* __restrict added = &noise[below(random_at(~key, row), kNoises)];
    for (size_t c = 0; c < columns; ++c) {
      steps[c] = static_cast<int8_t>(
          std::min(static_cast<int32_t>(values[c] * inverse + added[c]), 255) - 128);
    }
  }
}

void dequantise_rows(Matrix<const int8_t> from, std::span<const float> scales, Matrix<float> to) {
  require_alike(from, to);
  require(scales.size() == from.rows, "one scale for each row is needed");
  for (size_t row = 0; row < from.rows; ++row) {
    std::transform(from[row], from[row] + from.columns, to[row],
                   [scale = scales[row]](int8_t steps) { return scale * steps; });
  }
}

std::vector<uint8_t> pack_bits(std::span<const uint32_t> numbers) {
  require(numbers.size() <= UINT32_MAX, "too many numbers");
  uint32_t least = UINT32_MAX, most = 0;
  for (uint32_t number : numbers)
    least = std::min(least, number + 1), most = std::max(most, number + 1);
  const PackedHead head{static_cast<uint32_t>(numbers.size()), least,
                        static_cast<uint32_t>(std::bit_width(most - least))};
  std::vector<uint8_t> bytes(packed_size(head));
  std::memcpy(bytes.data(), &head, sizeof head);
  BitWriter writer(bytes.data() + sizeof head);
  for (uint32_t number : numbers) writer.write(number + 1 - least, head.width);
  writer.finish();
  return bytes;
}

std::vector<uint32_t> unpack_bits(std::span<const uint8_t> bytes, size_t most) {
  PackedHead head;
  require(bytes.size() >= sizeof head, "the packed numbers are cut short");
  std::memcpy(&head, bytes.data(), sizeof head);
  require(head.width <= 32 && head.count <= most && bytes.size() == packed_size(head),
          "the packed numbers do not fit their length");
  std::vector<uint32_t> numbers(head.count);
  for (uint64_t i = 0; i < head.count; ++i) {
    const uint64_t above = read_bits(bytes.data() + sizeof head, i * head.width, head.width);
    numbers[i] = static_cast<uint32_t>(above) + head.least - 1;
  }
  return numbers;
}

}  // namespace shardwalk

// The short forms in which rows and node numbers travel.
#pragma once

#include <span>
#include <vector>

#include "types.h"

namespace shardwalk {

// To and from bfloat16, rounding to the nearest.
void narrow_rows(Matrix<const float> from, Matrix<uint16_t> to);
void widen_rows(Matrix<const uint16_t> from, Matrix<float> to);

// Eight bits a value, with a scale for each row. Rounding is random, by `key`, and has no bias, so
// a small change to a row that is written back is not always lost. A row that is not finite stays
// so.
void quantise_rows(Matrix<const float> from, uint64_t key, Matrix<int8_t> to,
                   std::span<float> scales);
void dequantise_rows(Matrix<const int8_t> from, std::span<const float> scales, Matrix<float> to);

// Each number in as many bits as the spread of them all needs. kNoRow counts as -1.
std::vector<uint8_t> pack_bits(std::span<const uint32_t> numbers);
// Refuses bytes that pack_bits() cannot have written, or that hold more than `most`.
std::vector<uint32_t> unpack_bits(std::span<const uint8_t> bytes, size_t most);

}  // namespace shardwalk

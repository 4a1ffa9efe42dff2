// Nouns that every part of the native core shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace shardwalk {

// A node's dense number. Rows of one type are contiguous.
using Row = uint32_t;
inline constexpr Row kNoRow = UINT32_MAX;

// A borrowed matrix whose rows lie `stride` elements apart.
template <typename T>
struct Matrix {
  T* data = nullptr;
  size_t rows = 0;
  size_t columns = 0;
  size_t stride = 0;

  T* operator[](size_t row) const { return data + row * stride; }
};

// Guards a boundary. Python sees a ValueError, and a remote caller INVALID_ARGUMENT.
inline void require(bool condition, const char* broken_rule) {
  if (!condition) throw std::invalid_argument(broken_rule);
}

constexpr uint64_t divide_up(uint64_t total, uint64_t step) { return (total + step - 1) / step; }

}  // namespace shardwalk

// The compiler's vector types, as wide as the instruction set being compiled.
// Everything here has internal linkage, so the sets cannot mix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace shardwalk {
namespace {

constexpr size_t kLanes = SHARDWALK_LANES;
constexpr size_t kLineFloats = 16;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

inline Floats load(const float* from) {
  Floats value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
inline void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof value); }
// Keeps the compiler from loading a value again for each use, which x86 has too few ports for.
inline Floats in_register(Floats value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}
inline Floats splat(float value) { return value - Floats{}; }

// Each lane with bit kHalf clear gets two lanes of a, and each other lane two of b.
template <size_t kHalf, size_t... kLane>
inline Floats fold(Floats a, Floats b, std::index_sequence<kLane...>) {
  const Floats straight =
      __builtin_shufflevector(a, b, (kLane & kHalf ? kLanes + kLane : kLane)...);
  const Floats other = __builtin_shufflevector(b, a, (kLane & kHalf ? kLanes + kLane : kLane)...);
  return straight + __builtin_shufflevector(other, other, (kLane ^ kHalf)...);
}

// Lane i of the result is the sum of vectors[i], for kLanes vectors.
template <size_t kHalf = 1>
inline Floats sum_each(const Floats* vectors) {
  if constexpr (kHalf == kLanes) {
    return vectors[0];
  } else {
    return fold<kHalf>(sum_each<2 * kHalf>(vectors), sum_each<2 * kHalf>(vectors + kHalf),
                       std::make_index_sequence<kLanes>{});
  }
}

// Every lane of the result is the sum of all lanes.
template <size_t kHalf = kLanes / 2, size_t... kLane>
inline Floats sum_lanes(Floats values, std::index_sequence<kLane...> lanes) {
  values += __builtin_shufflevector(values, values, (kLane ^ kHalf)...);
  if constexpr (kHalf > 1) return sum_lanes<kHalf / 2>(values, lanes);
  return values;
}
inline Floats sum_lanes(Floats values) {
  return sum_lanes(values, std::make_index_sequence<kLanes>{});
}

// Every lane of the result is the dot product. `width` is a multiple of kLanes.
inline Floats dot(const float* a, const float* b, size_t width) {
  Floats sums = load(a) * load(b);
  for (size_t at = kLanes; at < width; at += kLanes) sums += load(a + at) * load(b + at);
  return sum_lanes(sums);
}

// Within a relative 1e-5 for x in [-80, 80], and clamped outside.
inline Floats exponential(Floats x) {
  x = x < -80.0f ? splat(-80.0f) : x;
  x = x > 80.0f ? splat(80.0f) : x;
  constexpr float kRounder = 12582912.0f;  // Adding it leaves the nearest integer in the low bits.
  const Floats twos = x * 1.44269504f, rounded = twos + kRounder;
  const Floats f = twos - (rounded - kRounder);
  const Floats power =
      1.0f + f * (0.69312420f + f * (0.24022349f + f * (0.05590643f + f * 0.00966637f)));
  return reinterpret_cast<Floats>(reinterpret_cast<Ints>(power) +
                                  (reinterpret_cast<Ints>(rounded) << 23));
}

}  // namespace
}  // namespace shardwalk

// Decodes a packed list sixteen values at a time, on processors with AVX-512 VBMI2.
// One value at a time, that takes longer than a sparse product spends on the value's row.
#pragma once

#include "elias_fano.h"

#ifdef __x86_64__
// The intrinsics of g++ 12 start from undefined vectors, which it then warns about.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace shardwalk {

struct WideDecoder {
  // A value's low bits must lie within four bytes.
  static bool suits(const EliasFano& layout) {
    return __builtin_cpu_supports("avx512vbmi2") && layout.low_bits_ <= 25;
  }

  // Writes the list without its repeats, and returns its length. It keeps EliasFano's promise about
  // damaged lists.
  [[gnu::noinline, gnu::target("avx512bw,avx512vbmi,avx512vbmi2,bmi2")]] static size_t distinct(
      const EliasFano layout, const uint8_t* list, uint32_t* values) {
    using Words = uint32_t __attribute__((vector_size(64)));
    constexpr Words kLanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    constexpr Words kBytes = kLanes * 0x04040404 + 0x03020100;
    const unsigned low_bits = layout.low_bits_;
    const uint64_t bytes = layout.bytes();
    __m512i previous = _mm512_set1_epi32(-1);
    size_t size = 0;
    uint32_t i = 0;
    for (uint64_t position = layout.highs_; i < layout.count_ && position < layout.lows_;
         position += kBitsPerLoad) {
      const uint64_t word = read_bits(list, position, kBitsPerLoad);
      __m512i ones = _mm512_maskz_compress_epi8(word, __m512i(kBytes));
      const uint32_t end = i + std::min<uint32_t>(std::popcount(word), layout.count_ - i);
      while (i < end) {
        const uint32_t count = std::min(end - i, 16u);
        const Words highs = Words(_mm512_cvtepu8_epi32(_mm512_castsi512_si128(ones))) - kLanes +
                            static_cast<uint32_t>(position - layout.highs_ - i);
        const uint64_t first = layout.low_position(i);
        const Words bits = kLanes * low_bits + static_cast<uint32_t>(first % 8);
        const __m512i loaded = _mm512_maskz_loadu_epi8(
            _bzhi_u64(~0ull, std::min<uint64_t>(bytes - first / 8, 64)), list + first / 8);
        const Words lows =
            Words(_mm512_permutexvar_epi8(__m512i((bits >> 3) * 0x01010101 + 0x03020100), loaded));
        const Words joined = highs << low_bits | (lows >> (bits & 7) & ((1u << low_bits) - 1));
        const __m512i found = __m512i(joined < layout.last_ ? joined : layout.last_);
        const __mmask16 is_new = _mm512_mask_cmpneq_epu32_mask(
            low_mask(count), found, _mm512_alignr_epi32(found, previous, 15));
        const unsigned kept = std::popcount(is_new);
        _mm512_mask_storeu_epi32(values + size, low_mask(kept),
                                 _mm512_maskz_compress_epi32(is_new, found));
        previous = _mm512_permutexvar_epi32(_mm512_set1_epi32(count - 1), found);
        ones = _mm512_alignr_epi32(ones, ones, 4);
        size += kept;
        i += count;
      }
    }
    return size;
  }
};

}  // namespace shardwalk
#endif

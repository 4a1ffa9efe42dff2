#include "../codecs.h"

#include "arrays.h"

namespace shardwalk::bindings {

void bind_codecs(nb::module_& module) {
  module.def(
      "narrow_rows",
      [](Rows<const float> from, Rows<uint16_t> to) {
        narrow_rows(matrix_of(from), matrix_of(to));
      },
      "wide"_a, "narrow"_a.noconvert(), WithoutGil());
  module.def(
      "widen_rows",
      [](Rows<const uint16_t> from, Rows<float> to) { widen_rows(matrix_of(from), matrix_of(to)); },
      "narrow"_a, "wide"_a.noconvert(), WithoutGil());
  module.def(
      "quantise_rows",
      [](Rows<const float> from, uint64_t key, Rows<int8_t> to, Vector<float> scales) {
        quantise_rows(matrix_of(from), key, matrix_of(to), span_of(scales));
      },
      "rows"_a, "key"_a, "steps"_a.noconvert(), "scales"_a.noconvert(), WithoutGil());
  module.def(
      "dequantise_rows",
      [](Rows<const int8_t> from, Vector<const float> scales, Rows<float> to) {
        dequantise_rows(matrix_of(from), span_of(scales), matrix_of(to));
      },
      "steps"_a, "scales"_a, "rows"_a.noconvert(), WithoutGil());
  module.def("pack_bits", [](Vector<const uint32_t> numbers) {
    return to_numpy<uint8_t>(without_gil([&] { return pack_bits(span_of(numbers)); }));
  });
  module.def("unpack_bits", [](Vector<const uint8_t> bytes, size_t most) {
    return to_numpy<uint32_t>(without_gil([&] { return unpack_bits(span_of(bytes), most); }));
  });
}

}  // namespace shardwalk::bindings

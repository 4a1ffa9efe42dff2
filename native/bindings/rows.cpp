#include "../rows.h"

#include "../dispatch.h"
#include "../top_k.h"
#include "arrays.h"

namespace shardwalk::bindings {

void bind_rows(nb::module_& module) {
  module.def(
      "randomise_rows",
      [](Rows<float> rows, uint64_t first_row, uint64_t key, float scale) {
        randomise_rows(matrix_of(rows), first_row, key, scale);
      },
      "rows"_a.noconvert(), "first_row"_a, "key"_a, "scale"_a, WithoutGil());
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
  module.def("format_rows", [](Vector<const uint8_t> text, Vector<const uint64_t> offsets,
                               Rows<const float> rows) {
    return to_numpy<uint8_t>(
        without_gil([&] { return format_rows(ids_of(text, offsets), matrix_of(rows)); }));
  });
  module.def("parse_rows", [](nb::bytes text, size_t columns) {
    const std::string_view lines(text.c_str(), text.size());
    auto [ids, values] = without_gil([&] { return parse_rows(lines, columns); });
    auto [id_text, id_offsets] = to_numpy(std::move(ids));
    return std::tuple(id_text, id_offsets, to_numpy<float>(std::move(values)));
  });
  module.def(
      "top_k",
      [](Rows<const float> queries, Rows<const float> items, Vector<const int64_t> seen_offsets,
         Vector<const uint32_t> seen, Rows<uint32_t> best, std::string_view instruction_set) {
        top_k(matrix_of(queries), matrix_of(items), span_of(seen_offsets), span_of(seen),
              matrix_of(best), kernels_named(instruction_set));
      },
      "queries"_a, "items"_a, "seen_offsets"_a, "seen"_a, "best"_a.noconvert(), "instruction_set"_a,
      WithoutGil());
  module.def("format_walks", [](Vector<const Row> nodes, Vector<const uint16_t> lengths,
                                Vector<const uint8_t> text, Vector<const uint64_t> offsets,
                                std::vector<std::string> names, std::vector<Row> starts) {
    return to_numpy<uint8_t>(without_gil([&] {
      return format_walks(span_of(nodes), span_of(lengths), ids_of(text, offsets), names, starts);
    }));
  });
}

}  // namespace shardwalk::bindings

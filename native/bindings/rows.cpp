#include "../rows.h"

#include <nanobind/stl/optional.h>

#include "../dispatch.h"
#include "../top_k.h"
#include "arrays.h"

namespace shardwalk::bindings {

namespace {

using Lists = std::pair<Vector<const int64_t>, Vector<const uint32_t>>;

ListsView view_of(const Lists& lists) { return {span_of(lists.first), span_of(lists.second)}; }

}  // namespace

void bind_rows(nb::module_& module) {
  module.def(
      "randomise_rows",
      [](Rows<float> rows, uint64_t first_row, uint64_t key, float scale) {
        randomise_rows(matrix_of(rows), first_row, key, scale);
      },
      "rows"_a.noconvert(), "first_row"_a, "key"_a, "scale"_a, WithoutGil());
  module.def("format_rows", [](Vector<const uint8_t> text, Vector<const uint64_t> offsets,
                               Rows<const float> rows, char mark) {
    return to_numpy<uint8_t>(
        without_gil([&] { return format_rows(ids_of(text, offsets), matrix_of(rows), mark); }));
  });
  module.def("parse_rows", [](nb::bytes text, size_t columns, char mark) {
    const std::string_view lines(text.c_str(), text.size());
    auto [ids, values] = without_gil([&] { return parse_rows(lines, columns, mark); });
    auto [id_text, id_offsets] = to_numpy(std::move(ids));
    return std::tuple(id_text, id_offsets, to_numpy<float>(std::move(values)));
  });
  module.def(
      "top_k",
      [](Rows<const float> queries, Rows<const float> items, Vector<const int64_t> seen_offsets,
         Vector<const uint32_t> seen, std::optional<Vector<const uint32_t>> candidates,
         Vector<const float> scales, Rows<uint32_t> best, Vector<float> scores,
         std::string_view instruction_set) {
        SearchOptions options{std::nullopt, span_of(scales), span_of(scores)};
        if (candidates) options.candidates = span_of(*candidates);
        const nb::gil_scoped_release release;
        top_k(matrix_of(queries), matrix_of(items), span_of(seen_offsets), span_of(seen),
              matrix_of(best), kernels_named(instruction_set), options);
      },
      "queries"_a, "items"_a, "seen_offsets"_a, "seen"_a, "candidates"_a.none(), "scales"_a,
      "best"_a.noconvert(), "scores"_a.noconvert(), "instruction_set"_a);
  module.def(
      "top_k_by_shared_users",
      [](Vector<const uint32_t> queries, Lists items_of, Lists users_of, Lists seen,
         Rows<uint32_t> best) {
        const nb::gil_scoped_release release;
        top_k_by_shared_users(span_of(queries), view_of(items_of), view_of(users_of), view_of(seen),
                              matrix_of(best));
      },
      "queries"_a, "items_of"_a, "users_of"_a, "seen"_a, "best"_a.noconvert());
  module.def("format_walks", [](Vector<const Row> nodes, Vector<const uint16_t> lengths,
                                Vector<const uint8_t> text, Vector<const uint64_t> offsets,
                                std::vector<std::string> names, std::vector<Row> starts) {
    return to_numpy<uint8_t>(without_gil([&] {
      return format_walks(span_of(nodes), span_of(lengths), ids_of(text, offsets), names, starts);
    }));
  });
}

}  // namespace shardwalk::bindings

#include <malloc.h>
#include <nanobind/stl/array.h>

#include "../packer.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

void bind_ids(nb::module_& module) {
  nb::class_<IdTable>(module, "IdTable")
      .def(nb::init<>())
      .def("__len__", &IdTable::size)
      .def_prop_ro("id_bytes", &IdTable::id_bytes)
      .def_prop_ro("text_ids", &IdTable::text_ids)
      .def(
          "add_end",
          [](IdTable& table, const EdgeBatch& batch, size_t end) {
            const std::vector<Id>& ids = end == 0 ? batch.sources : batch.destinations;
            std::vector<uint32_t> numbers(ids.size());
            {
              const nb::gil_scoped_release release;
              table.intern(ids, numbers.data());
            }
            return to_numpy<uint32_t>(std::move(numbers));
          },
          "batch"_a, "end"_a)
      .def("add_ids",
           [](IdTable& table, Vector<const uint8_t> text, Vector<const uint64_t> offsets) {
             return to_numpy<uint32_t>(
                 without_gil([&] { return table.intern(ids_of(text, offsets)); }));
           })
      .def("find",
           [](const IdTable& table, Vector<const uint8_t> text, Vector<const uint64_t> offsets) {
             return to_numpy<uint32_t>(
                 without_gil([&] { return table.find(ids_of(text, offsets)); }));
           })
      .def(
          "add_nodes",
          [](IdTable& table, const NodeBatch& batch, std::string_view type) -> size_t {
            const auto found = batch.ids_by_type.find(type);
            if (found == batch.ids_by_type.end()) return 0;
            std::vector<uint32_t> numbers(found->second.size());
            table.intern(found->second, numbers.data());
            return numbers.size();
          },
          "batch"_a, "node_type"_a, WithoutGil())
      .def(
          "number",
          [](const IdTable& table, Vector<const bool> keep, uint32_t shard_count) {
            Numbering order = without_gil([&] { return table.number(span_of(keep), shard_count); });
            return std::tuple(to_numpy<Row>(std::move(order.row_of)),
                              to_numpy<Row>(std::move(order.shard_starts)),
                              to_numpy(std::move(order.ids)));
          },
          "keep"_a, "shard_count"_a);

  module.def("take_ids", [](Vector<const uint8_t> text, Vector<const uint64_t> offsets,
                            Vector<const uint32_t> positions) {
    return to_numpy(
        without_gil([&] { return take_ids(ids_of(text, offsets), span_of(positions)); }));
  });
}

void bind_heap(nb::module_& module) {
#ifdef __GLIBC__
  module.def("share_one_heap", [] { mallopt(M_ARENA_MAX, 1); });
  module.def("return_freed_memory", [] { malloc_trim(0); }, WithoutGil());
#else
  module.def("share_one_heap", [] {});
  module.def("return_freed_memory", [] {});
#endif
}

void bind_packing(nb::module_& module) {
  nb::class_<EdgeLog>(module, "EdgeLog")
      .def(
          "__init__",
          [](EdgeLog* log, int descriptor, bool weighted, bool timed) {
            new (log) EdgeLog(Spill(descriptor), weighted, timed);
          },
          "descriptor"_a, "weighted"_a, "timed"_a)
      .def("add", &EdgeLog::add, WithoutGil())
      .def(
          "add_kept",
          [](EdgeLog& log, const EdgeLog& whole, uint64_t first, uint64_t count,
             Vector<const bool> sources, Vector<const bool> destinations) {
            log.add_kept(whole, first, count, span_of(sources), span_of(destinations));
          },
          WithoutGil())
      .def("loops",
           [](const EdgeLog& log, size_t nodes) {
             return to_numpy<uint64_t>(without_gil([&] { return log.loops(nodes); }));
           })
      .def("__len__", &EdgeLog::size)
      .def_prop_ro("zero_weight_edges", &EdgeLog::zero_weight_edges)
      .def_prop_ro("has_weights", &EdgeLog::has_weights)
      .def_prop_ro("fingerprint", &EdgeLog::fingerprint)
      .def_prop_ro("time_fingerprint", &EdgeLog::time_fingerprint)
      .def_prop_ro("record_bytes", [](const EdgeLog& log) { return 4 * log.record_words(); })
      .def("age_limits", &EdgeLog::age_limits, WithoutGil())
      .def("take_end", [](EdgeLog& log, size_t end) {
        auto [counts, weights] = log.take_end(end);
        return std::pair(to_numpy<uint64_t>(std::move(counts)),
                         to_numpy<double>(std::move(weights)));
      });

  module.def("has_weights", [](const EdgeBatch& batch) {
    return std::ranges::any_of(batch.weights, [](float w) { return w != 0 && w != 1; });
  });

  module.attr("BIT_PADDING") = kBitPadding;
  module.def(
      "plan_lists",
      [](Vector<const uint64_t> degrees, Row destinations) {
        return to_numpy<uint64_t>(
            without_gil([&] { return plan_lists(span_of(degrees), destinations); }));
      },
      "degrees"_a, "destinations"_a);

  nb::class_<EdgeSorter>(module, "EdgeSorter")
      .def(
          "__init__",
          [](EdgeSorter* sorter, int descriptor, const EdgeLog& like, Row destinations,
             Vector<const uint64_t> starts, uint64_t bin_edges) {
            new (sorter) EdgeSorter(Spill(descriptor), 0, destinations,
                                    structs_of<const ListStart>(starts), like.layout(), bin_edges);
          },
          "descriptor"_a, "like"_a, "destinations"_a, "starts"_a.noconvert(), "bin_edges"_a,
          nb::keep_alive<1, 5>())
      .def(
          "scatter",
          [](EdgeSorter& sorter, const EdgeLog& log, uint64_t first, uint64_t count, bool flipped,
             Vector<const Row> source_rows, Vector<const Row> destination_rows) {
            sorter.scatter(log, first, count, flipped, span_of(source_rows),
                           span_of(destination_rows));
          },
          WithoutGil())
      .def_prop_ro("bins", &EdgeSorter::bins)
      .def("reweigh", &EdgeSorter::reweigh, "bin"_a, "logarithm"_a, "out"_a, WithoutGil());

  nb::class_<Packer, EdgeSorter>(module, "Packer")
      .def(
          "__init__",
          [](Packer* packer, int descriptor, Row first_source, Row destinations,
             Vector<const uint64_t> starts, Vector<uint8_t> bytes, Vector<uint64_t> alias,
             uint64_t bin_edges, Vector<Recency> recency, const AgeLimits& age_limits) {
            new (packer)
                Packer(Spill(descriptor), first_source, destinations,
                       structs_of<const ListStart>(starts), span_of(bytes),
                       structs_of<AliasSlot>(alias), bin_edges, span_of(recency), age_limits);
          },
          "descriptor"_a, "first_source"_a, "destinations"_a, "starts"_a.noconvert(),
          "packed"_a.noconvert(), "alias"_a.noconvert(), "bin_edges"_a, "recency"_a.noconvert(),
          "age_limits"_a, nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>(),
          nb::keep_alive<1, 9>())
      .def("pack", &Packer::pack, WithoutGil());
}

}  // namespace

void bind_loading(nb::module_& module) {
  bind_ids(module);
  bind_heap(module);
  bind_packing(module);
}

}  // namespace shardwalk::bindings

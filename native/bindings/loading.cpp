#include <malloc.h>
#include <nanobind/stl/array.h>

#include <climits>

#include "../packer.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

std::vector<std::span<const uint32_t>> spans_of(const std::vector<Vector<const uint32_t>>& arrays) {
  std::vector<std::span<const uint32_t>> spans;
  for (const auto& array : arrays) spans.push_back(span_of(array));
  return spans;
}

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
          "take_records",
          [](IdTable& table, uint32_t shard_count, std::vector<Vector<const uint32_t>> counts) {
            IdRecords records =
                without_gil([&] { return table.take_records(shard_count, spans_of(counts)); });
            return std::tuple(to_numpy<uint32_t>(std::move(records.words)),
                              to_numpy<uint8_t>(std::move(records.text)),
                              to_numpy<uint64_t>(std::move(records.starts)),
                              to_numpy<uint64_t>(std::move(records.text_starts)),
                              to_numpy<uint32_t>(std::move(records.place_of)));
          },
          "shard_count"_a, "counts"_a)
      .def(
          "number",
          [](const IdTable& table, Vector<const bool> keep, uint32_t shard_count) {
            Numbering order = without_gil([&] { return table.number(span_of(keep), shard_count); });
            return std::tuple(to_numpy<Row>(std::move(order.row_of)),
                              to_numpy<Row>(std::move(order.shard_starts)),
                              to_numpy(std::move(order.ids)));
          },
          "keep"_a, "shard_count"_a);

  module.attr("ID_WORDS") = IdRecords::kIdWords;
  nb::class_<IdMerger>(module, "IdMerger")
      .def(nb::init<size_t, size_t>(), "columns"_a, "expected"_a, WithoutGil())
      .def("add",
           [](IdMerger& merger, Vector<const uint32_t> words, Vector<const uint8_t> text) {
             return to_numpy<uint32_t>(without_gil([&] {
               return merger.add(span_of(words),
                                 {reinterpret_cast<const char*>(text.data()), text.size()});
             }));
           })
      .def_ro("table", &IdMerger::table)
      .def("take_totals",
           [](IdMerger& merger) { return to_numpy<uint64_t>(std::move(merger.totals)); });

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
  module.def("keep_freed_memory", [] {
    // The first is as high as glibc would raise it by itself.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
  });
#else
  module.def("share_one_heap", [] {});
  module.def("return_freed_memory", [] {});
  module.def("keep_freed_memory", [] {});
#endif
}

void bind_scanning(nb::module_& module) {
  nb::class_<Spill>(module, "Spill")
      .def(nb::init<int>(), "descriptor"_a)
      .def_prop_ro("size", &Spill::size)
      .def("truncate", &Spill::truncate, WithoutGil())
      .def(
          "append",
          [](Spill& spill, Vector<const uint8_t> bytes) {
            return spill.append(std::as_bytes(span_of(bytes)));
          },
          "data"_a.noconvert(), WithoutGil())
      .def(
          "read",
          [](const Spill& spill, Vector<const uint64_t> places, Vector<uint8_t> out) {
            const auto extents = structs_of<const Extent>(places);
            uint64_t left = out.size();
            for (const Extent& extent : extents) {
              require(extent.size <= left, "the extents do not fit the array");
              left -= extent.size;
            }
            spill.read(extents, reinterpret_cast<std::byte*>(out.data()));
          },
          "extents"_a, "out"_a.noconvert(), WithoutGil());

  nb::class_<TimeSample>(module, "TimeSample")
      .def(nb::init<>())
      .def("add",
           [](TimeSample& sample, Vector<const uint64_t> entries) {
             sample.add(structs_of<const TimeSample::Entry>(entries));
           })
      .def("entries", [](TimeSample& sample) { return to_numpy<uint64_t>(sample.entries()); })
      .def("age_limits", &TimeSample::age_limits, WithoutGil());

  nb::class_<EdgeLog>(module, "EdgeLog")
      .def(nb::init<Spill&, bool, TimeSample*>(), "spill"_a, "weighted"_a, "times"_a.none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("add", &EdgeLog::add, WithoutGil())
      .def("discard_from", &EdgeLog::discard_from, WithoutGil())
      .def(
          "recount",
          [](EdgeLog& log, Vector<const Row> sources, Vector<const Row> destinations) {
            log.recount(span_of(sources), span_of(destinations));
          },
          WithoutGil())
      .def("loops",
           [](const EdgeLog& log, size_t nodes) {
             return to_numpy<uint32_t>(without_gil([&] { return log.loops(nodes); }));
           })
      .def("take_degrees",
           [](EdgeLog& log, size_t end) { return to_numpy<uint32_t>(log.take_degrees(end)); })
      .def("__len__", &EdgeLog::size)
      .def_prop_ro("zero_weight_edges", &EdgeLog::zero_weight_edges)
      .def_prop_ro("has_weights", &EdgeLog::has_weights)
      .def_prop_ro("fingerprint", &EdgeLog::fingerprint)
      .def_prop_ro("time_fingerprint", &EdgeLog::time_fingerprint);

  module.def("has_weights", [](const EdgeBatch& batch) {
    return std::ranges::any_of(batch.weights, [](float w) { return w != 0 && w != 1; });
  });
}

void bind_packing(nb::module_& module) {
  module.attr("BIT_PADDING") = kBitPadding;
  module.def(
      "plan_lists",
      [](Vector<const uint64_t> degrees, Row destinations) {
        return to_numpy<uint64_t>(
            without_gil([&] { return plan_lists(span_of(degrees), destinations); }));
      },
      "degrees"_a, "destinations"_a);

  nb::class_<BinLayout>(module, "BinLayout")
      .def(
          "__init__",
          [](BinLayout* layout, Row sources, Row destinations, unsigned shift, bool weighted,
             bool timed) { new (layout) BinLayout{sources, destinations, shift, weighted, timed}; },
          "sources"_a, "destinations"_a, "shift"_a, "weighted"_a, "timed"_a)
      .def_ro("shift", &BinLayout::shift)
      .def_prop_ro("bins", &BinLayout::bins)
      .def_prop_ro("record_bytes", [](const BinLayout& one) { return 4 * one.record().words(); });

  nb::class_<EdgeBins>(module, "EdgeBins")
      .def(nb::init<Spill&, BinLayout, uint64_t, std::vector<bool>>(), "spill"_a, "layout"_a,
           "extent_bytes"_a, "wanted"_a, nb::keep_alive<1, 2>())
      .def(
          "extents",
          [](const EdgeBins& bins) {
            std::vector<uint64_t> flat;
            for (uint64_t bin = 0; bin < bins.extents().size(); ++bin) {
              for (auto [offset, size] : bins.extents()[bin]) {
                flat.insert(flat.end(), {bin, offset, size});
              }
            }
            return to_numpy<uint64_t>(std::move(flat));
          },
          "The bin, the offset and the size of each extent, in the order of the bins.");

  module.def(
      "shuffle_edges",
      [](const EdgeLog& log, uint64_t first, uint64_t count, Vector<const Row> source_rows,
         Vector<const Row> destination_rows, EdgeBins& forward, EdgeBins* backward) {
        shuffle_edges(log, first, count, span_of(source_rows), span_of(destination_rows), forward,
                      backward);
      },
      "log"_a, "first"_a, "count"_a, "source_rows"_a, "destination_rows"_a, "forward"_a,
      "backward"_a.none(), WithoutGil());

  nb::enum_<Weighting>(module, "Weighting")
      .value("RAW", Weighting::kRaw)
      .value("LOG", Weighting::kLog)
      .value("NONE", Weighting::kNone);

  module.def(
      "pack_bin",
      [](BinLayout layout, Row first_source, Weighting weighting, const AgeLimits& age_limits,
         Vector<const uint64_t> starts, Vector<uint8_t> bytes, Vector<uint64_t> alias,
         Vector<Recency> recency, Vector<float> strengths, size_t bin,
         std::vector<Vector<const uint32_t>> pieces) {
        const PackedArrays arrays{structs_of<const ListStart>(starts), span_of(bytes),
                                  structs_of<AliasSlot>(alias), span_of(recency),
                                  span_of(strengths)};
        return without_gil([&] {
          return Packer(layout, first_source, arrays, weighting, age_limits)
              .pack(bin, spans_of(pieces));
        });
      },
      "layout"_a, "first_source"_a, "weighting"_a, "age_limits"_a, "starts"_a.noconvert(),
      "packed"_a.noconvert(), "alias"_a.noconvert(), "recency"_a.noconvert(),
      "strengths"_a.noconvert(), "bin"_a, "pieces"_a);
}

}  // namespace

void bind_loading(nb::module_& module) {
  bind_ids(module);
  bind_heap(module);
  bind_scanning(module);
  bind_packing(module);
}

}  // namespace shardwalk::bindings

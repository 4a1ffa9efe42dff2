#include "../parse.h"
#include "arrays.h"

namespace shardwalk::bindings {

void bind_parsing(nb::module_& module) {
  nb::class_<BadLine> bad_line(module, "BadLine");
  nb::enum_<BadLine::Cause>(bad_line, "Cause")
      .value("FIELD_COUNT", BadLine::kFieldCount)
      .value("MISSING_VALUE", BadLine::kMissingValue)
      .value("BAD_WEIGHT", BadLine::kBadWeight);
  bad_line.def_ro("line", &BadLine::line).def_ro("cause", &BadLine::cause);

  nb::class_<EdgeBatch>(module, "EdgeBatch")
      .def(nb::init<>())
      .def("__len__", [](const EdgeBatch& batch) { return batch.sources.size(); })
      .def(
          "parse",
          [](EdgeBatch& batch, std::string_view block, char separator, bool weighted) {
            return parse_edges(block, separator, weighted, batch);
          },
          "block"_a, "separator"_a, "weighted"_a, nb::keep_alive<1, 2>(), WithoutGil())
      .def(
          "add_numbers",
          [](EdgeBatch& batch, Vector<const uint64_t> sources, Vector<const uint64_t> destinations,
             Vector<const float> weights) {
            batch.sources.reserve(sources.size());
            batch.destinations.reserve(destinations.size());
            for (uint64_t id : span_of(sources)) batch.sources.push_back(Id::of(id));
            for (uint64_t id : span_of(destinations)) batch.destinations.push_back(Id::of(id));
            batch.weights.insert(batch.weights.end(), weights.data(),
                                 weights.data() + weights.size());
          },
          "sources"_a, "destinations"_a, "weights"_a, WithoutGil());

  nb::class_<NodeBatch>(module, "NodeBatch")
      .def(nb::init<>())
      .def(
          "parse",
          [](NodeBatch& batch, std::string_view block, char separator) {
            return parse_nodes(block, separator, batch);
          },
          "block"_a, "separator"_a, nb::keep_alive<1, 2>(), WithoutGil());
}

}  // namespace shardwalk::bindings

// Binds the text parser, and the batches that every reader fills.
#include "../cells.h"
#include "../float_ids.h"
#include "../node_features.h"
#include "../parse.h"
#include "../times.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

std::vector<Id>& ids_at(EdgeBatch& batch, size_t end) {
  return end == 0 ? batch.sources : batch.destinations;
}

template <typename Integer>
void add_integers(EdgeBatch& batch, size_t end, Vector<const Integer> numbers) {
  std::vector<Id>& ids = ids_at(batch, end);
  ids.reserve(ids.size() + numbers.size());
  for (Integer number : span_of(numbers)) ids.push_back(Id::of(number));
}

void bind_text(nb::module_& module) {
  module.attr("LONGEST_ID") = kLongestId;
  module.attr("BAD_LINE_EXAMPLES") = RowCounts::kExamples;
  nb::class_<BadLine> bad_line(module, "BadLine");
  nb::enum_<BadLine::Cause>(bad_line, "Cause")
      .value("FIELD_COUNT", BadLine::kFieldCount)
      .value("BAD_QUOTE", BadLine::kBadQuote)
      .value("LONG_ID", BadLine::kLongId)
      .value("BAD_WEIGHT", BadLine::kBadWeight)
      .value("BAD_TIME", BadLine::kBadTime)
      .value("NOT_COMPARABLE", BadLine::kNotComparable);
  bad_line.def_ro("line", &BadLine::line).def_ro("cause", &BadLine::cause);

  nb::class_<RowCounts>(module, "RowCounts")
      .def_ro("filtered", &RowCounts::filtered)
      .def_ro("empty_id", &RowCounts::empty_id)
      .def_ro("negative_weight", &RowCounts::negative_weight)
      .def_ro("bad", &RowCounts::bad)
      .def_ro("examples", &RowCounts::examples);

  nb::class_<Comparison>(module, "Comparison")
      .def(nb::init<std::string_view, std::string>(), "sign"_a, "constant"_a)
      .def("holds", &Comparison::holds)
      .def(
          "holds_each",
          [](const Comparison& comparison, Vector<const uint8_t> text,
             Vector<const uint64_t> offsets) {
            return to_numpy<int8_t>(without_gil([&] {
              const IdListView fields = ids_of(text, offsets);
              std::vector<int8_t> results(fields.size());
              for (size_t i = 0; i < results.size(); ++i) {
                const auto holds = comparison.holds(fields[i]);
                results[i] = holds ? *holds : -1;
              }
              return results;
            }));
          },
          "1 where it holds, 0 where it does not, and -1 where the field cannot be compared.");

  nb::enum_<DayOrder>(module, "DayOrder")
      .value("UNKNOWN", DayOrder::kUnknown)
      .value("MONTH_FIRST", DayOrder::kMonthFirst)
      .value("DAY_FIRST", DayOrder::kDayFirst);

  nb::class_<TextFormat>(module, "TextFormat")
      .def(nb::init<>())
      .def_rw("separator", &TextFormat::separator)
      .def_rw("min_fields", &TextFormat::min_fields)
      .def_rw("max_fields", &TextFormat::max_fields)
      .def_rw("partition", &TextFormat::partition)
      .def_rw("source", &TextFormat::source)
      .def_rw("destination", &TextFormat::destination)
      .def_rw("weight", &TextFormat::weight)
      .def_rw("time", &TextFormat::time)
      .def_rw("day_order", &TextFormat::day_order)
      .def_rw("allows_no_time", &TextFormat::allows_no_time)
      .def_rw("allows_bad_time", &TextFormat::allows_bad_time)
      .def_rw("where", &TextFormat::where)
      .def_rw("header", &TextFormat::header)
      .def_rw("takes_rest", &TextFormat::takes_rest)
      .def_rw("is_adjacency", &TextFormat::is_adjacency);

  module.def("parse_time", &parse_time);

  module.def("count_lines", &count_lines, WithoutGil());
  module.def("open_lines", &open_lines, WithoutGil());
  module.def(
      "first_rows",
      [](std::string_view block, char separator, size_t most) {
        std::vector<std::pair<size_t, std::vector<std::string>>> rows;
        Unescaped unescaped;
        Fields row;
        for (size_t line = 0; !block.empty() && rows.size() < most; line += row.lines) {
          take_row(block, separator, row, unescaped);
          if (row.bad_quote) row.values.resize(1);
          if (row.filled > 0) rows.push_back({line, {row.values.begin(), row.values.end()}});
        }
        return rows;
      },
      "block"_a, "separator"_a, "most"_a,
      "The line and fields of each row that is not empty. One with a bad quote keeps one field.");
}

void bind_cells(nb::module_& module) {
  using Text = Vector<const uint8_t>;
  using Offsets = Vector<const uint64_t>;
  module.def("parse_cells", [](std::string_view block, const TextFormat& format) {
    std::vector<IdList> cells;
    RowCounts counts = without_gil([&] { return parse_cells(block, format, cells); });
    std::vector<std::pair<Vector<uint8_t>, Vector<uint64_t>>> columns;
    for (IdList& column : cells) columns.push_back(to_numpy(std::move(column)));
    return std::pair(std::move(columns), std::move(counts));
  });
  module.def("cells_as_numbers", [](Text text, Offsets offsets) {
    return to_numpy<double>(without_gil([&] { return cells_as_numbers(ids_of(text, offsets)); }));
  });
  module.def("cells_as_times", [](Text text, Offsets offsets, DayOrder order) {
    return to_numpy<double>(
        without_gil([&] { return cells_as_times(ids_of(text, offsets), order); }));
  });
  module.def("cells_as_vectors", [](Text text, Offsets offsets, size_t width) {
    return to_numpy<float>(
        without_gil([&] { return cells_as_vectors(ids_of(text, offsets), width); }));
  });
  module.def("cells_as_tokens", [](Text text, Offsets offsets, char separator) {
    std::vector<uint32_t> counts;
    IdList tokens =
        without_gil([&] { return cells_as_tokens(ids_of(text, offsets), separator, counts); });
    return std::pair(to_numpy(std::move(tokens)), to_numpy<uint32_t>(std::move(counts)));
  });
}

void bind_batches(nb::module_& module) {
  nb::class_<EdgeBatch>(module, "EdgeBatch")
      .def(nb::init<>())
      .def("__len__", [](const EdgeBatch& batch) { return batch.sources.size(); })
      .def(
          "parse",
          [](EdgeBatch& batch, std::string_view block, size_t skip, const TextFormat& format) {
            return parse_edges(block, skip, format, batch);
          },
          "block"_a, "skip"_a, "format"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
          WithoutGil())
      .def(
          "parse_rows",
          [](EdgeBatch& batch, std::vector<std::vector<std::string>> rows,
             const TextFormat& format) { return parse_rows(std::move(rows), format, batch); },
          "rows"_a, "format"_a, nb::keep_alive<1, 3>(), WithoutGil())
      .def("add_reverses", &EdgeBatch::add_reverses, WithoutGil())
      .def(
          "has_float_ids",
          [](EdgeBatch& batch, size_t end) {
            return batch.may_hold_text && has_float_ids(ids_at(batch, end));
          },
          WithoutGil())
      .def(
          "has_only_whole_numbers",
          [](EdgeBatch& batch, size_t end) {
            return !batch.may_hold_text || are_whole_numbers(ids_at(batch, end));
          },
          WithoutGil())
      .def(
          "floats_to_integers",
          [](EdgeBatch& batch, size_t end) { return floats_to_integers(ids_at(batch, end)); },
          WithoutGil())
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
          "sources"_a, "destinations"_a, "weights"_a, WithoutGil())
      // A table fills a batch column by column. End 0 is the source, and end 1 the destination.
      .def("add_signed", &add_integers<int64_t>, "end"_a, "ids"_a.noconvert(), WithoutGil())
      .def("add_unsigned", &add_integers<uint64_t>, "end"_a, "ids"_a.noconvert(), WithoutGil())
      .def(
          "add_texts",
          [](EdgeBatch& batch, size_t end, Vector<const uint8_t> text,
             Vector<const uint64_t> offsets) {
            const IdListView texts = ids_of(text, offsets);
            batch.may_hold_text = true;
            std::vector<Id>& ids = ids_at(batch, end);
            ids.reserve(ids.size() + texts.size());
            for (size_t i = 0; i < texts.size(); ++i) ids.push_back(Id::of(texts[i]));
          },
          "end"_a, "text"_a.noconvert(), "offsets"_a, nb::keep_alive<1, 3>(), WithoutGil())
      .def("add_times",
           [](EdgeBatch& batch, Vector<const double> times) {
             batch.times.insert(batch.times.end(), times.data(), times.data() + times.size());
           })
      .def("weights", [](const EdgeBatch& batch) { return to_numpy<float>(batch.weights); })
      .def("times", [](const EdgeBatch& batch) { return to_numpy<double>(batch.times); })
      .def("lots",
           [](const EdgeBatch& batch, uint64_t seed) {
             return to_numpy<float>(without_gil([&] { return batch.lots(seed); }));
           })
      .def(
          "keep_only",
          [](EdgeBatch& batch, Vector<const bool> kept) { batch.keep_only(span_of(kept)); },
          WithoutGil())
      .def(
          "take_out",
          [](EdgeBatch& batch, Vector<const bool> taken) {
            return without_gil([&] { return batch.take_out(span_of(taken)); });
          },
          nb::keep_alive<0, 1>())
      .def("ids",
           [](EdgeBatch& batch, size_t end) {
             return to_numpy(without_gil([&] { return spell(ids_at(batch, end)); }));
           })
      .def("features",
           [](const EdgeBatch& batch, std::vector<std::string> slots, bool dense,
              IdTable& vocabulary) {
             FeatureRows rows = without_gil(
                 [&] { return read_features(batch.destinations, slots, dense, vocabulary); });
             return std::tuple(to_numpy<uint32_t>(std::move(rows.counts)),
                               to_numpy<uint32_t>(std::move(rows.values)),
                               to_numpy<uint32_t>(std::move(rows.widths)),
                               to_numpy<float>(std::move(rows.dense)), rows.by_slot, rows.bad);
           })
      .def("add_weights", [](EdgeBatch& batch, Vector<const float> weights) {
        batch.weights.insert(batch.weights.end(), weights.data(), weights.data() + weights.size());
      });
}

}  // namespace

void bind_parsing(nb::module_& module) {
  bind_text(module);
  bind_cells(module);
  bind_batches(module);
}

}  // namespace shardwalk::bindings

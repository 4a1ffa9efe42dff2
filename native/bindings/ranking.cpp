// Binds the work of the ranking models.
#include "../ranking.h"

#include "../dense.h"
#include "../dispatch.h"
#include "../merged_lists.h"
#include "../shard.h"
#include "../softmax.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

using Values = Vector<const float>;
// Offsets, columns, weights, row factors and column factors.
using EntryArrays = std::tuple<Vector<const int64_t>, Vector<const uint32_t>, std::optional<Values>,
                               std::optional<Values>, std::optional<Values>>;
using TermArrays = std::vector<std::pair<EntryArrays, Rows<const float>>>;

template <typename T>
std::span<T> span_or_empty(const std::optional<Vector<T>>& values) {
  return values ? span_of(*values) : std::span<T>();
}

Entries entries_of(const EntryArrays& arrays) {
  const auto& [offsets, columns, weights, row_factors, column_factors] = arrays;
  return {span_of(offsets), span_of(columns), span_or_empty(weights), span_or_empty(row_factors),
          span_or_empty(column_factors)};
}

std::vector<Term> terms_of(const TermArrays& arrays) {
  std::vector<Term> terms;
  for (const auto& [entries, vectors] : arrays) {
    terms.push_back({entries_of(entries), matrix_of(vectors)});
  }
  return terms;
}

using Times = std::optional<Vector<const Recency>>;
// Each row's start and width.
using Windows = std::optional<std::pair<Vector<const uint32_t>, Vector<const uint32_t>>>;

// Returns offsets, columns, weights and times.
auto merged(bool with_weights, const Times& times, const Windows& windows, const auto&... source) {
  MergeOptions options{with_weights, span_or_empty(times), {}, {}};
  if (windows) options.starts = span_of(windows->first), options.widths = span_of(windows->second);
  MergedLists lists = without_gil([&] { return merge_lists(source..., options); });
  return std::tuple(
      to_numpy<int64_t>(std::move(lists.offsets)), to_numpy<uint32_t>(std::move(lists.columns)),
      to_numpy<float>(std::move(lists.weights)), to_numpy<Recency>(std::move(lists.times)));
}

void bind_lists(nb::module_& module) {
  module.def(
      "merge_packed_lists",
      [](const Shard& shard, Direction direction, size_t begin, size_t end, bool with_weights,
         const Times& times, const Windows& windows) {
        return merged(with_weights, times, windows, shard.adjacency(direction), begin, end);
      },
      "shard"_a, "direction"_a, "begin"_a, "end"_a, "with_weights"_a, "times"_a.none(),
      "windows"_a.none());
  module.def(
      "merge_plain_lists",
      [](const Vector<const int64_t>& offsets, const Vector<const uint32_t>& columns,
         const std::optional<Values>& weights, Row column_count, bool with_weights,
         const Times& times, const Windows& windows) {
        return merged(
            with_weights, times, windows,
            PlainLists{span_of(offsets), span_of(columns), span_or_empty(weights), column_count});
      },
      "offsets"_a, "columns"_a, "weights"_a.none(), "column_count"_a, "with_weights"_a,
      "times"_a.none(), "windows"_a.none());
}

void bind_products(nb::module_& module) {
  module.def(
      "multiply_dense",
      [](const Rows<const float>& left, bool transposed, const Rows<const float>& right,
         const Rows<float>& result, std::string_view instruction_set) {
        multiply_dense(matrix_of(left), transposed, matrix_of(right), matrix_of(result),
                       kernels_named(instruction_set));
      },
      "left"_a, "transposed"_a, "right"_a, "result"_a.noconvert(), "instruction_set"_a,
      WithoutGil());
  module.def(
      "propagate",
      [](const TermArrays& terms, const Rows<const float>& base, const Rows<float>& result,
         std::string_view instruction_set) {
        propagate(terms_of(terms), matrix_of(base), matrix_of(result),
                  kernels_named(instruction_set));
      },
      "terms"_a, "base"_a, "result"_a.noconvert(), "instruction_set"_a, WithoutGil());
  module.def(
      "halve",
      [](const Rows<const float>& vectors, const Values& factors, const Rows<uint32_t>& halves,
         std::string_view instruction_set) {
        halve(matrix_of(vectors), span_of(factors), matrix_of(halves),
              kernels_named(instruction_set));
      },
      "vectors"_a, "factors"_a, "halves"_a.noconvert(), "instruction_set"_a, WithoutGil());
  module.def(
      "propagate_halves",
      [](const EntryArrays& entries, const Rows<const uint32_t>& halves,
         const Rows<const float>& base, const Rows<float>& result,
         std::string_view instruction_set) {
        propagate_halves(entries_of(entries), matrix_of(halves), matrix_of(base), matrix_of(result),
                         kernels_named(instruction_set));
      },
      "entries"_a, "halves"_a.noconvert(), "base"_a, "result"_a.noconvert(), "instruction_set"_a,
      WithoutGil());
  module.def(
      "add_sparse_product",
      [](const EntryArrays& left, const EntryArrays& right, const Rows<float>& result) {
        add_sparse_product(entries_of(left), entries_of(right), matrix_of(result));
      },
      "left"_a, "right"_a, "result"_a.noconvert(), WithoutGil());
  module.def(
      "sum_entries",
      [](const EntryArrays& entries, size_t columns, const Vector<float>& sums) {
        sum_entries(entries_of(entries), columns, span_of(sums));
      },
      "entries"_a, "columns"_a, "sums"_a.noconvert(), WithoutGil());
  module.def(
      "add_rows",
      [](const Vector<const Row>& rows, const Rows<const float>& values, const Rows<float>& table) {
        add_rows(span_of(rows), matrix_of(values), matrix_of(table));
      },
      "rows"_a, "values"_a, "table"_a.noconvert(), WithoutGil());
}

void bind_steps(nb::module_& module) {
  module.def(
      "solve_least_squares",
      [](const TermArrays& terms, const Values& gram, const Values& masses, const Values& ridges,
         size_t steps, const Rows<float>& vectors, std::string_view instruction_set) {
        return solve_least_squares(terms_of(terms), span_of(gram), span_of(masses), span_of(ridges),
                                   steps, matrix_of(vectors), kernels_named(instruction_set));
      },
      "terms"_a, "gram"_a, "masses"_a, "ridges"_a, "steps"_a, "vectors"_a.noconvert(),
      "instruction_set"_a, WithoutGil());
  module.def(
      "softmax_denominators",
      [](const Rows<const float>& sources, const Rows<const float>& destinations,
         const Values& masses, const Vector<const uint32_t>& negatives,
         const std::optional<Values>& shifts, const EntryArrays& excluded, float temperature,
         const Rows<float>& source_gradients, const Rows<float>& negative_gradients,
         std::string_view instruction_set, bool may_round) {
        return softmax_denominators(
            {matrix_of(sources), matrix_of(destinations), span_of(masses), span_of(negatives),
             span_or_empty(shifts),
             entries_of(excluded).checked(sources.shape(0), destinations.shape(0)), temperature,
             may_round},
            matrix_of(source_gradients), matrix_of(negative_gradients),
            kernels_named(instruction_set));
      },
      "sources"_a, "destinations"_a, "masses"_a, "negatives"_a, "shifts"_a.none(), "excluded"_a,
      "temperature"_a, "source_gradients"_a.noconvert(), "negative_gradients"_a.noconvert(),
      "instruction_set"_a, "may_round"_a = false, WithoutGil());
  module.def(
      "normalise",
      [](const Rows<float>& vectors, const Vector<float>& scales,
         std::string_view instruction_set) {
        normalise(matrix_of(vectors), span_of(scales), kernels_named(instruction_set));
      },
      "vectors"_a.noconvert(), "scales"_a.noconvert(), "instruction_set"_a, WithoutGil());
  module.def(
      "normalise_backward",
      [](const Rows<float>& units, const Vector<float>& scales, const Rows<float>& gradients,
         std::string_view instruction_set) {
        normalise_backward(matrix_of(units), span_of(scales), matrix_of(gradients),
                           kernels_named(instruction_set));
      },
      "units"_a, "scales"_a, "gradients"_a.noconvert(), "instruction_set"_a, WithoutGil());
  module.def(
      "row_adam",
      [](const Rows<const float>& gradients, const Values& rates, float momentum,
         float square_decay, const Rows<float>& values, const Rows<float>& means,
         const Vector<float>& squares, std::string_view instruction_set) {
        row_adam(matrix_of(gradients), span_of(rates), momentum, square_decay, matrix_of(values),
                 matrix_of(means), span_of(squares), kernels_named(instruction_set));
      },
      "gradients"_a, "rates"_a, "momentum"_a, "square_decay"_a, "values"_a.noconvert(),
      "means"_a.noconvert(), "squares"_a.noconvert(), "instruction_set"_a, WithoutGil());
}

}  // namespace

void bind_ranking(nb::module_& module) {
  bind_lists(module);
  bind_products(module);
  bind_steps(module);
}

}  // namespace shardwalk::bindings

#include "../dispatch.h"
#include "../rows.h"
#include "../softmax.h"
#include "../sparse.h"
#include "arrays.h"

namespace shardwalk::bindings {

void bind_gradients(nb::module_& module) {
  bind_ranking(module);

  nb::class_<SparseMatrix>(module, "SparseMatrix")
      .def(
          "__init__",
          [](SparseMatrix* matrix, size_t rows, size_t columns, Vector<const uint32_t> entry_rows,
             Vector<const uint32_t> entry_columns, Vector<const float> weights) {
            new (matrix) SparseMatrix(rows, columns, span_of(entry_rows), span_of(entry_columns),
                                      span_of(weights));
          },
          "rows"_a, "columns"_a, "entry_rows"_a, "entry_columns"_a, "weights"_a, WithoutGil())
      .def_prop_ro("rows", &SparseMatrix::rows)
      .def_prop_ro("columns", &SparseMatrix::columns)
      .def("group_rows", &SparseMatrix::group_rows, WithoutGil())
      .def("transposed", &SparseMatrix::transposed, WithoutGil())
      .def(
          "multiply",
          [](const SparseMatrix& matrix, Rows<const float> dense, Rows<const float> base,
             Rows<float> result, size_t part, size_t parts, std::string_view instruction_set) {
            matrix.multiply(matrix_of(dense), matrix_of(base), matrix_of(result), part, parts,
                            kernels_named(instruction_set));
          },
          "dense"_a, "base"_a, "result"_a.noconvert(), "part"_a, "parts"_a, "instruction_set"_a,
          WithoutGil());

  nb::class_<RowSet>(module, "RowSet")
      .def(nb::init<>())
      .def("add",
           [](RowSet& set, Vector<const Row> rows) {
             std::vector<uint32_t> numbers(rows.size());
             without_gil([&] { set.add(span_of(rows), numbers.data()); });
             return to_numpy<uint32_t>(std::move(numbers));
           })
      .def("rows", [](const RowSet& set) { return to_numpy<Row>(set.rows()); });

  module.def(
      "softmax_loss",
      [](Rows<const float> vectors, Vector<const uint32_t> sources, Vector<const uint32_t> targets,
         Vector<const uint32_t> negatives, float temperature, Rows<float> gradients,
         std::string_view instruction_set) {
        return softmax_loss({matrix_of(vectors), span_of(sources), span_of(targets),
                             span_of(negatives), temperature},
                            matrix_of(gradients), kernels_named(instruction_set));
      },
      "vectors"_a, "sources"_a, "targets"_a, "negatives"_a, "temperature"_a,
      "gradients"_a.noconvert(), "instruction_set"_a, WithoutGil());

  module.def(
      "apply_adam",
      [](float rate, float momentum, uint64_t step, Vector<const Row> rows,
         Rows<const float> gradients, Rows<float> values, Rows<float> means, Rows<float> squares) {
        apply_adam({rate, momentum, step}, span_of(rows), matrix_of(gradients), matrix_of(values),
                   matrix_of(means), matrix_of(squares));
      },
      "rate"_a, "momentum"_a, "step"_a, "rows"_a, "gradients"_a, "values"_a.noconvert(),
      "means"_a.noconvert(), "squares"_a.noconvert(), WithoutGil());
}

}  // namespace shardwalk::bindings

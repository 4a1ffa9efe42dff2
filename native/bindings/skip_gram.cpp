#include "../skip_gram.h"

#include "../dispatch.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

using Flags = std::optional<Vector<const bool>>;

std::span<const bool> flags_of(const Flags& flags) {
  return flags ? span_of(*flags) : std::span<const bool>();
}

void bind_pairs(nb::module_& module) {
  nb::class_<Grid>(module, "Grid")
      .def(nb::init<uint32_t, uint32_t, uint32_t, std::vector<Row>>(), "inputs"_a, "output_shift"_a,
           "slices"_a, "bounds"_a);

  module.def(
      "cut_pairs",
      [](Vector<const Row> nodes, Vector<const uint16_t> lengths, const Grid& grid, uint32_t window,
         uint64_t key) {
        std::vector<Vector<uint8_t>> blocks;
        for (auto& bytes : without_gil(
                 [&] { return cut_pairs(span_of(nodes), span_of(lengths), grid, window, key); })) {
          blocks.push_back(to_numpy<uint8_t>(std::move(bytes)));
        }
        return blocks;
      },
      "nodes"_a, "lengths"_a, "grid"_a, "window"_a, "key"_a);

  nb::class_<PairBlock>(module, "PairBlock")
      .def(
          "__init__",
          [](PairBlock* block, Vector<const uint8_t> bytes, const Grid& grid) {
            without_gil([&] { new (block) PairBlock(span_of(bytes), grid); });
          },
          "packed"_a.noconvert(), "grid"_a)
      .def("__len__", &PairBlock::size)
      .def(
          "rows",
          [](const PairBlock& block, const Grid& grid, uint32_t partition) {
            auto rows = without_gil([&] { return list_pairs(block, grid, partition); });
            return std::pair(to_numpy<Row>(std::move(rows.first)),
                             to_numpy<Row>(std::move(rows.second)));
          },
          "grid"_a, "partition"_a);
}

void bind_training(nb::module_& module) {
  nb::class_<NegativeSampler>(module, "NegativeSampler")
      .def(
          "__init__",
          [](NegativeSampler* sampler, Vector<const float> weights, const Grid& grid,
             uint32_t partition) {
            new (sampler) NegativeSampler(span_of(weights), grid, partition);
          },
          "weights"_a, "grid"_a, "partition"_a, WithoutGil())
      .def(
          "draw",
          [](const NegativeSampler& sampler, size_t range, uint64_t key, size_t count) {
            std::vector<uint32_t> negatives(count);
            sampler.draw(range, key, negatives);
            return to_numpy<uint32_t>(std::move(negatives));
          },
          "range"_a, "key"_a, "count"_a);

  nb::class_<SkipGramTask>(module, "SkipGramTask")
      .def(
          "__init__",
          [](SkipGramTask* task, std::vector<const PairBlock*> blocks, double begin, double end,
             uint32_t input_slice, std::vector<uint32_t> output_slices,
             const NegativeSampler& sampler, size_t negatives, bool draws_inputs, uint64_t key) {
            new (task) SkipGramTask{
                std::move(blocks), begin,     end,          input_slice, std::move(output_slices),
                sampler,           negatives, draws_inputs, key};
          },
          "blocks"_a, "begin"_a, "end"_a, "input_slice"_a, "output_slices"_a, "sampler"_a,
          "negatives"_a, "draws_inputs"_a, "key"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 7>())
      .def(
          "mark_outputs",
          [](const SkipGramTask& task, Vector<bool> flags) { mark_outputs(task, span_of(flags)); },
          "touched"_a.noconvert(), WithoutGil())
      .def(
          "train",
          [](const SkipGramTask& task, Rows<float> inputs, Rows<float> outputs, float rate,
             std::string_view instruction_set, const Flags& frozen_inputs,
             const Flags& frozen_outputs) {
            const SkipGramTables tables{matrix_of(inputs), matrix_of(outputs),
                                        flags_of(frozen_inputs), flags_of(frozen_outputs)};
            const auto [pairs, loss_sum, loss_pairs] =
                train_skip_gram(task, tables, rate, kernels_named(instruction_set));
            return std::tuple(pairs, loss_sum, loss_pairs);
          },
          "inputs"_a.noconvert(), "outputs"_a.noconvert(), "rate"_a, "instruction_set"_a,
          "frozen_inputs"_a = nb::none(), "frozen_outputs"_a = nb::none(), WithoutGil());
}

}  // namespace

void bind_skip_gram(nb::module_& module) {
  bind_pairs(module);
  bind_training(module);

  // The bare kernel, for the comparison with its reference.
  module.attr("BATCH_PAIRS") = kBatchPairs;
  module.attr("NEGATIVE_GROUP") = kNegativeGroup;
  module.def(
      "skip_gram_kernel",
      [](Rows<float> input_table, Rows<float> output_table, Vector<const uint32_t> inputs,
         Vector<const uint32_t> outputs, Rows<const uint32_t> negatives, size_t pairs, float rate,
         float bias, std::string_view instruction_set,
         std::optional<Vector<const uint32_t>> drawn_inputs) {
        kernels_named(instruction_set)
            .skip_gram({input_table.data(), output_table.data(), input_table.shape(1),
                        inputs.data(), outputs.data(), negatives.data(), negatives.shape(1), pairs,
                        rate, bias, drawn_inputs ? drawn_inputs->data() : nullptr});
      },
      "input_table"_a, "output_table"_a, "inputs"_a, "outputs"_a, "negatives"_a, "pairs"_a,
      "rate"_a, "bias"_a, "instruction_set"_a, "drawn_inputs"_a = nb::none());
}

}  // namespace shardwalk::bindings

#include "../skip_gram.h"

#include "../dispatch.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

// Collects pairs where training would feed them to the kernel.
struct PairList {
  std::vector<uint32_t> inputs, outputs;
  uint32_t output = 0;

  uint32_t* open(uint32_t centre) {
    output = centre;
    inputs.resize(outputs.size() + WalkBlock::kMostInputs);
    return &inputs[outputs.size()];
  }
  void close(size_t count) {
    outputs.resize(outputs.size() + count, output);
    inputs.resize(outputs.size());
  }
};

using Flags = std::optional<Vector<const bool>>;

std::span<const bool> flags_of(const Flags& flags) {
  return flags ? span_of(*flags) : std::span<const bool>();
}

}  // namespace

void bind_skip_gram(nb::module_& module) {
  nb::class_<WalkBlock>(module, "WalkBlock")
      .def(
          "__init__",
          [](WalkBlock* block, Vector<const Row> nodes, Vector<const uint16_t> lengths,
             Row node_count, uint32_t inputs, uint32_t output_shift, uint32_t window,
             uint64_t key) {
            new (block) WalkBlock(span_of(nodes), span_of(lengths), node_count,
                                  {inputs, output_shift}, window, key);
          },
          "nodes"_a, "lengths"_a, "node_count"_a, "inputs"_a, "output_shift"_a, "window"_a, "key"_a,
          WithoutGil())
      .def("__len__", &WalkBlock::size)
      .def(
          "pairs",
          [](const WalkBlock& block, uint32_t input, uint32_t output) {
            PairList pairs;
            without_gil([&] { block.scan({input, output}, 0, block.size(), pairs); });
            return std::pair(to_numpy<uint32_t>(std::move(pairs.inputs)),
                             to_numpy<uint32_t>(std::move(pairs.outputs)));
          },
          "input_partition"_a, "output_partition"_a);

  nb::class_<NegativeSampler>(module, "NegativeSampler")
      .def(
          "__init__",
          [](NegativeSampler* sampler, Vector<const float> weights, std::vector<uint32_t> starts) {
            new (sampler) NegativeSampler(span_of(weights), std::move(starts));
          },
          "weights"_a, "type_starts"_a, WithoutGil())
      .def(
          "draw",
          [](const NegativeSampler& sampler, size_t type, uint64_t key, size_t count) {
            std::vector<uint32_t> negatives(count);
            sampler.draw(type, key, negatives);
            return to_numpy<uint32_t>(std::move(negatives));
          },
          "node_type"_a, "key"_a, "count"_a);

  module.def(
      "train_skip_gram",
      [](const WalkBlock& block, size_t begin, size_t end, std::pair<uint32_t, uint32_t> bucket,
         Rows<float> inputs, Rows<float> outputs, const NegativeSampler& sampler, size_t negatives,
         float rate, uint64_t key, std::string_view instruction_set, const Flags& frozen_inputs,
         const Flags& frozen_outputs) {
        const auto [pairs, loss_sum, loss_pairs] =
            train_skip_gram({block, begin, end, Bucket{bucket.first, bucket.second},
                             matrix_of(inputs), matrix_of(outputs), sampler, negatives, rate, key,
                             flags_of(frozen_inputs), flags_of(frozen_outputs)},
                            kernels_named(instruction_set));
        return std::tuple(pairs, loss_sum, loss_pairs);
      },
      "block"_a, "begin"_a, "end"_a, "bucket"_a, "inputs"_a.noconvert(), "outputs"_a.noconvert(),
      "sampler"_a, "negatives"_a, "rate"_a, "key"_a, "instruction_set"_a,
      "frozen_inputs"_a = nb::none(), "frozen_outputs"_a = nb::none(), WithoutGil());

  // The bare kernel, for the comparison with its reference.
  module.attr("BATCH_PAIRS") = kBatchPairs;
  module.attr("NEGATIVE_GROUP") = kNegativeGroup;
  module.def("skip_gram_kernel", [](Rows<float> input_table, Rows<float> output_table,
                                    Vector<const uint32_t> inputs, Vector<const uint32_t> outputs,
                                    Rows<const uint32_t> negatives, size_t pairs, float rate,
                                    float bias, std::string_view instruction_set) {
    kernels_named(instruction_set)
        .skip_gram({input_table.data(), output_table.data(), input_table.shape(1), inputs.data(),
                    outputs.data(), negatives.data(), negatives.shape(1), pairs, rate, bias});
  });
}

}  // namespace shardwalk::bindings

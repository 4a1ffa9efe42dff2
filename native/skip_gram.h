// Trains one bucket of skip-gram pairs: finds the pairs, draws negatives and feeds the kernel.
#pragma once

#include "alias.h"
#include "kernels/kernels.h"
#include "pairs.h"

namespace shardwalk {

// Draws the rows of one output partition, each type among its own, exactly by weight.
class NegativeSampler {
 public:
  // Type t has the indexes from type_starts[t] up to type_starts[t + 1].
  NegativeSampler(std::span<const float> weights, std::vector<uint32_t> type_starts);

  size_t rows() const { return slots_.size(); }
  size_t types() const { return type_starts_.size() - 1; }
  size_t type_of(uint32_t index) const {
    size_t type = 0;
    for (size_t t = 1; t < types(); ++t) type += type_starts_[t] <= index;
    return type;
  }
  void draw(size_t type, uint64_t key, std::span<uint32_t> negatives) const;

 private:
  std::vector<uint32_t> type_starts_;
  LargeVector<AliasSlot> slots_;
};

struct SkipGramTask {
  const WalkBlock& block;
  size_t begin, end;  // The centres to train.
  Bucket bucket;
  Matrix<float> inputs, outputs;  // The bucket's partitions, padded to kRowAlignment.
  const NegativeSampler& sampler;
  size_t negative_count;
  float rate;
  uint64_t key;
  // Both empty, or a flag for each row that must not move.
  std::span<const bool> frozen_inputs = {}, frozen_outputs = {};
};

struct SkipGramResult {
  uint64_t pairs = 0;
  // The loss is taken on a sample of the pairs, before they are trained.
  double loss_sum = 0;
  uint64_t loss_pairs = 0;
};

// Many threads may train the same partitions at once.
SkipGramResult train_skip_gram(const SkipGramTask& task, const Kernels& kernels);

}  // namespace shardwalk

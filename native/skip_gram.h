// Trains skip-gram on some cells of pairs: reads the pairs, draws negatives and feeds the kernel.
#pragma once

#include "alias.h"
#include "kernels/kernels.h"
#include "large_vector.h"
#include "pairs.h"

namespace shardwalk {

// Draws the rows of one output partition, each range among its own, exactly by weight.
class NegativeSampler {
 public:
  // There is a weight for every row of the table, and each type's add up to 1.
  NegativeSampler(std::span<const float> weights, const Grid& grid, uint32_t partition);

  const Grid& grid() const { return grid_; }
  uint32_t partition() const { return partition_; }
  size_t rows() const { return slots_.size(); }
  size_t rows(size_t range) const { return starts_[range + 1] - starts_[range]; }
  double weight(size_t range) const { return weights_[range]; }
  // The negatives are indexes within the partition.
  void draw(size_t range, uint64_t key, std::span<uint32_t> negatives) const;

 private:
  Grid grid_;
  uint32_t partition_;
  std::vector<uint32_t> starts_;
  std::vector<double> weights_;
  LargeVector<AliasSlot> slots_;
};

// The pairs from one slice of the inputs to some slices of the sampler's partition.
struct SkipGramTask {
  std::vector<const PairBlock*> blocks;  // An episode's, for one input partition.
  double begin, end;                     // The share of them to take, from 0 to 1.
  uint32_t input_slice;
  std::vector<uint32_t> output_slices;
  const NegativeSampler& sampler;
  size_t negative_count;
  // A pair's negatives come from its output's range and partition. Where those are many, an input
  // would meet only the negatives that lie beside its positives. With this flag, negatives meet
  // inputs that are drawn from the pairs of all partitions. A range with few rows always does so.
  bool draws_inputs;
  uint64_t key;
};

struct SkipGramTables {
  Matrix<float> inputs, outputs;  // The two partitions, padded to kRowAlignment.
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
SkipGramResult train_skip_gram(const SkipGramTask& task, const SkipGramTables& tables, float rate,
                               const Kernels& kernels);

// Sets the flag of each output row that training the task would read or move.
void mark_outputs(const SkipGramTask& task, std::span<bool> touched);

// A block's pairs as rows of the whole tables: the inputs, and the outputs.
std::pair<std::vector<Row>, std::vector<Row>> list_pairs(const PairBlock& block, const Grid& grid,
                                                         uint32_t partition);

}  // namespace shardwalk

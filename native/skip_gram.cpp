#include "skip_gram.h"

#include <cmath>

#include "dispatch.h"

namespace shardwalk {
namespace {

// The chance that two distant entries are the same row.
float repeat_rate(std::span<const uint32_t> rows) {
  const size_t half = rows.size() / 2;
  uint32_t repeats = 0;
  for (size_t i = 0; i < half; ++i) repeats += rows[i] == rows[i + half];
  return half == 0 ? 0 : static_cast<float>(repeats) / static_cast<float>(half);
}

// A batch's scores are all taken before its rows move. Where a hub or a tiny type fills the batch,
// so many moves land on one row that it overshoots, and the rate must give way.
float damping(float input_repeats, float output_repeats, float negative_repeats) {
  constexpr float kPairs = kBatchPairs, kNegatives = kNegativeGroup, kSafeMoves = 1.5f * kPairs;
  const float on_input = (1 + kNegatives) * (1 + kPairs * input_repeats);
  const float on_output = kPairs * (1 + kNegatives * negative_repeats + output_repeats);
  return std::min(1.0f, kSafeMoves / std::max(on_input, on_output));
}

// Pairs wait here by the type of their output, which is the type that their negatives need.
class Feeder {
 public:
  Feeder(const SkipGramTask& task, const Kernels& kernels)
      : task_(task), kernels_(kernels), queues_(task.sampler.types()), sink_(task.inputs.stride) {}

  uint32_t* open(uint32_t output) {
    type_ = task_.sampler.type_of(output);
    output_ = output;
    Queue& queue = queues_[type_];
    if (queue.inputs.empty()) queue = {std::vector<uint32_t>(kRoom), std::vector<uint32_t>(kRoom)};
    return &queue.inputs[queue.size];
  }

  void close(size_t count) {
    Queue& queue = queues_[type_];
    size_t filled = 0;
    do {
      std::fill_n(&queue.outputs[queue.size + filled], 8, output_);
    } while ((filled += 8) < count);
    queue.size += count;
    if (queue.size >= kFlushPairs) flush(type_, queue.size - queue.size % kBatchPairs);
  }

  SkipGramResult finish() {
    for (size_t type = 0; type < queues_.size(); ++type) flush(type, queues_[type].size);
    return result_;
  }

 private:
  static constexpr size_t kFlushPairs = 2048;
  static constexpr size_t kRoom = kFlushPairs + WalkBlock::kMostInputs + kBatchPairs;

  struct Queue {
    std::vector<uint32_t> inputs, outputs;
    size_t size = 0;
  };

  void flush(size_t type, size_t pairs) {
    if (pairs == 0) return;
    Queue& queue = queues_[type];
    // Neighbouring pairs share rows. A batch takes turns among a few distant runs of them, which
    // keeps the kernel's stores independent and its rows in cache.
    constexpr size_t kRuns = 4;
    const size_t whole = pairs / kBatchPairs, run_length = whole * kBatchPairs / kRuns;
    for (size_t step = 0, to = 0; step < run_length; ++step) {
      for (size_t run = 0; run < kRuns; ++run, ++to) {
        inputs_[to] = queue.inputs[run * run_length + step];
        outputs_[to] = queue.outputs[run * run_length + step];
      }
    }
    const size_t batches = divide_up(pairs, kBatchPairs);
    for (size_t i = whole * kBatchPairs; i < batches * kBatchPairs; ++i) {
      inputs_[i] = queue.inputs[std::min(i, pairs - 1)];
      outputs_[i] = queue.outputs[std::min(i, pairs - 1)];
    }
    negatives_.resize(batches * task_.negative_count);
    task_.sampler.draw(type, random_at(task_.key, result_.pairs), negatives_);

    // The bias makes an untrained pair's chance 1 / (1 + negatives), which is the true share.
    const float bias = -std::log(static_cast<float>(task_.negative_count));
    sample_loss(bias);
    const float rate =
        task_.rate * damping(repeat_rate({queue.inputs.data(), pairs}),
                             repeat_rate({queue.outputs.data(), pairs}), repeat_rate(negatives_));
    kernels_.skip_gram({task_.inputs.data, task_.outputs.data, task_.inputs.stride, inputs_,
                        outputs_, negatives_.data(), task_.negative_count, pairs, rate, bias,
                        task_.frozen_inputs.data(), task_.frozen_outputs.data(), sink_.data()});
    result_.pairs += pairs;
    queue.size -= pairs;
    std::copy_n(&queue.inputs[pairs], queue.size, queue.inputs.begin());
    std::copy_n(&queue.outputs[pairs], queue.size, queue.outputs.begin());
  }

  void sample_loss(float bias) {
    const float* input = task_.inputs[inputs_[0]];
    const auto loss = [&](uint32_t output, float sign) {
      const float* other = task_.outputs[output];
      const float logit = std::transform_reduce(input, input + task_.inputs.stride, other, bias);
      return std::max(-sign * logit, 0.0f) + std::log1p(std::exp(-std::abs(logit)));
    };
    result_.loss_sum += loss(outputs_[0], 1);
    for (size_t k = 0; k < task_.negative_count; ++k) result_.loss_sum += loss(negatives_[k], -1);
    ++result_.loss_pairs;
  }

  const SkipGramTask& task_;
  const Kernels& kernels_;
  std::vector<Queue> queues_;
  std::vector<float> sink_;
  size_t type_ = 0;
  uint32_t output_ = 0;
  uint32_t inputs_[kRoom], outputs_[kRoom];
  std::vector<uint32_t> negatives_;
  SkipGramResult result_;
};

}  // namespace

NegativeSampler::NegativeSampler(std::span<const float> weights, std::vector<uint32_t> type_starts)
    : type_starts_(std::move(type_starts)), slots_(weights.size()) {
  require(type_starts_.size() >= 2 && std::ranges::is_sorted(type_starts_) &&
              type_starts_.front() == 0 && type_starts_.back() == weights.size(),
          "the types do not cover the weights");
  std::vector<double> scratch;
  for (size_t type = 0; type < types(); ++type) {
    const size_t first = type_starts_[type];
    build_alias(weights.subspan(first, type_starts_[type + 1] - first), slots_.data() + first,
                scratch);
  }
}

void NegativeSampler::draw(size_t type, uint64_t key, std::span<uint32_t> negatives) const {
  const uint32_t first = type_starts_.at(type), count = type_starts_.at(type + 1) - first;
  require(count > 0, "the type has no row");
  for (size_t i = 0; i < negatives.size(); ++i) {
    negatives[i] = static_cast<uint32_t>(below(random_at(key, i), count));
    __builtin_prefetch(&slots_[first + negatives[i]]);
  }
  for (size_t i = 0; i < negatives.size(); ++i) {
    negatives[i] =
        first + resolve(std::span(slots_).subspan(first), negatives[i], random_at(key, i));
  }
}

SkipGramResult train_skip_gram(const SkipGramTask& task, const Kernels& kernels) {
  const Grid grid = task.block.grid();
  require(task.bucket.input < grid.inputs && task.bucket.output < grid.outputs(), "bad bucket");
  const auto rows_in = [&](uint32_t partition, uint32_t count) {
    return (uint64_t{task.block.node_count()} + count - 1 - partition) / count;
  };
  require(task.inputs.rows == rows_in(task.bucket.input, grid.inputs) &&
              task.outputs.rows == rows_in(task.bucket.output, grid.outputs()) &&
              task.outputs.rows == task.sampler.rows(),
          "the partitions do not fit the bucket");
  require(task.inputs.stride == task.outputs.stride && task.inputs.stride % kRowAlignment == 0,
          "the rows are not padded");
  require(task.begin <= task.end && task.end <= task.block.size() && task.negative_count > 0,
          "bad task");
  require((!task.frozen_inputs.data() && !task.frozen_outputs.data()) ||
              (task.frozen_inputs.size() == task.inputs.rows &&
               task.frozen_outputs.size() == task.outputs.rows),
          "the flags do not fit the partitions");
  const FlushDenormals flush_denormals;
  Feeder feeder(task, kernels);
  task.block.scan(task.bucket, task.begin, task.end, feeder);
  return feeder.finish();
}

}  // namespace shardwalk

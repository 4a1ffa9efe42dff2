// The skip-gram step. See SkipGramBatches for its contract.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

struct BatchRows {
  float* inputs[kBatchPairs];
  float* outputs[kBatchPairs];
  float* negatives[kNegativeGroup];
};

// Column k is for negative k. The positives take the column after the group's last.
using Gradients = float[kNegativeGroup + 1][kBatchPairs];

// Two pairs at a time fill 12 of AVX2's 16 registers with sums.
template <size_t kNegatives, bool kPositives>
inline void score(const BatchRows& rows, const BatchRows& next, const SkipGramBatches& job,
                  Gradients& gradients) {
  constexpr size_t kColumns = kNegatives + kPositives;
  Floats partial[kColumns][kBatchPairs];
  for (size_t pair = 0; pair < kBatchPairs; pair += 2) {
    Floats sums[kColumns][2] = {};
    const float* coming = next.negatives[pair / 2 < kNegatives ? pair / 2 : 0];
#pragma GCC unroll 2
    for (size_t at = 0; at < job.width; at += kLanes) {
      if (kNegatives > 0) __builtin_prefetch(coming + at);
      const Floats inputs[2] = {load(rows.inputs[pair] + at), load(rows.inputs[pair + 1] + at)};
      for (size_t k = 0; k < kNegatives; ++k) {
        const Floats negative = in_register(load(rows.negatives[k] + at));
        for (size_t j = 0; j < 2; ++j) sums[k][j] += inputs[j] * negative;
      }
      for (size_t j = 0; kPositives && j < 2; ++j) {
        sums[kColumns - 1][j] += inputs[j] * load(rows.outputs[pair + j] + at);
      }
    }
    for (size_t k = 0; k < kColumns; ++k) {
      for (size_t j = 0; j < 2; ++j) partial[k][pair + j] = sums[k][j];
    }
  }
  for (size_t k = 0; k < kColumns; ++k) {
    const float label = k == kNegatives ? 1.0f : 0.0f;
    for (size_t pair = 0; pair < kBatchPairs; pair += kLanes) {
      const Floats logits = sum_each(&partial[k][pair]) + job.bias;
      store(&gradients[k][pair], job.rate * (label - 1.0f / (1.0f + exponential(-logits))));
    }
  }
}

// A slice of the negatives and of their updates stays in registers while the pairs go by. The next
// batch's rows are fetched a line at a time meanwhile, because a burst would stall the arithmetic.
template <size_t kNegatives, bool kPositives>
[[gnu::always_inline]] inline void update(const BatchRows& rows, const BatchRows& to,
                                          const BatchRows& next, size_t pairs, size_t width,
                                          const Gradients& gradients) {
  for (size_t at = 0; at < width; at += kLanes) {
    Floats negatives[kNegativeGroup], moves[kNegativeGroup] = {};
    for (size_t k = 0; k < kNegatives; ++k) negatives[k] = load(rows.negatives[k] + at);
    // Where a line holds several vectors, the inputs and the outputs take turns.
    float* const* coming = kPositives && at % kLineFloats == 0 ? next.outputs : next.inputs;
#pragma GCC unroll 2
    for (size_t pair = 0; pair < pairs; ++pair) {
      __builtin_prefetch(coming[pair] + at);
      if (kPositives && kLanes == kLineFloats) __builtin_prefetch(next.inputs[pair] + at);
      const float* const input_at = rows.inputs[pair] + at;
      float* const input_to = to.inputs[pair] + at;
      const Floats input = load(input_at);
      Floats moved = input;
      if constexpr (kPositives) {
        const Floats output = load(rows.outputs[pair] + at),
                     gradient = splat(gradients[kNegatives][pair]);
        moved += gradient * output;
        store(to.outputs[pair] + at, output + gradient * input);
      }
      for (size_t k = 0; k < kNegatives; ++k) {
        const Floats gradient = splat(gradients[k][pair]);
        moved += gradient * negatives[k];
        moves[k] += gradient * input;
      }
      store(input_to, moved);
    }
    for (size_t k = 0; k < kNegatives; ++k) {
      store(to.negatives[k] + at, load(rows.negatives[k] + at) + moves[k]);
    }
  }
}

template <bool kPositives>
inline BatchRows sparing_frozen(const BatchRows& rows, size_t negatives,
                                const SkipGramBatches& job) {
  const auto spare = [&](float* row, const float* table, const bool* frozen) {
    return frozen[static_cast<size_t>(row - table) / job.width] ? job.sink : row;
  };
  BatchRows to;
  for (size_t pair = 0; pair < kBatchPairs; ++pair) {
    to.inputs[pair] = spare(rows.inputs[pair], job.input_table, job.frozen_inputs);
    if (kPositives)
      to.outputs[pair] = spare(rows.outputs[pair], job.output_table, job.frozen_outputs);
  }
  for (size_t k = 0; k < negatives; ++k) {
    to.negatives[k] = spare(rows.negatives[k], job.output_table, job.frozen_outputs);
  }
  return to;
}

template <bool kPositives, size_t kNegatives = kNegativeGroup>
void train_group(const BatchRows& rows, const BatchRows& next, size_t pairs, size_t negatives,
                 const SkipGramBatches& job) {
  if constexpr (kNegatives > 1) {
    if (negatives < kNegatives) {
      return train_group<kPositives, kNegatives - 1>(rows, next, pairs, negatives, job);
    }
  }
  Gradients gradients;
  score<kNegatives, kPositives>(rows, next, job, gradients);
  if (job.frozen_inputs) [[unlikely]] {
    const BatchRows to = sparing_frozen<kPositives>(rows, kNegatives, job);
    update<kNegatives, kPositives>(rows, to, next, pairs, job.width, gradients);
  } else {
    update<kNegatives, kPositives>(rows, rows, next, pairs, job.width, gradients);
  }
}

// Each row's first line is fetched here, so that all the misses of the TLB overlap.
inline void find(float* table, size_t width, const uint32_t* indexes, size_t count, float** rows) {
  for (size_t i = 0; i < count; ++i) __builtin_prefetch(rows[i] = table + indexes[i] * width);
}

// Finds the rows of one batch, with its negatives from number `first` on.
template <bool kPositives>
inline void find_rows(const SkipGramBatches& job, const uint32_t* inputs, size_t batch,
                      size_t first, BatchRows& rows) {
  const size_t left = job.negative_count - first;
  find(job.input_table, job.width, inputs + batch * kBatchPairs, kBatchPairs, rows.inputs);
  if constexpr (kPositives) {
    find(job.output_table, job.width, job.outputs + batch * kBatchPairs, kBatchPairs, rows.outputs);
  }
  find(job.output_table, job.width, job.negatives + batch * job.negative_count + first,
       left < kNegativeGroup ? left : kNegativeGroup, rows.negatives);
}

void skip_gram(const SkipGramBatches& job) {
  if (job.pairs == 0) return;
  const uint32_t* const against_negatives = job.drawn_inputs ? job.drawn_inputs : job.inputs;
  BatchRows both[2], alone{}, ahead{};
  find_rows<true>(job, job.inputs, 0, 0, both[0]);
  for (size_t batch = 0; batch * kBatchPairs < job.pairs; ++batch) {
    const size_t left = job.pairs - batch * kBatchPairs, following = batch + (left > kBatchPairs);
    const size_t pairs = left < kBatchPairs ? left : kBatchPairs;
    BatchRows &rows = both[batch % 2], &next = both[1 - batch % 2];
    find_rows<true>(job, job.inputs, following, 0, next);
    if (job.drawn_inputs) {
      train_group<true, 0>(rows, next, pairs, 0, job);
    } else {
      train_group<true>(rows, next, pairs, job.negative_count, job);
    }
    for (size_t first = job.drawn_inputs ? 0 : kNegativeGroup; first < job.negative_count;
         first += kNegativeGroup) {
      find_rows<false>(job, against_negatives, batch, first, alone);
      find_rows<false>(job, against_negatives, following, first, ahead);
      train_group<false>(alone, ahead, pairs, job.negative_count - first, job);
    }
  }
}

}  // namespace
}  // namespace shardwalk

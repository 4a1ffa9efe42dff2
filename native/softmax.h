// The sampled softmax loss with its gradient, for one group of pairs that share their negatives.
#pragma once

#include <span>

#include "kernels/kernels.h"
#include "types.h"

namespace shardwalk {

// Each pair's source must pick its target out of its whole type, by cosine. The negatives are a
// uniform sample of that type, so their sum alone estimates the softmax's denominator.
// Indexes name rows of `vectors`, which must have length 1.
struct SoftmaxGroup {
  Matrix<const float> vectors;
  std::span<const uint32_t> sources, targets, negatives;
  float temperature;
};

// Returns the loss summed over the pairs. `gradients` gets a row for each source, then each
// target, then each negative.
double softmax_loss(const SoftmaxGroup& group, Matrix<float> gradients, const Kernels& kernels);

}  // namespace shardwalk

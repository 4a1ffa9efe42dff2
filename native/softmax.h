// The sampled softmax loss with its gradient, for groups of sources that share their negatives.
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

// The denominator does not depend on the positive, so a source needs it once for all its edges.
// This is that part of the loss, for some sources:
//   temperature · sum over sources of mass · log(sum over negatives of exp(score / temperature))
// where a score is the dot product plus the negative's shift.
struct Denominators {
  Matrix<const float> sources, destinations;  // Padded to a multiple of kRowAlignment.
  std::span<const float> masses;              // One for each source.
  std::span<const uint32_t> negatives;        // Rows of `destinations`.
  std::span<const float> shifts;              // Empty, or one for each destination.
  SparseRows excluded;                        // For each source, destinations that do not count.
  float temperature;
  bool may_round = false;  // Whether the products may take their factors in 16 bits.
};

// Returns that sum. It adds to `source_gradients`, and overwrites `negative_gradients`, which has a
// row for each negative.
double softmax_denominators(const Denominators& job, Matrix<float> source_gradients,
                            Matrix<float> negative_gradients, const Kernels& kernels);

}  // namespace shardwalk

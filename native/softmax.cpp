#include "softmax.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "dispatch.h"

namespace shardwalk {
namespace {

size_t padded(size_t count) { return divide_up(count, kProductColumns) * kProductColumns; }

// The given rows side by side, padded with zeros in both directions.
std::vector<float> gather(Matrix<const float> vectors, std::span<const uint32_t> rows) {
  const size_t width = padded(vectors.columns);
  std::vector<float> packed(padded(rows.size()) * width);
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] < vectors.rows, "no such vector");
    const float* coming =
        vectors[std::min<size_t>(rows[std::min(i + 8, rows.size() - 1)], vectors.rows - 1)];
    for (size_t c = 0; c < vectors.columns; c += 16) __builtin_prefetch(coming + c);
    std::copy_n(vectors[rows[i]], vectors.columns, &packed[i * width]);
  }
  return packed;
}

}  // namespace

double softmax_loss(const SoftmaxGroup& group, Matrix<float> gradients, const Kernels& kernels) {
  const size_t pairs = group.sources.size(), negative_count = group.negatives.size();
  const size_t columns = group.vectors.columns, width = padded(columns);
  require(group.targets.size() == pairs && gradients.rows == 2 * pairs + negative_count &&
              gradients.columns == columns && group.temperature > 0 && negative_count > 0,
          "the group's shapes do not fit");
  const FlushDenormals flush_denormals;
  std::vector<float> sources = gather(group.vectors, group.sources);
  const std::vector<float> targets = gather(group.vectors, group.targets);
  const std::vector<float> negatives = gather(group.vectors, group.negatives);

  // A stride that is no power of two keeps a column of scores from crowding one cache set.
  const size_t count = padded(negative_count), stride = count + kProductColumns;
  std::vector<float> transposed(width * stride), negative_gradients(count * width);
  for (size_t n = 0; n < negative_count; ++n) {
    for (size_t c = 0; c < columns; ++c) transposed[c * stride + n] = negatives[n * width + c];
  }

  constexpr size_t kTile = 48;
  std::vector<float> scores(kTile * stride), pulls(kTile * width);
  const float scale = 1 / group.temperature;
  double loss = 0;
  for (size_t first = 0; first < pairs; first += kTile) {
    const size_t tile = std::min(kTile, pairs - first);
    float* const tile_sources = &sources[first * width];
    kernels.multiply({tile_sources, width, 1, transposed.data(), stride, scores.data(), stride,
                      tile, width, count});
    // Cosines are bounded, so the exponentials need no shift. The padding must count for nothing.
    float sums[kTile];
    for (size_t i = 0; i < tile; ++i) {
      std::fill(&scores[i * stride + negative_count], &scores[i * stride + count], -1e3f);
      sums[i] = kernels.exponentiate(&scores[i * stride], count, scale, 0);
    }
    kernels.multiply({scores.data(), stride, 1, negatives.data(), width, pulls.data(), width, tile,
                      count, width});
    for (size_t i = 0; i < tile; ++i) {
      float* const source = tile_sources + i * width;
      const float* target = &targets[(first + i) * width];
      const float logit = scale * std::transform_reduce(source, source + width, target, 0.0f);
      loss += std::log(sums[i]) - logit;
      const float share = scale / sums[i];
      for (size_t c = 0; c < columns; ++c) {
        gradients[first + i][c] = share * pulls[i * width + c] - scale * target[c];
      }
      for (size_t c = 0; c < columns; ++c) gradients[pairs + first + i][c] = -scale * source[c];
      for (size_t c = 0; c < columns; ++c) source[c] *= share;
    }
    kernels.multiply({scores.data(), 1, stride, tile_sources, width, negative_gradients.data(),
                      width, negative_count, tile, width, true});
  }
  for (size_t n = 0; n < negative_count; ++n) {
    std::copy_n(&negative_gradients[n * width], columns, gradients[2 * pairs + n]);
  }
  return loss;
}

}  // namespace shardwalk

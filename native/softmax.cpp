#include "softmax.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "dense.h"
#include "dispatch.h"

namespace shardwalk {
namespace {

// A score this low counts for nothing, at any temperature that is allowed.
constexpr float kExcluded = -1e4f;

size_t padded(size_t count) { return divide_up(count, kProductColumns) * kProductColumns; }

// The given rows side by side, each padded with zeros, and then `spare` rows of zeros.
Block gather(Matrix<const float> vectors, std::span<const uint32_t> rows, size_t spare = 0) {
  Block packed(rows.size() + spare, padded(vectors.columns));
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] < vectors.rows, "no such vector");
    const float* coming =
        vectors[std::min<size_t>(rows[std::min(i + 8, rows.size() - 1)], vectors.rows - 1)];
    for (size_t c = 0; c < vectors.columns; c += 16) __builtin_prefetch(coming + c);
    std::copy_n(vectors[rows[i]], vectors.columns, packed[i]);
  }
  return packed;
}

// Finds a row's places among the negatives, by a chained hash table. Rows are in random order, so
// their low bits serve as the hash.
class Places {
 public:
  explicit Places(std::span<const uint32_t> rows)
      : rows_(rows), heads_(std::bit_ceil(16 * rows.size()), kNoRow), next_(rows.size()) {
    for (uint32_t place = 0; place < rows.size(); ++place) {
      next_[place] = std::exchange(heads_[rows[place] & (heads_.size() - 1)], place);
    }
  }

  void exclude(Row row, float* scores) const {
    for (uint32_t place = heads_[row & (heads_.size() - 1)]; place != kNoRow;
         place = next_[place]) {
      if (rows_[place] == row) scores[place] = kExcluded;
    }
  }

 private:
  std::span<const uint32_t> rows_;
  std::vector<uint32_t> heads_, next_;
};

constexpr size_t kTile = 48;

// A factor of a product. If that rounds, the factor's two halves along the inner dimension are laid
// over each other, in the two halves of each word.
class Factor {
 public:
  Factor(const Block& values, bool rounds, const Kernels& kernels)
      : values_(values), halves_(rounds ? values.rows : 0, values.columns / 2), kernels_(kernels) {}

  // For an inner dimension that runs along the first `rows` rows.
  const float* along(size_t rows) { return halved(rows, values_.stride); }
  // For one that runs down them. Their number must be even.
  const float* down(size_t rows) { return halved(1, rows * values_.stride); }

 private:
  const float* halved(size_t rows, size_t width) {
    if (halves_.rows == 0) return values_.data;
    static const std::vector<float> ones(kTile, 1);
    kernels_.halve(
        {values_.data, ones.data(), reinterpret_cast<uint32_t*>(halves_.data), rows, width});
    return halves_.data;
  }

  const Block& values_;
  Block halves_;
  const Kernels& kernels_;
};

}  // namespace

double softmax_denominators(const Denominators& job, Matrix<float> source_gradients,
                            Matrix<float> negative_gradients, const Kernels& kernels) {
  const size_t sources = job.sources.rows, count = job.negatives.size();
  const size_t width = padded(job.destinations.columns);
  require(job.sources.columns == width && source_gradients.columns == width &&
              negative_gradients.columns == width && source_gradients.rows == sources &&
              job.masses.size() == sources && negative_gradients.rows == count && count > 0 &&
              (job.excluded.count == 0 || job.excluded.count == sources) &&
              (job.shifts.empty() || job.shifts.size() == job.destinations.rows) &&
              job.temperature > 0,
          "the group's shapes do not fit");
  const FlushDenormals flush_denormals;
  // A stride that is no power of two spreads over the cache.
  const size_t columns = padded(count), stride = columns + 2 * kProductColumns;
  const Block negatives = gather(job.destinations, job.negatives, stride - count);
  const Places places(job.negatives);
  Block transposed(width, stride), tile_sources(kTile, width), scores(kTile, stride),
      pulls(kTile, width), sums(count, width);
  transpose(negatives, transposed);
  std::vector<float> shifts(columns, kExcluded);
  for (size_t n = 0; n < count; ++n)
    shifts[n] = job.shifts.empty() ? 0 : job.shifts[job.negatives[n]];

  const bool rounds = job.may_round && kernels.multiply_halves != nullptr;
  const auto multiply = rounds ? kernels.multiply_halves : kernels.multiply;
  const size_t per_word = rounds ? 2 : 1;
  Factor of_negatives(negatives, rounds, kernels), of_transposed(transposed, rounds, kernels),
      of_sources(tile_sources, rounds, kernels), of_scores(scores, rounds, kernels);
  const float *const by_negative = of_negatives.down(stride), *const by_column =
                                                                  of_transposed.down(width);

  double loss = 0;
  for (size_t first = 0; first < sources; first += kTile) {
    const size_t tile = std::min(kTile, sources - first), even = tile + tile % 2;
    for (size_t i = 0; i < tile; ++i) std::copy_n(job.sources[first + i], width, tile_sources[i]);
    multiply({of_sources.along(tile), width / per_word, 1, by_column, stride, scores.data, stride,
              tile, width / per_word, columns});
    float shares[kTile];
    for (size_t i = 0, source = first; i < tile; ++i, ++source) {
      for (size_t n = job.shifts.empty() ? count : 0; n < columns; ++n) scores[i][n] += shifts[n];
      if (job.excluded.count > 0) {
        const int64_t* offsets = job.excluded.offsets + source;
        for (int64_t edge = offsets[0]; edge < offsets[1]; ++edge) {
          places.exclude(job.excluded.columns[edge], scores[i]);
        }
      }
      // The exponential clamps its argument, so the scores need no shift by their maximum.
      const float sum = kernels.exponentiate(scores[i], columns, 1 / job.temperature, 0);
      // A source whose negatives are all excluded has nothing to be told apart from.
      const bool has_any = sum > 1e-30f;
      shares[i] = has_any ? job.masses[source] / sum : 0;
      loss += has_any ? job.masses[source] * std::log(sum) : 0;
    }
    multiply({of_scores.along(tile), stride / per_word, 1, by_negative, width, pulls.data, width,
              tile, rounds ? stride / 2 : count, width});
    for (size_t i = 0; i < tile; ++i) {
      const float share = shares[i];
      for (size_t c = 0; c < width; ++c) source_gradients[first + i][c] += share * pulls[i][c];
      for (size_t c = 0; c < width; ++c) tile_sources[i][c] *= share;
    }
    std::fill(tile_sources[tile], tile_sources[even], 0.0f);
    multiply({of_scores.down(even), 1, stride, of_sources.down(even), width, sums.data, width,
              count, even / per_word, width, true});
  }
  for (size_t n = 0; n < count; ++n) std::copy_n(sums[n], width, negative_gradients[n]);
  return job.temperature * loss;
}

double softmax_loss(const SoftmaxGroup& group, Matrix<float> gradients, const Kernels& kernels) {
  const size_t pairs = group.sources.size(), count = group.negatives.size();
  const size_t columns = group.vectors.columns, width = padded(columns);
  require(group.targets.size() == pairs && gradients.rows == 2 * pairs + count &&
              gradients.columns == columns,
          "the group's shapes do not fit");
  const Block sources = gather(group.vectors, group.sources);
  const Block targets = gather(group.vectors, group.targets);
  const float scale = 1 / group.temperature;
  const std::vector<float> masses(pairs, scale);
  Block of_sources(pairs, width), of_negatives(count, width);
  double loss = softmax_denominators(
      {sources, group.vectors, masses, group.negatives, {}, {}, group.temperature}, of_sources,
      of_negatives, kernels);
  for (size_t i = 0; i < pairs; ++i) {
    loss -= scale * std::transform_reduce(sources[i], sources[i] + width, targets[i], 0.0f);
    for (size_t c = 0; c < columns; ++c) gradients[i][c] = of_sources[i][c] - scale * targets[i][c];
    for (size_t c = 0; c < columns; ++c) gradients[pairs + i][c] = -scale * sources[i][c];
  }
  for (size_t n = 0; n < count; ++n) {
    std::copy_n(of_negatives[n], columns, gradients[2 * pairs + n]);
  }
  return loss;
}

}  // namespace shardwalk

// The steps of training that treat each row of a table alone. kernels.h states their contracts.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace shardwalk {
namespace {

void normalise(const UnitRows& units) {
  const size_t width = units.width;
  for (size_t row = 0; row < units.rows; ++row) {
    float* const vector = units.vectors + row * width;
    const float square = dot(vector, vector, width)[0];
    const float scale = units.scales[row] = square == 0 ? 0 : 1 / __builtin_sqrtf(square);
    for (size_t at = 0; at < width; at += kLanes) store(vector + at, load(vector + at) * scale);
  }
}

void normalise_backward(const UnitRows& units, float* gradients) {
  const size_t width = units.width;
  for (size_t row = 0; row < units.rows; ++row) {
    float* const gradient = gradients + row * width;
    const float *const unit = units.vectors + row * width, scale = units.scales[row];
    const Floats along = dot(gradient, unit, width);
    for (size_t at = 0; at < width; at += kLanes) {
      store(gradient + at, (load(gradient + at) - along * load(unit + at)) * scale);
    }
  }
}

void row_adam(const RowAdam& job) {
  const size_t width = job.width;
  const float momentum = job.momentum, decay = job.square_decay;
  for (size_t row = 0; row < job.rows; ++row) {
    const float* const gradient = job.gradients + row * width;
    float *const value = job.values + row * width, *const mean = job.means + row * width;
    const float square = decay * job.squares[row] + (1 - decay) * dot(gradient, gradient, width)[0];
    job.squares[row] = square;
    const float rate = square == 0 ? 0 : job.rates[row] / __builtin_sqrtf(square);
    for (size_t at = 0; at < width; at += kLanes) {
      const Floats moved = momentum * load(mean + at) + (1 - momentum) * load(gradient + at);
      store(mean + at, moved);
      store(value + at, load(value + at) - rate * moved);
    }
  }
}

}  // namespace
}  // namespace shardwalk

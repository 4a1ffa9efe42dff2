#include "skip_gram.h"

#include <cmath>

#include "dispatch.h"

namespace shardwalk {
namespace {

// The kernel gets at most this many pairs of one cell at a time.
constexpr size_t kTurnPairs = 1024;
constexpr size_t kFewRows = 64, kPairsPerLoss = 2048;
constexpr size_t kManyRows = 1 << 17, kRunSlots = 8;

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

// Some consecutive pairs of a block.
struct Run {
  const PairBlock* block;
  uint32_t begin, end;
};

// All the episode's pairs from one input range to one type, in every partition.
class PairsOfType {
 public:
  PairsOfType(const SkipGramTask& task, size_t input_range, size_t type)
      : input_range(input_range), type(type) {
    const Grid& grid = task.sampler.grid();
    const size_t first = grid.cell(input_range, type, 0, 0);
    for (const PairBlock* block : task.blocks) {
      const Run run{block, block->start(first), block->start(first + grid.outputs() * grid.slices)};
      if (run.begin == run.end) continue;
      runs_.push_back(run);
      ends_.push_back(size() + run.end - run.begin);
    }
  }

  uint64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  // Draws runs of consecutive pairs, because each draw waits for memory.
  void draw_inputs(uint64_t key, uint32_t base, size_t count, uint32_t* inputs) const {
    constexpr size_t kLength = 128;
    std::pair<const Run*, uint32_t> draws[kTurnPairs / kLength];
    for (size_t i = 0; i * kLength < count; ++i) {
      const uint64_t place = below(random_at(key, i), size());
      const auto run = static_cast<size_t>(std::ranges::upper_bound(ends_, place) - ends_.begin());
      draws[i] = {&runs_[run], runs_[run].end - static_cast<uint32_t>(ends_[run] - place)};
      runs_[run].block->prefetch(draws[i].second);
    }
    uint32_t unused[kLength];
    for (size_t i = 0; i * kLength < count; ++i) {
      auto [run, pair] = draws[i];
      for (size_t left = std::min(kLength, count - i * kLength); left > 0; pair = run->begin) {
        const size_t taken = std::min<size_t>(left, run->end - pair);
        run->block->read(pair, taken, base, 0, inputs, unused);
        inputs += taken, left -= taken;
      }
    }
  }

  size_t input_range, type;

 private:
  std::vector<Run> runs_;
  std::vector<uint64_t> ends_;
};

// Reads a task's share of one cell.
class CellReader {
 public:
  CellReader(const SkipGramTask& task, const PairsOfType& all, uint32_t slice)
      : all(all), range(all.type * task.sampler.grid().slices + slice) {
    const NegativeSampler& sampler = task.sampler;
    const Grid& grid = sampler.grid();
    const size_t cell = grid.cell(all.input_range, all.type, sampler.partition(), slice);
    const auto blocks = static_cast<double>(task.blocks.size());
    uint64_t in_episode = 0;
    for (size_t i = 0; i < task.blocks.size(); ++i) {
      const uint32_t first = task.blocks[i]->start(cell);
      const uint32_t size = task.blocks[i]->start(cell + 1) - first;
      const auto at = [&](double share) {
        return first + static_cast<uint32_t>(size * std::clamp(share * blocks - i, 0.0, 1.0));
      };
      const Run run{task.blocks[i], at(task.begin), at(task.end)};
      in_episode += size;
      left += run.end - run.begin;
      if (run.begin < run.end) runs_.push_back(run);
    }
    input_base = grid.input_base(all.input_range), output_base_ = grid.output_base(range);
    const Row* bounds = &grid.bounds[all.type * grid.slices];
    const size_t rows = sampler.rows(range);
    draws_inputs = task.draws_inputs || (rows < kFewRows && rows < bounds[grid.slices] - bounds[0]);
    // The bias makes an untrained pair's chance 1 / (1 + negatives), which is the true share. These
    // rows are drawn as often as the cell has pairs, and not by their weight, so it corrects that.
    const double share = static_cast<double>(in_episode) / static_cast<double>(all.size());
    const double excess = std::clamp(share / sampler.weight(range), 0.01, 100.0);
    bias = static_cast<float>(-std::log(static_cast<double>(task.negative_count) * excess));
  }

  void read(size_t count, uint32_t* inputs, uint32_t* outputs) {
    constexpr size_t kAhead = 4;
    left -= count;
    while (count > 0) {
      Run& run = runs_[next_];
      const size_t taken = std::min<size_t>(count, run.end - run.begin);
      const Run& coming = runs_[std::min(next_ + kAhead, runs_.size() - 1)];
      coming.block->prefetch(coming.begin);
      run.block->read(run.begin, taken, input_base, output_base_, inputs, outputs);
      inputs += taken, outputs += taken, count -= taken;
      next_ += (run.begin += static_cast<uint32_t>(taken)) == run.end;
    }
  }

  const PairsOfType& all;
  size_t range, left = 0;
  uint32_t input_base;
  bool draws_inputs;
  float bias;

 private:
  uint32_t output_base_;
  std::vector<Run> runs_;
  size_t next_ = 0;
};

// One call's worth of pairs, in the order of the walks, with what their negatives need.
struct Turn {
  size_t pairs;
  uint32_t inputs[kTurnPairs], outputs[kTurnPairs], drawn_inputs[kTurnPairs];
  std::vector<uint32_t> negatives;
  bool draws_inputs;
  float bias;

  size_t batches() const { return divide_up(pairs, kBatchPairs); }
};

uint32_t largest(const uint32_t* indexes, size_t count) {
  uint32_t found = 0;
  for (size_t i = 0; i < count; ++i) found = std::max(found, indexes[i]);
  return found;
}

void check(const SkipGramTask& task) {
  const Grid& grid = task.sampler.grid();
  const auto is_slice = [&](uint32_t slice) { return slice < grid.slices; };
  require(is_slice(task.input_slice) && std::ranges::all_of(task.output_slices, is_slice) &&
              task.begin <= task.end && task.negative_count > 0,
          "bad task");
  for (const PairBlock* block : task.blocks) require(block && block->fits(grid), "bad block");
}

// The cells of one pair of slices take turns. The same stretch of the walks then reaches the kernel
// from all of them at about the same time, while its rows are still in cache.
void for_each_turn(const SkipGramTask& task, const auto& use) {
  check(task);
  const Grid& grid = task.sampler.grid();
  std::vector<PairsOfType> kinds;
  for (size_t range = task.input_slice; range < grid.ranges(); range += grid.slices) {
    for (size_t type = 0; type < grid.types(); ++type) {
      if (kinds.emplace_back(task, range, type).size() == 0) kinds.pop_back();
    }
  }
  Turn turn;
  uint64_t draws = 0;
  for (uint32_t slice : task.output_slices) {
    std::vector<CellReader> cells;
    size_t turns = 0;
    for (const PairsOfType& kind : kinds) {
      const size_t pairs = cells.emplace_back(task, kind, slice).left;
      turns = std::max<size_t>(turns, divide_up(pairs, kTurnPairs));
    }
    for (; turns > 0; --turns) {
      for (CellReader& cell : cells) {
        turn.pairs = std::min(cell.left, divide_up(cell.left, turns * kBatchPairs) * kBatchPairs);
        if (turn.pairs == 0) continue;
        cell.read(turn.pairs, turn.inputs, turn.outputs);
        require(largest(turn.outputs, turn.pairs) < task.sampler.rows(), "a pair names no row");
        turn.negatives.resize(turn.batches() * task.negative_count);
        task.sampler.draw(cell.range, random_at(task.key, draws++), turn.negatives);
        turn.bias = cell.bias, turn.draws_inputs = cell.draws_inputs;
        if (turn.draws_inputs) {
          cell.all.draw_inputs(random_at(task.key, draws++), cell.input_base, turn.pairs,
                               turn.drawn_inputs);
        }
        use(turn);
      }
    }
  }
}

// Neighbouring pairs share their input, which would then meet a batch's negatives several times.
// So a batch takes one pair from each of many distant runs. The last pair fills a short batch.
void interleave(const uint32_t* from, size_t pairs, uint32_t* __restrict to) {
  const size_t batches = pairs / kBatchPairs, whole = batches * kBatchPairs;
  for (size_t batch = 0; batch < batches; ++batch) {
    for (size_t run = 0; run < kBatchPairs; ++run) *to++ = from[run * batches + batch];
  }
  for (size_t i = whole; i % kBatchPairs != 0 || i < pairs; ++i) {
    *to++ = from[std::min(i, pairs - 1)];
  }
}

double first_loss(const Turn& turn, const SkipGramTables& tables, size_t negative_count) {
  const auto loss = [&](uint32_t input, uint32_t output, float sign) {
    const float* row = tables.inputs[input];
    const float logit =
        std::transform_reduce(row, row + tables.inputs.stride, tables.outputs[output], turn.bias);
    return std::max(-sign * logit, 0.0f) + std::log1p(std::exp(-std::abs(logit)));
  };
  double sum = loss(turn.inputs[0], turn.outputs[0], 1);
  for (size_t k = 0; k < negative_count; ++k) {
    sum += loss(turn.draws_inputs ? turn.drawn_inputs[0] : turn.inputs[0], turn.negatives[k], -1);
  }
  return sum;
}

}  // namespace

NegativeSampler::NegativeSampler(std::span<const float> weights, const Grid& grid,
                                 uint32_t partition)
    : grid_(grid), partition_(partition) {
  require(weights.size() == grid.bounds.back() && partition < grid.outputs(),
          "the weights do not fit the grid");
  for (Row bound : grid.bounds) starts_.push_back(rows_in(partition, grid.outputs(), bound));
  slots_.resize(starts_.back());
  std::vector<float> own;
  AliasScratch scratch;
  for (size_t range = 0; range < grid.ranges(); ++range) {
    own.clear();
    for (size_t index = starts_[range]; index < starts_[range + 1]; ++index) {
      own.push_back(weights[index * grid.outputs() + partition]);
    }
    weights_.push_back(std::accumulate(own.begin(), own.end(), 0.0));
    build_alias(own, slots_.data() + starts_[range], scratch);
  }
}

void NegativeSampler::draw(size_t range, uint64_t key, std::span<uint32_t> negatives) const {
  require(range < grid_.ranges() && rows(range) > 0, "the range has no row");
  const uint32_t first = starts_[range];
  const auto slots = std::span(slots_).subspan(first, rows(range));
  // Rows are in random order, so a short run of slots is a fair sample too. It lies in one page,
  // and so do most of its rows, which pays where they are too many for the TLB.
  const size_t run = slots.size() < kManyRows ? 1 : kRunSlots;
  for (size_t i = 0; i < negatives.size(); i += run) {
    auto slot = static_cast<uint32_t>(below(random_at(key, i), slots.size()));
    for (size_t at = i; at < std::min(i + run, negatives.size()); ++at) {
      __builtin_prefetch(&slots[negatives[at] = slot]);
      slot = slot + 1 == slots.size() ? 0 : slot + 1;
    }
  }
  for (size_t i = 0; i < negatives.size(); ++i) {
    // The choice is random, so it is made without a branch.
    const auto [keep, other] = slots[negatives[i]];
    const uint32_t moves = -uint32_t{fraction(random_at(key, i)) >= keep};
    negatives[i] = first + (negatives[i] ^ ((negatives[i] ^ other) & moves));
  }
}

SkipGramResult train_skip_gram(const SkipGramTask& task, const SkipGramTables& tables, float rate,
                               const Kernels& kernels) {
  const auto& [input_rows, output_rows, frozen_inputs, frozen_outputs] = tables;
  require(output_rows.rows == task.sampler.rows(), "the partition does not fit the sampler");
  require(input_rows.stride == output_rows.stride && input_rows.stride % kRowAlignment == 0,
          "the rows are not padded");
  require(
      (!frozen_inputs.data() && !frozen_outputs.data()) ||
          (frozen_inputs.size() == input_rows.rows && frozen_outputs.size() == output_rows.rows),
      "the flags do not fit the partitions");
  const FlushDenormals flush_denormals;
  std::vector<float> sink(input_rows.stride);
  uint32_t inputs[kTurnPairs], outputs[kTurnPairs], drawn_inputs[kTurnPairs];
  SkipGramResult result;
  for_each_turn(task, [&](const Turn& turn) {
    const size_t drawn = turn.draws_inputs ? turn.pairs : 0;
    require(std::max(largest(turn.inputs, turn.pairs), largest(turn.drawn_inputs, drawn)) <
                tables.inputs.rows,
            "a pair names no row");
    interleave(turn.inputs, turn.pairs, inputs);
    interleave(turn.outputs, turn.pairs, outputs);
    interleave(turn.drawn_inputs, drawn, drawn_inputs);
    result.pairs += turn.pairs;
    if (result.loss_pairs * kPairsPerLoss < result.pairs) {
      result.loss_sum += first_loss(turn, tables, task.negative_count);
      ++result.loss_pairs;
    }
    const float damped =
        rate * damping(repeat_rate({turn.inputs, turn.pairs}),
                       repeat_rate({turn.outputs, turn.pairs}), repeat_rate(turn.negatives));
    kernels.skip_gram({tables.inputs.data, tables.outputs.data, tables.inputs.stride, inputs,
                       outputs, turn.negatives.data(), task.negative_count, turn.pairs, damped,
                       turn.bias, turn.draws_inputs ? drawn_inputs : nullptr,
                       tables.frozen_inputs.data(), tables.frozen_outputs.data(), sink.data()});
  });
  return result;
}

void mark_outputs(const SkipGramTask& task, std::span<bool> touched) {
  require(touched.size() == task.sampler.rows(), "the flags do not fit the partition");
  for_each_turn(task, [&](const Turn& turn) {
    for (size_t i = 0; i < turn.pairs; ++i) touched[turn.outputs[i]] = true;
    for (uint32_t negative : turn.negatives) touched[negative] = true;
  });
}

std::pair<std::vector<Row>, std::vector<Row>> list_pairs(const PairBlock& block, const Grid& grid,
                                                         uint32_t partition) {
  require(block.fits(grid), "bad block");
  std::vector<Row> inputs(block.size()), outputs(block.size());
  for (size_t cell = 0; cell < grid.cells(); ++cell) {
    const size_t above = cell / grid.slices / grid.outputs();
    const size_t output_range = above % grid.types() * grid.slices + cell % grid.slices;
    const auto output_partition = static_cast<uint32_t>(cell / grid.slices % grid.outputs());
    const size_t begin = block.start(cell), end = block.start(cell + 1);
    block.read(begin, end - begin, grid.input_base(above / grid.types()),
               grid.output_base(output_range), inputs.data() + begin, outputs.data() + begin);
    for (size_t pair = begin; pair < end; ++pair) {
      inputs[pair] = inputs[pair] * grid.inputs + partition;
      outputs[pair] = outputs[pair] * grid.outputs() + output_partition;
    }
  }
  return {std::move(inputs), std::move(outputs)};
}

}  // namespace shardwalk

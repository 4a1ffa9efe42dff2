#include "walk.h"

#include <cmath>

namespace shardwalk {
namespace {

// Visits each start once a pass, with a stride that mixes types and metapaths evenly.
class StartOrder {
 public:
  explicit StartOrder(const WalkPlan& plan) : plan_(plan) {
    for (const Metapath& path : plan.metapaths) starts_ += path.starts;
    require(starts_ > 0, "the plan has no start node");
    stride_ = static_cast<uint64_t>(static_cast<double>(starts_) * 0.6180339887);
    while (std::gcd(stride_, starts_) != 1) ++stride_;
  }

  struct Start {
    const Metapath* path;
    Row node;
    uint64_t key;
  };

  Start operator[](uint64_t number) const {
    const uint64_t pass_key = random_at(mix(plan_.seed), number / starts_);
    const auto turned = static_cast<unsigned __int128>(number % starts_) * stride_ + pass_key;
    auto slot = static_cast<uint64_t>(turned % starts_);
    const uint64_t key = random_at(pass_key, slot);
    const Metapath* path = plan_.metapaths.data();
    for (; slot >= path->starts; ++path) slot -= path->starts;
    return {path, static_cast<Row>(path->first_start + slot), key};
  }

 private:
  const WalkPlan& plan_;
  uint64_t starts_ = 0, stride_ = 1;
};

// A batch of questions that is refilled at every step.
struct Asking {
  std::vector<Row> nodes;
  std::vector<Direction> directions;
  std::vector<uint32_t> arguments, answers;

  void resize(size_t size) {
    nodes.resize(size);
    directions.resize(size);
    arguments.resize(size);
    answers.resize(size);
  }
  void set(size_t i, Row node, Direction direction, uint32_t argument) {
    nodes[i] = node;
    directions[i] = direction;
    arguments[i] = argument;
  }
  void ask(const Graph& graph, Ask ask) {
    if (!nodes.empty()) graph.answer(ask, {nodes, directions, arguments}, answers.data());
  }
};

// Moves a group of walkers in lockstep, so that each step is one batch of questions.
class Walkers {
 public:
  Walkers(const Graph& graph, const WalkPlan& plan) : graph_(graph), plan_(plan), order_(plan) {}

  void run(uint64_t first, uint32_t count, Walks& walks) {
    first_ = first, count_ = count;
    trail_.resize(size_t{count} * plan_.length);
    lengths_.assign(count, 1);
    keys_.resize(count);
    paths_.resize(count);
    moving_.resize(count);
    for (uint32_t walker = 0; walker < count; ++walker) {
      const auto [path, node, key] = order_[first + walker];
      at(0)[walker] = node;
      keys_[walker] = key;
      paths_[walker] = static_cast<uint32_t>(path - plan_.metapaths.data());
      moving_[walker] = walker;
    }
    const bool second_order = plan_.p != 1 || plan_.q != 1;
    for (uint32_t step = 1; step < plan_.length && !moving_.empty(); ++step) {
      choose_directions(step);
      first_ticket_ = static_cast<uint32_t>(first_ + random_at(~mix(plan_.seed), step));
      second_order&& step > 1 ? step_by_rejection(step) : step_freely(step);
      std::erase_if(moving_, [&](uint32_t walker) { return at(step)[walker] == kNoRow; });
      for (uint32_t walker : moving_) ++lengths_[walker];
    }
    for (uint32_t walker = 0; walker < count; ++walker) {
      const uint16_t length = lengths_[walker];
      if (length < 2) continue;
      walks.lengths.push_back(length);
      walks.nodes.resize(walks.nodes.size() + length);
      Row* nodes = &walks.nodes[walks.nodes.size() - length];
      for (uint32_t step = 0; step < length; ++step) nodes[step] = at(step)[walker];
    }
  }

 private:
  Row* at(uint32_t step) { return &trail_[size_t{step} * count_]; }
  uint64_t bits(uint32_t walker, uint32_t step, uint64_t trial) const {
    return random_at(keys_[walker], trial << 16 | step);
  }

  void choose_directions(uint32_t step) {
    const auto has_ended = [&](const Metapath& path) {
      return !path.repeats && step > path.steps.size();
    };
    directions_.clear();
    for (const Metapath& path : plan_.metapaths) {
      directions_.push_back(path.steps[(step - 1) % path.steps.size()]);
    }
    if (std::ranges::any_of(plan_.metapaths, has_ended)) {
      std::erase_if(moving_, [&](uint32_t w) { return has_ended(plan_.metapaths[paths_[w]]); });
    }
  }

  // A step's tickets rise with the walk's number, so they travel as small gaps. The shard hashes
  // each with its node.
  void propose(size_t i, uint32_t walker, uint32_t step, uint64_t trial) {
    draws_.set(i, at(step - 1)[walker], directions_[paths_[walker]],
               first_ticket_ + walker + static_cast<uint32_t>(trial * (kGolden >> 32)));
  }

  void step_freely(uint32_t step) {
    draws_.resize(moving_.size());
    for (size_t i = 0; i < moving_.size(); ++i) propose(i, moving_[i], step, 0);
    draws_.ask(graph_, Ask::kDraw);
    for (size_t i = 0; i < moving_.size(); ++i) at(step)[moving_[i]] = draws_.answers[i];
  }

  // node2vec takes the first of a walker's trials to be accepted. The fewer walkers still wait,
  // the more trials each makes at once, which bounds the round trips and leaves the result as is.
  void step_by_rejection(uint32_t step) {
    const float ceiling = std::max({1 / plan_.p, 1.0f, 1 / plan_.q});
    const float back = 1 / plan_.p / ceiling, near = 1 / ceiling, far = 1 / plan_.q / ceiling;
    waiting_ = moving_;
    for (uint64_t trial = 0, trials; !waiting_.empty(); trial += trials) {
      trials = std::clamp<uint64_t>(count_ / 8 / waiting_.size(), 1, trial + 1);
      draws_.resize(waiting_.size() * trials);
      for (size_t w = 0, i = 0; w < waiting_.size(); ++w) {
        for (uint64_t t = 0; t < trials; ++t) propose(i++, waiting_[w], step, trial + t);
      }
      draws_.ask(graph_, Ask::kDraw);

      // Only a dart that lands between the near and far chances needs a look at the graph.
      accepted_.resize(draws_.answers.size());
      unsure_.resize(draws_.answers.size());
      checks_.resize(draws_.answers.size());
      size_t checks = 0;
      for (size_t w = 0, i = 0; w < waiting_.size(); ++w) {
        const Row previous = at(step - 2)[waiting_[w]];
        for (uint64_t t = 0; t < trials; ++t, ++i) {
          const Row candidate = draws_.answers[i];
          const float dart = fraction(bits(waiting_[w], step, trial + t));
          const bool dead_end = candidate == kNoRow, returns = candidate == previous;
          accepted_[i] = dead_end | (dart < (returns ? back : far));
          unsure_[checks] = i;
          checks_.set(checks, previous, kAnyDirection, candidate);
          checks += !dead_end & !returns & ((dart < near) != (dart < far));
        }
      }
      checks_.resize(checks);
      checks_.ask(graph_, Ask::kHasEdge);
      for (size_t c = 0; c < checks; ++c) accepted_[unsure_[c]] ^= checks_.answers[c] != 0;

      size_t still_waiting = 0;
      for (size_t w = 0; w < waiting_.size(); ++w) {
        size_t i = w * trials;
        while (i + 1 < (w + 1) * trials && !accepted_[i]) ++i;
        at(step)[waiting_[w]] = draws_.answers[i];
        waiting_[still_waiting] = waiting_[w];
        still_waiting += !accepted_[i];
      }
      waiting_.resize(still_waiting);
    }
  }

  const Graph& graph_;
  const WalkPlan& plan_;
  StartOrder order_;
  uint64_t first_ = 0;
  uint32_t count_ = 0, first_ticket_ = 0;
  std::vector<Row> trail_;  // Step by step, so that one step's nodes lie together.
  std::vector<uint16_t> lengths_;
  std::vector<uint64_t> keys_;
  std::vector<uint32_t> paths_, moving_, waiting_;
  std::vector<Direction> directions_;  // This step's, by metapath.
  std::vector<uint8_t> accepted_;
  std::vector<size_t> unsure_;
  Asking draws_, checks_;
};

}  // namespace

Walks walk(const Graph& graph, const WalkPlan& plan, uint64_t first, uint32_t count,
           uint32_t group) {
  const auto in_range = [](float parameter) { return parameter >= 0.01f && parameter <= 100; };
  require(in_range(plan.p) && in_range(plan.q), "p and q must lie between 0.01 and 100");
  require(plan.length >= 2 && plan.length <= UINT16_MAX && group > 0, "bad walk length");
  for (const Metapath& path : plan.metapaths) require(!path.steps.empty(), "an empty metapath");
  Walks walks;
  walks.nodes.reserve(size_t{count} * plan.length);
  Walkers walkers(graph, plan);
  for (uint64_t done = 0; done < count; done += group) {
    walkers.run(first + done, static_cast<uint32_t>(std::min<uint64_t>(group, count - done)),
                walks);
  }
  return walks;
}

void check_walks(std::span<const Row> nodes, std::span<const uint16_t> lengths, size_t rows) {
  require(std::accumulate(lengths.begin(), lengths.end(), size_t{0}) == nodes.size(),
          "the walks' lengths do not add up");
  require(nodes.empty() || std::ranges::max(nodes) < rows, "a walk names no node");
}

Walks subsample(std::span<const Row> nodes, std::span<const uint16_t> lengths,
                std::span<const uint8_t> chances, uint64_t key) {
  check_walks(nodes, lengths, chances.size());
  Walks kept{std::vector<Row>(nodes.size()), {}};
  size_t position = 0, count = 0;
  for (const uint16_t length : lengths) {
    const size_t before = count;
    for (const Row node : nodes.subspan(position, length)) {
      kept.nodes[count] = node;
      count += random_at(~key, position++) >> 56 <= chances[node];
    }
    kept.lengths.push_back(static_cast<uint16_t>(count - before));
  }
  kept.nodes.resize(count);
  return kept;
}

}  // namespace shardwalk

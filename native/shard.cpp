#include "shard.h"

namespace shardwalk {

const Adjacency& Shard::holding(Row node, Direction direction) const {
  const Adjacency& found = adjacency(direction);
  require(found.holds(node), "the node is not in this shard");
  return found;
}

// Chooses by total weight, so that the union of the directions is sampled like one list.
const Adjacency* Shard::pick_direction(Row node, uint64_t bits) const {
  const auto strength = [&](const Adjacency& adjacency) {
    return adjacency.holds(node) ? double{adjacency.strengths[node - adjacency.first_source]} : 0;
  };
  double total = 0;
  for (const Adjacency& adjacency : adjacencies_) total += strength(adjacency);
  double left = total * static_cast<double>(bits >> 11) * 0x1p-53;
  const Adjacency* picked = nullptr;
  for (const Adjacency& adjacency : adjacencies_) {
    if (strength(adjacency) == 0) continue;
    picked = &adjacency;
    if ((left -= strength(adjacency)) < 0) break;
  }
  return picked;
}

// A draw is a chain of up to four cache misses. Each stage below runs over a whole group and
// prefetches for the next, so the misses of the group overlap.
void Shard::draw(const Questions& questions, Row* neighbours) const {
  struct Draw {
    const Adjacency* adjacency;
    uint64_t bits, position;
    NeighbourList list;
    uint32_t index;
  };
  std::array<Draw, 64> group;
  for (size_t first = 0; first < questions.nodes.size(); first += group.size()) {
    const std::span draws(group.data(), std::min(group.size(), questions.nodes.size() - first));
    const Row* nodes = &questions.nodes[first];
    for (size_t i = 0; i < draws.size(); ++i) {
      Draw& draw = draws[i];
      const Direction direction = questions.directions[first + i];
      draw.bits = mix(uint64_t{nodes[i]} << 32 | questions.arguments[first + i]);
      draw.adjacency = direction == kAnyDirection ? pick_direction(nodes[i], mix(draw.bits))
                                                  : &holding(nodes[i], direction);
      if (draw.adjacency == nullptr) continue;
      const ListStart* start = &draw.adjacency->starts[nodes[i] - draw.adjacency->first_source];
      __builtin_prefetch(start);
      __builtin_prefetch(start + 1);
    }
    bool weighted = false;
    for (size_t i = 0; i < draws.size(); ++i) {
      Draw& draw = draws[i];
      draw.list = draw.adjacency == nullptr ? NeighbourList{} : draw.adjacency->list(nodes[i]);
      if (draw.list.degree == 0) continue;
      draw.index = static_cast<uint32_t>(below(draw.bits, draw.list.degree));
      if (draw.list.alias == nullptr) {
        draw.list.layout.prefetch(draw.list.bytes, draw.index);
      } else {
        __builtin_prefetch(draw.list.alias + draw.index);
        weighted = true;
      }
    }
    for (Draw& draw : draws.first(weighted ? draws.size() : 0)) {
      if (draw.list.degree == 0 || draw.list.alias == nullptr) continue;
      draw.index = resolve({draw.list.alias, draw.list.degree}, draw.index, draw.bits);
      draw.list.layout.prefetch(draw.list.bytes, draw.index);
    }
    for (Draw& draw : draws) {
      if (draw.list.degree == 0) continue;
      draw.position = draw.list.layout.seek(draw.list.bytes, draw.index);
      __builtin_prefetch(draw.list.bytes + draw.position / 8);
      __builtin_prefetch(draw.list.bytes + draw.position / 8 + 24);
    }
    for (size_t i = 0; i < draws.size(); ++i) {
      const auto& [adjacency, bits, position, list, index] = draws[i];
      neighbours[first + i] = list.degree == 0 ? kNoRow
                                               : adjacency->first_destination +
                                                     list.layout.read(list.bytes, index, position);
    }
  }
}

void Shard::at_quantiles(const Questions& questions, Row* neighbours) const {
  // A node's questions come together, so these are a few nodes ahead.
  constexpr size_t kAhead = 32;
  const auto nodes = questions.nodes, quantiles = questions.arguments;
  const auto directions = questions.directions;
  const auto start_of = [&](size_t i) -> const ListStart* {
    if (i >= nodes.size() || nodes[i] == nodes[i - 1]) return nullptr;
    const Adjacency& adjacency = this->adjacency(directions[i]);
    return adjacency.holds(nodes[i]) ? &adjacency.starts[nodes[i] - adjacency.first_source]
                                     : nullptr;
  };
  NeighbourList list{};
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (const ListStart* far = start_of(i + 2 * kAhead)) __builtin_prefetch(far);
    if (const ListStart* near = start_of(i + kAhead)) {
      __builtin_prefetch(this->adjacency(directions[i + kAhead]).bytes.data() + near->byte);
    }
    const Adjacency& adjacency = this->adjacency(directions[i]);
    if (i == 0 || nodes[i] != nodes[i - 1] || directions[i] != directions[i - 1]) {
      require(adjacency.holds(nodes[i]), "the node is not in this shard");
      list = adjacency.list(nodes[i]);
    }
    neighbours[i] = kNoRow;
    if (list.degree == 0) continue;
    const uint64_t place = uint64_t{quantiles[i]} * list.degree;
    auto index = static_cast<uint32_t>(place >> 32);
    if (list.alias != nullptr) index = resolve({list.alias, list.degree}, index, place >> 8);
    neighbours[i] = adjacency.first_destination + list.layout.at(list.bytes, index);
  }
}

bool Shard::has_edge(Row node, Direction direction, Row other) const {
  const auto lists_other = [&](const Adjacency& adjacency) {
    const Row wanted = other - adjacency.first_destination;
    if (!adjacency.holds(node) || wanted >= adjacency.destinations) return false;
    const NeighbourList list = adjacency.list(node);
    return list.layout.contains(list.bytes, wanted);
  };
  return direction == kAnyDirection ? std::ranges::any_of(adjacencies_, lists_other)
                                    : lists_other(holding(node, direction));
}

void Shard::answer(Ask ask, const Questions& questions, uint32_t* answers) const {
  const auto& [nodes, directions, arguments] = questions;
  require(directions.size() == nodes.size() && arguments.size() == nodes.size(),
          "the questions' arrays differ in length");
  with_fast_bits([&] {
    if (ask == Ask::kDraw) return draw(questions, answers);
    if (ask == Ask::kAtQuantile) return at_quantiles(questions, answers);
    for (size_t i = 0; i < questions.nodes.size(); ++i) {
      answers[i] = has_edge(questions.nodes[i], questions.directions[i], questions.arguments[i]);
    }
  });
}

}  // namespace shardwalk

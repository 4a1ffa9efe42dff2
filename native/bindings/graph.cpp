#include <nanobind/stl/function.h>

#include "../dispatch.h"
#include "../router.h"
#include "../sparse.h"
#include "../walk.h"
#include "arrays.h"

namespace shardwalk::bindings {
namespace {

// Python gets the arrays of every server's questions, and returns every server's answers.
using Parcel = std::tuple<Vector<Row>, Vector<Direction>, Vector<uint32_t>>;
using Exchange = std::function<std::vector<Vector<const uint32_t>>(Ask, std::vector<Parcel>)>;

Router::Exchange through_python(Exchange exchange) {
  return [exchange](Ask ask, std::span<Router::Parcel> parcels) {
    const nb::gil_scoped_acquire acquire;
    std::vector<Parcel> arrays;
    for (Router::Parcel& parcel : parcels) {
      arrays.emplace_back(to_numpy<Row>(std::move(parcel.nodes)),
                          to_numpy<Direction>(std::move(parcel.directions)),
                          to_numpy<uint32_t>(std::move(parcel.arguments)));
    }
    const auto answers = exchange(ask, std::move(arrays));
    require(answers.size() == parcels.size(), "each server must answer");
    for (size_t i = 0; i < parcels.size(); ++i) {
      require(answers[i].size() == parcels[i].answers.size(), "each question must be answered");
      std::ranges::copy(span_of(answers[i]), parcels[i].answers.begin());
    }
  };
}

void bind_shards(nb::module_& module) {
  module.attr("ANY_DIRECTION") = kAnyDirection;
  nb::enum_<Ask>(module, "Ask")
      .value("DRAW", Ask::kDraw)
      .value("HAS_EDGE", Ask::kHasEdge)
      .value("AT_QUANTILE", Ask::kAtQuantile);

  nb::class_<Adjacency>(module, "Adjacency")
      .def(
          "__init__",
          [](Adjacency* adjacency, Row first_source, Row first_destination, Row destinations,
             Vector<const uint64_t> starts, Vector<const uint8_t> bytes,
             Vector<const uint64_t> alias, Vector<const float> strengths) {
            new (adjacency) Adjacency{first_source,      first_destination,
                                      destinations,      structs_of<const ListStart>(starts),
                                      span_of(bytes),    structs_of<const AliasSlot>(alias),
                                      span_of(strengths)};
          },
          "first_source"_a, "first_destination"_a, "destinations"_a, "starts"_a.noconvert(),
          "packed"_a.noconvert(), "alias"_a.noconvert(), "strengths"_a.noconvert(),
          nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>(),
          nb::keep_alive<1, 8>());

  nb::class_<Graph>(module, "Graph")
      .def(
          "answer",
          [](const Graph& graph, Ask ask, Vector<const Row> nodes,
             Vector<const Direction> directions, Vector<const uint32_t> arguments) {
            return to_numpy<uint32_t>(without_gil([&] {
              std::vector<uint32_t> answers(nodes.size());
              graph.answer(ask, {span_of(nodes), span_of(directions), span_of(arguments)},
                           answers.data());
              return answers;
            }));
          },
          "ask"_a, "nodes"_a, "directions"_a, "arguments"_a);

  nb::class_<Shard, Graph>(module, "Shard")
      .def(nb::init<std::vector<Adjacency>>(), nb::keep_alive<1, 2>())
      .def(
          "lists",
          [](const Shard& shard, Direction direction, Row begin, Row end, size_t most_edges) {
            Lists lists = without_gil(
                [&] { return unpack_lists(shard.adjacency(direction), begin, end, most_edges); });
            return std::tuple(to_numpy<uint32_t>(std::move(lists.degrees)),
                              to_numpy<uint32_t>(std::move(lists.neighbours)),
                              to_numpy<float>(std::move(lists.weights)));
          },
          "direction"_a, "begin"_a, "end"_a, "most_edges"_a)
      .def(
          "add_neighbour_sums",
          [](const Shard& shard, Direction direction, Row begin, float scale,
             Rows<const float> values, Rows<float> sums, std::string_view instruction_set) {
            add_neighbour_sums(shard.adjacency(direction), begin, scale, matrix_of(values),
                               matrix_of(sums), kernels_named(instruction_set));
          },
          "direction"_a, "begin"_a, "scale"_a, "values"_a, "sums"_a.noconvert(),
          "instruction_set"_a, WithoutGil());

  nb::class_<Router, Graph>(module, "Router")
      .def(
          "__init__",
          [](Router* router, std::vector<Row> starts, std::vector<uint32_t> owners,
             Exchange exchange) {
            new (router) Router(std::move(starts), std::move(owners), through_python(exchange));
          },
          "run_starts"_a, "run_owners"_a, "exchange"_a);
}

auto arrays_of(Walks walks) {
  return std::pair(to_numpy<Row>(std::move(walks.nodes)),
                   to_numpy<uint16_t>(std::move(walks.lengths)));
}

void bind_walks(nb::module_& module) {
  nb::class_<Metapath>(module, "Metapath")
      .def(nb::init<Row, Row, std::vector<Direction>, bool>(), "first_start"_a, "starts"_a,
           "steps"_a, "repeats"_a);
  nb::class_<WalkPlan>(module, "WalkPlan")
      .def(nb::init<std::vector<Metapath>, uint32_t, uint64_t, float, float>(), "metapaths"_a,
           "length"_a, "seed"_a, "p"_a, "q"_a);
  module.def(
      "walk",
      [](const Graph& graph, const WalkPlan& plan, uint64_t first, uint32_t count, uint32_t group) {
        return arrays_of(without_gil([&] { return walk(graph, plan, first, count, group); }));
      },
      "graph"_a, "plan"_a, "first"_a, "count"_a, "group"_a);
  module.def(
      "subsample",
      [](Vector<const Row> nodes, Vector<const uint16_t> lengths, Vector<const uint8_t> chances,
         uint64_t key) {
        return arrays_of(without_gil(
            [&] { return subsample(span_of(nodes), span_of(lengths), span_of(chances), key); }));
      },
      "nodes"_a, "lengths"_a, "chances"_a, "key"_a);
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_shards(module);
  bind_walks(module);
}

}  // namespace shardwalk::bindings

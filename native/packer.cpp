#include "packer.h"

#include <algorithm>
#include <cfloat>
#include <utility>

namespace shardwalk {
namespace {

using Pieces = std::span<const std::span<const uint32_t>>;

// A radix sort of the records by the low `bits` of their first word.
template <size_t kWords>
Words sort_by_destination(Pieces pieces, size_t words, unsigned bits) {
  constexpr unsigned kWidestDigit = 12;
  const auto passes = static_cast<unsigned>(divide_up(bits, kWidestDigit));
  const auto width = static_cast<unsigned>(divide_up(bits, passes));
  const auto mask = static_cast<uint32_t>(low_mask(width));
  // One pass counts the digits for all the others.
  std::vector<std::array<size_t, 1 << kWidestDigit>> counts(3);
  for (const auto records : pieces) {
    for (size_t i = 0; i < records.size(); i += kWords) {
      counts[0][records[i] & mask] += kWords;
      if (passes > 1) counts[1][records[i] >> width & mask] += kWords;
      if (passes > 2) counts[2][records[i] >> 2 * width & mask] += kWords;
    }
  }
  Words sorted, unsorted;
  std::span<const uint32_t> whole;
  for (unsigned pass = 0; pass < passes; ++pass) {
    sorted.swap(unsorted);
    if (!sorted) sorted = make_words(words);
    size_t* const cursors = counts[pass].data();
    std::exclusive_scan(cursors, cursors + mask + 1, cursors, size_t{0});
    uint32_t* const out = sorted.get();
    for (const auto records : pieces) {
      for (size_t i = 0; i < records.size(); i += kWords) {
        size_t& cursor = cursors[records[i] >> pass * width & mask];
        const size_t place = std::exchange(cursor, cursor + kWords);
        std::memcpy(out + place, &records[i], kWords * sizeof(uint32_t));
      }
    }
    whole = {out, words};
    pieces = {&whole, 1};
  }
  return sorted;
}

// The edges of one source, or of all a bin's in turn. Weights and times may be empty.
struct Lists {
  std::span<uint32_t> neighbours;
  std::span<float> weights;
  std::span<double> times;

  Lists part(size_t first, size_t count) const {
    const auto of = [&](auto all) { return all.empty() ? all : all.subspan(first, count); };
    return {of(neighbours), of(weights), of(times)};
  }

  // The edges to the same neighbour as edge `first`, from that one on.
  Lists pair_from(size_t first) const {
    size_t end = first + 1;
    while (end < neighbours.size() && neighbours[end] == neighbours[first]) ++end;
    return part(first, end - first);
  }
};

using Repeats = std::vector<std::pair<float, double>>;

// Parallel edges arrive in any order, and the store must not depend on it. `repeats` is scratch.
void sort_repeats(const Lists& pair, Repeats& repeats) {
  if (pair.times.empty()) return std::sort(pair.weights.begin(), pair.weights.end());
  if (pair.weights.empty()) return std::sort(pair.times.begin(), pair.times.end());
  repeats.clear();
  for (size_t i = 0; i < pair.times.size(); ++i) {
    repeats.emplace_back(pair.weights[i], pair.times[i]);
  }
  std::ranges::sort(repeats);
  for (size_t i = 0; i < repeats.size(); ++i) std::tie(pair.weights[i], pair.times[i]) = repeats[i];
}

// Sorts each pair's repeats. It looks closer only where two are out of order.
void sort_all_repeats(const Lists& list, Repeats& repeats) {
  const auto& [neighbours, weights, times] = list;
  for (size_t i = 1; i < neighbours.size(); ++i) {
    bool may_precede = !times.empty() && times[i] < times[i - 1];
    if (!weights.empty()) may_precede |= weights[i] < weights[i - 1];
    if (!(may_precede & (neighbours[i] == neighbours[i - 1]))) continue;
    while (i > 0 && neighbours[i] == neighbours[i - 1]) --i;
    const Lists pair = list.pair_from(i);
    sort_repeats(pair, repeats);
    i += pair.neighbours.size();
  }
}

// The edges that were taken backwards are another pair of the input, and are weighed apart.
void reweigh(const Lists& pair, Weighting weighting, Repeats& repeats) {
  sort_repeats(pair, repeats);
  const auto forwards = std::ranges::lower_bound(pair.weights, 0.0f);
  for (const std::span<float> weights :
       {std::span(pair.weights.begin(), forwards), std::span(forwards, pair.weights.end())}) {
    if (weights.empty()) continue;
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    const double shared = weighting == Weighting::kLog ? std::log1p(std::abs(total)) : 1;
    const double each = std::copysign(shared / static_cast<double>(weights.size()), total);
    std::ranges::fill(weights, static_cast<float>(each));
  }
}

}  // namespace

Packer::Packer(BinLayout layout, Row first_source, PackedArrays arrays, Weighting weighting,
               const AgeLimits& age_limits)
    : layout_(layout),
      first_source_(first_source),
      arrays_(arrays),
      weighting_(weighting),
      age_limits_(age_limits) {
  require(!arrays.starts.empty() && layout.shift < 32, "the lists have no starts");
  const auto [edges, bytes] = arrays.starts.back();
  const auto fits = [](auto array, size_t size) { return array.empty() || array.size() == size; };
  require(fits(arrays.bytes, bytes + kBitPadding) && fits(arrays.alias, edges * layout.weighted) &&
              fits(arrays.recency, edges * layout.timed) &&
              fits(arrays.strengths, arrays.starts.size() - 1) &&
              (layout.weighted || weighting == Weighting::kRaw),
          "the arrays do not fit the lists");
}

bool Packer::pack(size_t bin, Pieces pieces) const {
  const BinLayout layout = layout_;
  const RecordLayout record = layout.record();
  const uint64_t bin_first = uint64_t{bin} << layout.shift;
  const uint64_t first = std::max<uint64_t>(bin_first, first_source_);
  const uint64_t end = std::min(bin_first + (uint64_t{1} << layout.shift),
                                first_source_ + uint64_t{arrays_.starts.size() - 1});
  require(bin < layout.bins() && first < end, "the bin has none of these sources");
  const auto starts = arrays_.starts.subspan(first - first_source_, end - first + 1);
  const uint64_t base = starts[0].edge, edges = starts.back().edge - base;

  const size_t step = record.words();
  size_t words = 0;
  for (const auto records : pieces) {
    require(records.size() % step == 0, "a record is cut short");
    words += records.size();
  }
  constexpr std::array kSorts{sort_by_destination<1>, sort_by_destination<2>,
                              sort_by_destination<3>, sort_by_destination<4>,
                              sort_by_destination<5>};
  const unsigned bits = layout.destination_bits();
  Words sorted = kSorts[step - 1](pieces, words, bits);

  // The sort's last pass, by source, also takes the records apart.
  const Words neighbours = make_words(edges);
  const std::unique_ptr<float[]> weights(new float[edges * layout.weighted]);
  const std::unique_ptr<double[]> times(new double[edges * layout.timed]);
  std::vector<uint64_t> cursors(end - first);
  for (size_t i = 0; i < cursors.size(); ++i) cursors[i] = starts[i].edge - base;
  const bool is_narrow = layout.is_narrow(), is_raw = weighting_ == Weighting::kRaw;
  const uint64_t skipped = first - bin_first, sources = end - first;
  for (size_t i = 0; i < words; i += step) {
    const uint32_t* edge = &sorted[i];
    const uint64_t source = (is_narrow ? uint64_t{edge[0]} >> bits : edge[1]) - skipped;
    if (source >= sources) continue;
    const uint64_t position = cursors[source]++;
    const auto neighbour = static_cast<uint32_t>(edge[0] & low_mask(bits));
    require(position < edges && neighbour < layout.destinations, "an edge is out of range");
    neighbours[position] = neighbour;
    if (layout.weighted) {
      const float weight = record.weight(edge), size = std::abs(weight);
      require(size > 0 && size <= FLT_MAX, "a weight is out of range");
      weights[position] = is_raw ? size : weight;
    }
    if (layout.timed) require(!std::isnan(times[position] = record.time(edge)), "a time is NaN");
  }
  sorted.reset();
  for (size_t i = 0; i < sources; ++i) {
    require(cursors[i] == starts[i + 1].edge - base, "the bin's edges differ from the degrees");
  }
  const Lists all{{neighbours.get(), edges},
                  {weights.get(), edges * layout.weighted},
                  {times.get(), edges * layout.timed}};

  bool has_weights = false;
  Repeats repeats;
  AliasScratch scratch;
  RecencyEncoder recency(age_limits_);
  for (size_t i = 0; i < sources; ++i) {
    const ListStart& start = starts[i];
    const Lists list = all.part(start.edge - base, starts[i + 1].edge - start.edge);
    const auto degree = static_cast<uint32_t>(list.neighbours.size());
    for (size_t edge = 0; !is_raw && edge < degree;) {
      const Lists pair = list.pair_from(edge);
      reweigh(pair, weighting_, repeats);
      for (float& weight : pair.weights) {
        has_weights |= weight > 0 && weight != 1;
        weight = std::abs(weight);
      }
      edge += pair.neighbours.size();
    }
    if (layout.weighted || layout.timed) sort_all_repeats(list, repeats);
    double total = degree;
    if (degree > 0 && !arrays_.alias.empty()) {
      total = build_alias(list.weights, &arrays_.alias[start.edge], scratch);
    } else if (layout.weighted) {
      total = std::accumulate(list.weights.begin(), list.weights.end(), 0.0);
    }
    if (!arrays_.strengths.empty()) {
      arrays_.strengths[first - first_source_ + i] =
          static_cast<float>(std::min<double>(total, FLT_MAX));
    }
    if (degree == 0) continue;
    if (!arrays_.bytes.empty()) {
      with_fast_bits([&] {
        EliasFano(degree, layout.destinations).encode(list.neighbours, &arrays_.bytes[start.byte]);
      });
    }
    if (!arrays_.recency.empty()) {
      recency.encode(list.neighbours, list.times, &arrays_.recency[start.edge]);
    }
  }
  return has_weights;
}

}  // namespace shardwalk

#include "packer.h"

#include <algorithm>

namespace shardwalk {
namespace {

// Turns one column of the records from arrival numbers into rows.
void translate(std::span<uint32_t> records, size_t column, size_t words,
               std::span<const Row> rows) {
  const size_t ahead = 32 * words;
  for (size_t i = column; i < records.size(); i += words) {
    if (i + ahead < records.size()) __builtin_prefetch(rows.data() + records[i + ahead]);
    require(records[i] < rows.size(), "a node has no row");
    records[i] = rows[records[i]];
  }
}

// A stable radix sort of records by their second word.
template <size_t kWords>
void sort_by_destination(std::vector<uint32_t>& records, Row destinations) {
  constexpr unsigned kWidestDigit = 11;
  const auto bits = static_cast<unsigned>(std::bit_width(destinations));
  const auto width = static_cast<unsigned>(divide_up(bits, divide_up(bits, kWidestDigit)));
  std::vector<uint32_t> sorted(records.size());
  for (unsigned shift = 0; shift < bits; shift += width) {
    const auto digit = [&](size_t i) { return records[i + 1] >> shift & low_mask(width); };
    std::array<size_t, 1 << kWidestDigit> cursors{};
    for (size_t i = 0; i < records.size(); i += kWords) cursors[digit(i)] += kWords;
    std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), size_t{0});
    for (size_t i = 0; i < records.size(); i += kWords) {
      size_t& cursor = cursors[digit(i)];
      std::copy_n(&records[i], kWords, &sorted[cursor]);
      cursor += kWords;
    }
    records.swap(sorted);
  }
}

// Parallel edges arrive in any order, and the store must not depend on it. Either of `weights` and
// `times` may be empty. `repeats` is scratch.
void sort_repeats(std::span<const uint32_t> neighbours, std::span<float> weights,
                  std::span<double> times, std::vector<std::pair<float, double>>& repeats) {
  for (size_t begin = 0, end; begin < neighbours.size(); begin = end) {
    for (end = begin + 1; end < neighbours.size() && neighbours[end] == neighbours[begin];) ++end;
    if (end - begin == 1) continue;
    repeats.clear();
    for (size_t i = begin; i < end; ++i) {
      repeats.emplace_back(weights.empty() ? 1 : weights[i], times.empty() ? 0 : times[i]);
    }
    std::ranges::sort(repeats);
    for (size_t i = begin; i < end; ++i) {
      if (!weights.empty()) weights[i] = repeats[i - begin].first;
      if (!times.empty()) times[i] = repeats[i - begin].second;
    }
  }
}

}  // namespace

EdgeSorter::EdgeSorter(Spill spill, Row first_source, Row destinations,
                       std::span<const ListStart> starts, RecordLayout layout, uint64_t bin_edges)
    : spill_(spill),
      first_source_(first_source),
      destinations_(destinations),
      starts_(starts),
      layout_(layout) {
  require(!starts.empty(), "the lists have no starts");
  // Any two adjacent bins hold more than bin_edges, which keeps bin numbers within 16 bits.
  bin_edges = std::max(bin_edges, starts.back().edge / (UINT16_MAX / 2 - 1) + 1);
  const auto sources = static_cast<Row>(starts.size() - 1);
  bin_of_.resize(sources);
  bin_starts_.push_back(0);
  for (Row source = 0; source < sources; ++source) {
    const uint64_t with_this_one = starts[source + 1].edge - starts[bin_starts_.back()].edge;
    if (source > bin_starts_.back() && with_this_one > bin_edges) bin_starts_.push_back(source);
    bin_of_[source] = static_cast<uint16_t>(bin_starts_.size() - 1);
  }
  bin_starts_.push_back(sources);
  filled_.resize(bins());
}

void EdgeSorter::scatter(const EdgeLog& log, uint64_t first, uint64_t count, bool flipped,
                         std::span<const Row> source_rows, std::span<const Row> destination_rows) {
  std::vector<uint32_t> records = log.read(first, count);
  const RecordLayout logged = log.layout(), ours = layout_;
  const size_t log_words = logged.words(), words = ours.words();
  // Each look-up in a table by node has a loop to itself, so that many cache misses overlap.
  translate(records, flipped, log_words, source_rows);
  size_t kept = 0;
  for (size_t i = 0; i < records.size(); i += log_words) {
    const uint32_t source = records[i + flipped] - first_source_, to = records[i + !flipped];
    logged.write(&records[kept], source, to, logged.weight(&records[i]), logged.time(&records[i]));
    kept += source < bin_of_.size() ? log_words : 0;
  }
  records.resize(kept);
  translate(records, 1, log_words, destination_rows);
  std::vector<uint16_t> bin_numbers(kept / log_words);
  for (size_t n = 0; n < bin_numbers.size(); ++n) bin_numbers[n] = bin_of_[records[n * log_words]];

  std::vector<size_t> ends(bins());
  for (uint16_t bin : bin_numbers) ends[bin] += words;
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});
  std::vector<uint32_t> binned(bin_numbers.size() * words);
  for (size_t n = 0, i = 0; n < bin_numbers.size(); ++n, i += log_words) {
    size_t& cursor = ends[bin_numbers[n]];
    const uint32_t* record = &records[i];
    ours.write(&binned[cursor], record[0], record[1], logged.weight(record), logged.time(record));
    cursor += words;
  }
  for (size_t bin = 0, begin = 0; bin < bins(); begin = ends[bin++]) {
    const size_t size = ends[bin] - begin;
    if (size == 0) continue;
    const uint64_t edge = first_edge(bin) + std::atomic_ref(filled_[bin]).fetch_add(size / words);
    spill_.write(edge * words, std::span(binned).subspan(begin, size));
  }
}

void EdgeSorter::for_each_list(size_t bin, auto visit) const {
  require(bin < bins(), "no such bin");
  const uint64_t base = first_edge(bin), edges = first_edge(bin + 1) - base;
  require(filled_[bin] == edges, "the bin's edges differ from the degrees");
  if (edges == 0) return;
  const RecordLayout ours = layout_;
  const size_t words = ours.words();
  std::vector<uint32_t> records(edges * words);
  spill_.read(base * words, records);
  constexpr std::array kSorts{sort_by_destination<2>, sort_by_destination<3>,
                              sort_by_destination<4>, sort_by_destination<5>};
  kSorts[words - 2](records, destinations_);

  const Row begin = bin_starts_[bin], end = bin_starts_[bin + 1];
  std::vector<uint64_t> cursors(end - begin);
  for (Row source = begin; source < end; ++source) {
    cursors[source - begin] = starts_[source].edge - base;
  }
  std::vector<uint32_t> neighbours(edges);
  std::vector<float> weights(ours.weighted ? edges : 0);
  std::vector<double> times(ours.timed ? edges : 0);
  for (size_t i = 0; i < records.size(); i += words) {
    const uint64_t position = cursors[records[i] - begin]++;
    neighbours[position] = records[i + 1];
    if (ours.weighted) weights[position] = ours.weight(&records[i]);
    if (ours.timed) times[position] = ours.time(&records[i]);
  }

  std::vector<std::pair<float, double>> repeats;
  for (Row source = begin; source < end; ++source) {
    const uint64_t first = starts_[source].edge, degree = starts_[source + 1].edge - first;
    if (degree == 0) continue;
    const auto of_source = [&](auto& values) {
      return values.empty() ? std::span(values) : std::span(values).subspan(first - base, degree);
    };
    if (words > 2)
      sort_repeats(of_source(neighbours), of_source(weights), of_source(times), repeats);
    visit(source, of_source(neighbours), of_source(weights), of_source(times));
  }
}

void EdgeSorter::reweigh(size_t bin, bool logarithm, EdgeLog& out) const {
  const RecordLayout theirs = out.layout();
  require(theirs.weighted, "the log takes no weights");
  std::vector<uint32_t> records;
  for_each_list(bin, [&](Row source, auto neighbours, auto weights, auto times) {
    for (size_t begin = 0, end; begin < neighbours.size(); begin = end) {
      double total = 0;
      for (end = begin; end < neighbours.size() && neighbours[end] == neighbours[begin]; ++end) {
        total += weights.empty() ? 1 : weights[end];
      }
      const double share = (logarithm ? std::log1p(total) : 1) / static_cast<double>(end - begin);
      for (size_t i = begin; i < end; ++i) {
        records.resize(records.size() + theirs.words());
        theirs.write(&records[records.size() - theirs.words()], first_source_ + source,
                     neighbours[i], static_cast<float>(share), times.empty() ? kNoTime : times[i]);
      }
    }
  });
  out.append(records, first_source_ + bin_of_.size(), destinations_);
}

Packer::Packer(Spill spill, Row first_source, Row destinations, std::span<const ListStart> starts,
               std::span<uint8_t> bytes, std::span<AliasSlot> alias, uint64_t bin_edges,
               std::span<Recency> recency, const AgeLimits& age_limits)
    : EdgeSorter(spill, first_source, destinations, starts, {!alias.empty(), !recency.empty()},
                 bin_edges),
      bytes_(bytes),
      alias_(alias),
      recency_(recency),
      age_limits_(age_limits) {
  require(bytes.size() >= starts.back().byte + kBitPadding &&
              (alias.empty() || alias.size() == starts.back().edge) &&
              (recency.empty() || recency.size() == starts.back().edge),
          "the arrays do not fit the lists");
}

void Packer::pack(size_t bin) {
  std::vector<double> scratch;
  for_each_list(bin, [&](Row source, auto neighbours, auto weights, auto times) {
    const ListStart& start = starts_[source];
    const EliasFano list(static_cast<uint32_t>(neighbours.size()), destinations_);
    list.encode(neighbours, bytes_.data() + start.byte);
    if (layout_.weighted) build_alias(weights, &alias_[start.edge], scratch);
    if (layout_.timed) {
      encode_recency(neighbours, times, age_limits_, &recency_[start.edge], scratch);
    }
  });
}

}  // namespace shardwalk

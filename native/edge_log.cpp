#include "edge_log.h"

#include <algorithm>

namespace shardwalk {
namespace {

void increment(uint32_t& count) { count += count != UINT32_MAX; }

}  // namespace

void EdgeLog::add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids) {
  const size_t lines = batch.sources.size(), words = layout_.words();
  require(batch.destinations.size() == lines &&
              batch.weights.size() == (layout_.weighted ? lines : 0) &&
              (batch.times.empty() || batch.times.size() == lines),
          "the batch's columns do not fit the log");
  const Words sources = make_words(lines), destinations = make_words(lines);
  source_ids.intern(batch.sources, sources.get());
  destination_ids.intern(batch.destinations, destinations.get());

  const Words records = make_words(lines * words);
  uint32_t* next = records.get();
  uint64_t fingerprint = 0, time_fingerprint = 0;
  const uint64_t sampled_below = times_ ? times_->limit() : 0;
  std::vector<TimeSample::Entry> sampled;
  with_layout(layout_, [&](RecordLayout layout) {
    for (size_t i = 0; i < lines; ++i) {
      const float weight = layout.weighted ? batch.weights[i] : 1.0f;
      if (weight == 0) continue;
      const uint64_t hash = mix(batch.sources[i].hash() + kGolden * batch.destinations[i].hash() +
                                uint64_t{std::bit_cast<uint32_t>(weight)});
      fingerprint += hash;
      double time = kNoTime;
      if (layout.timed) {
        if (!batch.times.empty() && !std::isnan(batch.times[i])) time = batch.times[i];
        const uint64_t timed_hash = mix(hash + std::bit_cast<uint64_t>(time));
        time_fingerprint += timed_hash;
        if (timed_hash <= sampled_below) sampled.push_back({timed_hash, time});
      }
      next[0] = sources[i];
      next[1] = destinations[i];
      layout.write(next, weight, time);
      next += layout.words();
    }
  });

  const std::span<const uint32_t> kept(records.get(), next);
  count(kept, source_ids.size(), destination_ids.size());
  spill_.append(std::as_bytes(kept));
  zero_weight_edges_ += lines - kept.size() / words;
  fingerprint_ += fingerprint;
  time_fingerprint_ += time_fingerprint;
  if (!sampled.empty()) times_->add(sampled);
}

void EdgeLog::count(std::span<const uint32_t> records, size_t sources, size_t destinations) {
  const size_t words = layout_.words(), ahead = 32 * words;
  for (size_t end : {0, 1}) {
    const std::lock_guard lock(degree_mutexes_[end]);
    degrees_[end].resize(std::max(degrees_[end].size(), end == 0 ? sources : destinations));
    uint32_t* const degrees = degrees_[end].data();
    for (size_t i = end; i < records.size(); i += words) {
      if (i + ahead < records.size()) __builtin_prefetch(degrees + records[i + ahead]);
      increment(degrees[records[i]]);
    }
  }
  for (size_t i = 0; layout_.weighted && !has_weights_ && i < records.size(); i += words) {
    if (layout_.weight(&records[i]) != 1) has_weights_ = true;
  }
}

Words EdgeLog::read(uint64_t first, uint64_t count) const {
  require(first <= size() && count <= size() - first, "past the end of the log");
  Words records = make_words(count * layout_.words());
  spill_.read(first * record_bytes(),
              std::as_writable_bytes(std::span(records.get(), count * layout_.words())));
  return records;
}

void EdgeLog::for_each_chunk(auto visit) const {
  constexpr uint64_t kStep = 1 << 16;
  for (uint64_t first = 0; first < size(); first += kStep) {
    const uint64_t count = std::min(kStep, size() - first);
    visit(std::span(read(first, count).get(), count * layout_.words()));
  }
}

void EdgeLog::recount(std::span<const Row> source_rows, std::span<const Row> destination_rows) {
  degrees_ = {};
  has_weights_ = false;
  for_each_chunk([&, words = layout_.words()](std::span<uint32_t> records) {
    size_t kept = 0;
    for (size_t i = 0; i < records.size(); i += words) {
      const uint32_t from = records[i], to = records[i + 1];
      require(from < source_rows.size() && to < destination_rows.size(), "a node is not listed");
      for (size_t word = 0; word < words; ++word) records[kept + word] = records[i + word];
      kept += source_rows[from] != kNoRow && destination_rows[to] != kNoRow ? words : 0;
    }
    count(records.first(kept), source_rows.size(), destination_rows.size());
  });
}

Degrees EdgeLog::loops(size_t nodes) const {
  Degrees counts(nodes);
  for_each_chunk([&](std::span<const uint32_t> records) {
    for (size_t i = 0; i < records.size(); i += layout_.words()) {
      if (records[i] == records[i + 1]) increment(counts.at(records[i]));
    }
  });
  return counts;
}

}  // namespace shardwalk

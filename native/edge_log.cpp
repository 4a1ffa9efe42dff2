#include "edge_log.h"

#include <algorithm>
#include <bit>

namespace shardwalk {

void EdgeLog::add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids) {
  const size_t lines = batch.sources.size(), words = record_words();
  require(batch.destinations.size() == lines &&
              batch.weights.size() == (layout_.weighted ? lines : 0) &&
              (batch.times.empty() || batch.times.size() == lines),
          "the batch's columns do not fit the log");
  std::vector<uint32_t> sources(lines), destinations(lines), records(lines * words);
  source_ids.intern(batch.sources, sources.data());
  destination_ids.intern(batch.destinations, destinations.data());

  size_t kept = 0;
  uint64_t fingerprint = 0, time_fingerprint = 0;
  std::vector<TimeSample::Entry> sampled;
  const RecordLayout layout = layout_;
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
      if (times_.wants(timed_hash)) sampled.emplace_back(timed_hash, time);
    }
    layout.write(&records[kept++ * words], sources[i], destinations[i], weight, time);
  }
  records.resize(kept * words);

  append(records, source_ids.size(), destination_ids.size());
  zero_weight_edges_ += lines - kept;
  fingerprint_ += fingerprint;
  time_fingerprint_ += time_fingerprint;
  if (!sampled.empty()) times_.add(sampled);
}

void EdgeLog::add_kept(const EdgeLog& whole, uint64_t first, uint64_t count,
                       std::span<const bool> sources, std::span<const bool> destinations) {
  require(whole.layout_ == layout_, "the logs' records differ");
  std::vector<uint32_t> records = whole.read(first, count);
  const size_t words = record_words();
  size_t kept = 0;
  for (size_t i = 0; i < records.size(); i += words) {
    const uint32_t from = records[i], to = records[i + 1];
    require(from < sources.size() && to < destinations.size(), "a node has no flag");
    for (size_t word = 0; word < words; ++word) records[kept + word] = records[i + word];
    kept += sources[from] && destinations[to] ? words : 0;
  }
  append(std::span(records).first(kept), sources.size(), destinations.size());
}

std::vector<uint64_t> EdgeLog::loops(size_t nodes) const {
  constexpr uint64_t kStep = 1 << 16;
  std::vector<uint64_t> counts(nodes);
  for (uint64_t first = 0; first < size_; first += kStep) {
    const std::vector<uint32_t> records = read(first, std::min(kStep, size_ - first));
    for (size_t i = 0; i < records.size(); i += record_words()) {
      if (records[i] == records[i + 1]) ++counts.at(records[i]);
    }
  }
  return counts;
}

void EdgeLog::append(std::span<const uint32_t> records, size_t sources, size_t destinations) {
  const size_t words = record_words();
  count(records, 0, sources);
  count(records, 1, destinations);
  spill_.write(size_.fetch_add(records.size() / words) * words, records);
  for (size_t i = 2; layout_.weighted && !has_weights_ && i < records.size(); i += words) {
    if (std::bit_cast<float>(records[i]) != 1) has_weights_ = true;
  }
}

void EdgeLog::count(std::span<const uint32_t> records, size_t end, size_t nodes) {
  const std::lock_guard lock(end_mutexes_[end]);
  auto& [counts, weights] = ends_[end];
  if (counts.size() < nodes) {
    counts.resize(nodes);
    if (layout_.weighted) weights.resize(nodes);
  }
  const size_t words = record_words(), ahead = 32 * words;
  for (size_t i = end; i < records.size(); i += words) {
    if (i + ahead < records.size()) __builtin_prefetch(&counts[records[i + ahead]]);
    ++counts[records[i]];
  }
  for (size_t i = 0; layout_.weighted && i < records.size(); i += words) {
    weights[records[i + end]] += std::bit_cast<float>(records[i + 2]);
  }
}

std::vector<uint32_t> EdgeLog::read(uint64_t first, uint64_t count) const {
  require(first <= size_ && count <= size_ - first, "past the end of the log");
  std::vector<uint32_t> records(count * record_words());
  spill_.read(first * record_words(), records);
  return records;
}

}  // namespace shardwalk

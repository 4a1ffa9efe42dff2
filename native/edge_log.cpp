#include "edge_log.h"

#include <bit>

namespace shardwalk {

void EdgeLog::add(const EdgeBatch& batch, IdTable& source_ids, IdTable& destination_ids) {
  const size_t lines = batch.sources.size(), words = record_words();
  require(batch.destinations.size() == lines && batch.weights.size() == (weighted_ ? lines : 0),
          "the batch's columns do not fit the log");
  std::vector<uint32_t> sources(lines), destinations(lines), records(lines * words);
  source_ids.intern(batch.sources, sources.data());
  destination_ids.intern(batch.destinations, destinations.data());

  size_t kept = 0;
  uint64_t fingerprint = 0;
  bool has_weights = false;
  for (size_t i = 0; i < lines; ++i) {
    const float weight = weighted_ ? batch.weights[i] : 1.0f;
    if (weight == 0) continue;
    has_weights |= weight != 1;
    const auto weight_bits = std::bit_cast<uint32_t>(weight);
    fingerprint += mix(batch.sources[i].hash() + kGolden * batch.destinations[i].hash() +
                       uint64_t{weight_bits});
    uint32_t* record = &records[kept++ * words];
    record[0] = sources[i];
    record[1] = destinations[i];
    if (weighted_) record[2] = weight_bits;
  }
  records.resize(kept * words);

  count(records, 0, source_ids.size());
  count(records, 1, destination_ids.size());
  spill_.write(size_.fetch_add(kept) * words, records);
  zero_weight_edges_ += lines - kept;
  fingerprint_ += fingerprint;
  if (has_weights) has_weights_ = true;
}

void EdgeLog::count(std::span<const uint32_t> records, size_t end, size_t nodes) {
  const std::lock_guard lock(end_mutexes_[end]);
  auto& [counts, weights] = ends_[end];
  if (counts.size() < nodes) {
    counts.resize(nodes);
    if (weighted_) weights.resize(nodes);
  }
  for (size_t i = 0; i < records.size(); i += record_words()) {
    ++counts[records[i + end]];
    if (weighted_) weights[records[i + end]] += std::bit_cast<float>(records[i + 2]);
  }
}

std::vector<uint32_t> EdgeLog::read(uint64_t first, uint64_t count) const {
  require(first <= size_ && count <= size_ - first, "past the end of the log");
  std::vector<uint32_t> records(count * record_words());
  spill_.read(first * record_words(), records);
  return records;
}

}  // namespace shardwalk

#include "shuffle.h"

#include <numeric>

#include "bits.h"

namespace shardwalk {
namespace {

// Turns one column of the records into rows, and returns whether all have one.
bool translate(std::span<uint32_t> records, size_t column, size_t words,
               std::span<const Row> rows) {
  const size_t ahead = 32 * words;
  Row largest = 0;
  for (size_t i = column; i < records.size(); i += words) {
    if (i + ahead < records.size()) __builtin_prefetch(rows.data() + records[i + ahead]);
    require(records[i] < rows.size(), "a node is not listed");
    largest = std::max(largest, records[i] = rows[records[i]]);
  }
  return largest != kNoRow;
}

}  // namespace

EdgeBins::EdgeBins(Spill& spill, BinLayout layout, uint64_t extent_bytes, std::vector<bool> wanted)
    : spill_(spill), layout_(layout), extent_bytes_(extent_bytes), wanted_(std::move(wanted)) {
  require(layout.shift < 32 && wanted_.size() == layout.bins(), "the bins do not fit the layout");
  extents_.resize(layout.bins());
  room_.resize(layout.bins());
}

void EdgeBins::add(std::span<const uint32_t> records, RecordLayout logged, bool flipped) {
  const BinLayout layout = layout_;
  const RecordLayout ours = layout.record();
  const size_t log_words = logged.words(), words = ours.words();
  std::vector<size_t> ends(layout.bins());
  for (size_t i = flipped; i < records.size(); i += log_words) {
    require(records[i] < layout.sources, "a source is out of range");
    ends[records[i] >> layout.shift] += words;
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});

  const Words binned = make_words(records.size() / log_words * words);
  const unsigned bits = layout.destination_bits();
  const auto place = [&, shift = layout.shift](RecordLayout from, RecordLayout to) {
    const auto mask = static_cast<uint32_t>(low_mask(shift));
    for (size_t i = 0; i < records.size(); i += from.words()) {
      const uint32_t* edge = &records[i];
      const uint32_t source = edge[flipped], destination = edge[!flipped];
      size_t& cursor = ends[source >> shift];
      uint32_t* record = &binned[cursor];
      cursor += to.words();
      if (to.end_words == 1) {
        record[0] = static_cast<uint32_t>(uint64_t{source & mask} << bits | destination);
      } else {
        record[0] = destination;
        record[1] = source & mask;
      }
      to.write(record, flipped ? -from.weight(edge) : from.weight(edge), from.time(edge));
    }
  };
  with_layout(logged, [&](RecordLayout theirs) {
    // Bare pairs may still go to bins that have weights or times.
    if (theirs.words() == 2 && words == 1) return place(theirs, RecordLayout{1});
    place(theirs, ours);
  });
  for (size_t bin = 0, begin = 0; bin < ends.size(); begin = ends[bin++]) {
    if (ends[bin] == begin || !wanted_[bin]) continue;
    append(bin, std::as_bytes(std::span(&binned[begin], ends[bin] - begin)));
  }
}

void EdgeBins::append(size_t bin, std::span<const std::byte> bytes) {
  std::unique_lock lock(mutex_);
  std::vector<Extent>& extents = extents_[bin];
  if (room_[bin] < bytes.size()) {
    // The bytes that the last extent leaves unused are a hole in the file.
    room_[bin] = std::max<uint64_t>(extent_bytes_, bytes.size());
    extents.push_back({spill_.reserve(room_[bin]), 0});
  }
  const uint64_t offset = extents.back().offset + extents.back().size;
  extents.back().size += bytes.size();
  room_[bin] -= bytes.size();
  lock.unlock();
  spill_.write(offset, bytes);
}

void shuffle_edges(const EdgeLog& log, uint64_t first, uint64_t count,
                   std::span<const Row> source_rows, std::span<const Row> destination_rows,
                   EdgeBins& forward, EdgeBins* backward) {
  const size_t words = log.layout().words();
  const Words read = log.read(first, count);
  std::span records(read.get(), count * words);
  // Each look-up in a table by node has a loop to itself, so that many cache misses overlap.
  const bool has_sources = translate(records, 0, words, source_rows);
  if (!translate(records, 1, words, destination_rows) || !has_sources) {
    size_t kept = 0;
    for (size_t i = 0; i < records.size(); i += words) {
      for (size_t word = 0; word < words; ++word) records[kept + word] = records[i + word];
      kept += records[kept] != kNoRow && records[kept + 1] != kNoRow ? words : 0;
    }
    records = records.first(kept);
  }
  forward.add(records, log.layout(), false);
  if (backward) backward->add(records, log.layout(), true);
}

}  // namespace shardwalk

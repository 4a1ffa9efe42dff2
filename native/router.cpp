#include "router.h"

namespace shardwalk {

Router::Router(std::vector<Row> run_starts, std::vector<uint32_t> run_owners, Exchange exchange)
    : run_starts_(std::move(run_starts)),
      run_owners_(std::move(run_owners)),
      exchange_(std::move(exchange)) {
  require(!run_starts_.empty() && run_starts_.size() == run_owners_.size(), "bad ownership runs");
}

// Owners are random, so this search avoids branches.
uint32_t Router::owner(Row node) const {
  size_t run = 0;
  for (size_t left = run_starts_.size(); left > 1; left -= left / 2) {
    run += (run_starts_[run + left / 2] <= node) * (left / 2);
  }
  return run_owners_[run];
}

void Router::answer(Ask ask, const Questions& questions, uint32_t* answers) const {
  const size_t count = questions.nodes.size();
  require(questions.directions.size() == count && questions.arguments.size() == count,
          "the questions' arrays differ in length");
  std::vector<Parcel> parcels(std::ranges::max(run_owners_) + 1);
  std::vector<uint32_t> owners(count), sizes(parcels.size());
  // Until the answers come, `answers` holds each question's place in its parcel.
  for (size_t i = 0; i < count; ++i) answers[i] = sizes[owners[i] = owner(questions.nodes[i])]++;
  for (size_t server = 0; server < parcels.size(); ++server) {
    const size_t size = sizes[server];
    parcels[server] = {std::vector<Row>(size), std::vector<Direction>(size),
                       std::vector<uint32_t>(size), std::vector<uint32_t>(size)};
  }
  for (size_t i = 0; i < count; ++i) {
    Parcel& parcel = parcels[owners[i]];
    parcel.nodes[answers[i]] = questions.nodes[i];
    parcel.directions[answers[i]] = questions.directions[i];
    parcel.arguments[answers[i]] = questions.arguments[i];
  }
  exchange_(ask, parcels);
  for (size_t i = 0; i < count; ++i) answers[i] = parcels[owners[i]].answers[answers[i]];
}

}  // namespace shardwalk

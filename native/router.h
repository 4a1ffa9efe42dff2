// A graph spread over servers: sends each question to the server that owns its node.
#pragma once

#include <functional>

#include "shard.h"

namespace shardwalk {

class Router final : public Graph {
 public:
  struct Parcel {
    std::vector<Row> nodes;
    std::vector<Direction> directions;
    std::vector<uint32_t> arguments, answers;
  };
  // Gets one parcel for each server, and fills each one's answers, already sized.
  using Exchange = std::function<void(Ask, std::span<Parcel>)>;

  // Rows from run_starts[i] up to the next start belong to server run_owners[i].
  Router(std::vector<Row> run_starts, std::vector<uint32_t> run_owners, Exchange exchange);

  void answer(Ask ask, const Questions& questions, uint32_t* answers) const override;

 private:
  uint32_t owner(Row node) const;

  std::vector<Row> run_starts_;
  std::vector<uint32_t> run_owners_;
  Exchange exchange_;
};

}  // namespace shardwalk

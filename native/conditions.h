// The comparisons that the `where` key makes on a row's fields.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardwalk {

// Compares fields with one constant. Numbers compare as numbers, with true as 1 and false as 0,
// dates as times, and anything else as text, which has no order.
class Comparison {
 public:
  // `sign` is =, !=, <, <=, > or >=. Throws if it asks for the order of a text.
  Comparison(std::string_view sign, std::string constant);

  // A missing field passes no comparison. No result means that the field has no order against
  // the constant, as a word has none against a number.
  std::optional<bool> holds(std::string_view field) const;

 private:
  std::string text_;
  std::optional<long double> number_;  // Wide enough to keep 64-bit integers apart.
  std::optional<double> date_;
  bool if_less_, if_equal_, if_greater_;
};

}  // namespace shardwalk

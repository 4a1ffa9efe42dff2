// A fuzzer's bytes as arguments.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <vector>

#include "checks.h"

namespace shardwalk::tests {

class Input : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  template <typename T>
  T up_to(T most) {
    return ConsumeIntegralInRange<T>(0, most);
  }

  // Mostly small enough to pass a check, and now and then anything.
  template <typename T>
  T mostly_up_to(T most) {
    return ConsumeIntegral<uint8_t>() == 255 ? ConsumeIntegral<T>() : up_to(most);
  }

  template <typename T>
  std::vector<T> list(size_t size, T most) {
    std::vector<T> values(size);
    for (T& value : values) value = mostly_up_to(most);
    return values;
  }
};

}  // namespace shardwalk::tests

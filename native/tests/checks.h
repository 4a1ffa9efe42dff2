// Assertions that no build turns off, and a fuzzer's bytes as arguments.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                        \
    }                                                                      \
  } while (false)

namespace shardwalk::tests {

// Whether `work` got past the checks at the boundary. Any other exception ends the process.
bool is_accepted(auto work) {
  try {
    work();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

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

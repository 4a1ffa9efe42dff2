// Chooses among the compiled kernels.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace shardwalk {

// The sets that this CPU can run, the fastest last.
const std::vector<const Kernels*>& usable_kernels();
const Kernels& kernels_named(std::string_view name);

// Denormal floats are a hundred times slower on some CPUs. This thread takes them as zero for as
// long as the object lives.
class FlushDenormals {
 public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  ~FlushDenormals();

 private:
  [[maybe_unused]] unsigned saved_ = 0;
};

}  // namespace shardwalk

#include "dispatch.h"

#include <stdexcept>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace shardwalk {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512bf16 {
extern const Kernels kKernels;
}

const std::vector<const Kernels*>& usable_kernels() {
  static const auto usable = [] {
    std::vector<const Kernels*> sets{&baseline::kKernels};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi2")) {
      sets.push_back(&avx2::kKernels);
    }
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      sets.push_back(&avx512::kKernels);
      // Only on AMD's processors has the 16-bit product been measured to be the faster one.
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
        sets.push_back(&avx512bf16::kKernels);
      }
    }
#endif
    return sets;
  }();
  return usable;
}

const Kernels& kernels_named(std::string_view name) {
  for (const Kernels* set : usable_kernels()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this CPU cannot run that instruction set");
}

#ifdef __x86_64__
FlushDenormals::FlushDenormals() : saved_(_mm_getcsr()) {
  constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero);
}
FlushDenormals::~FlushDenormals() { _mm_setcsr(saved_); }
#else
FlushDenormals::FlushDenormals() = default;
FlushDenormals::~FlushDenormals() = default;
#endif

}  // namespace shardwalk

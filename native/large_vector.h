// A vector for large arrays that are read at random, where most of the time goes on page tables.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <vector>

namespace shardwalk {

// Large blocks are mappings of their own, on huge pages, and go back to the system when freed.
template <typename T>
struct LargeAllocator {
  using value_type = T;
  static constexpr size_t kHugePage = 2 << 20;

  LargeAllocator() = default;
  template <typename Other>
  LargeAllocator(const LargeAllocator<Other>&) {}
  bool operator==(const LargeAllocator&) const = default;

  T* allocate(size_t count) {
    if (count * sizeof(T) < kHugePage) return std::allocator<T>().allocate(count);
    void* block =
        mmap(nullptr, mapped(count), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) throw std::bad_alloc();
    // A huge page for the rest could double the memory of a small block.
    madvise(block, (count * sizeof(T)) & -kHugePage, MADV_HUGEPAGE);
    return static_cast<T*>(block);
  }

  void deallocate(T* block, size_t count) {
    if (count * sizeof(T) < kHugePage) return std::allocator<T>().deallocate(block, count);
    munmap(block, mapped(count));
  }

 private:
  static size_t mapped(size_t count) { return (count * sizeof(T) + kHugePage - 1) & -kHugePage; }
};

template <typename T>
using LargeVector = std::vector<T, LargeAllocator<T>>;

}  // namespace shardwalk

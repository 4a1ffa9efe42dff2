// A scratch file that many threads fill and read.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <span>
#include <system_error>

namespace shardwalk {

// A run of a spill's bytes.
struct Extent {
  uint64_t offset, size;
};

// A failure, such as a full disk, throws std::system_error.
class Spill {
 public:
  // Keeps a descriptor of its own, so the caller may close the file.
  explicit Spill(int descriptor) : descriptor_(::dup(descriptor)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  }
  ~Spill() { ::close(descriptor_); }

  uint64_t size() const { return size_; }
  // Returns the offset of that many new bytes. They take no space until they are written.
  uint64_t reserve(uint64_t bytes) { return size_.fetch_add(bytes); }
  // Frees the space from `size` on.
  void truncate(uint64_t size) {
    size_ = size;
    if (::ftruncate(descriptor_, static_cast<off_t>(size)) != 0) {
      throw std::system_error(errno, std::generic_category());
    }
  }

  void write(uint64_t offset, std::span<const std::byte> bytes) {
    transfer(::pwrite, offset, bytes);
  }
  uint64_t append(std::span<const std::byte> bytes) {
    const uint64_t offset = reserve(bytes.size());
    write(offset, bytes);
    return offset;
  }
  void read(uint64_t offset, std::span<std::byte> bytes) const { transfer(::pread, offset, bytes); }
  // Lays the extents end to end.
  void read(std::span<const Extent> extents, std::byte* bytes) const {
    for (const auto& [offset, size] : extents) {
      read(offset, {bytes, size});
      bytes += size;
    }
  }

 private:
  void transfer(auto call, uint64_t offset, auto bytes) const {
    while (!bytes.empty()) {
      const ssize_t moved =
          call(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) throw std::system_error(moved < 0 ? errno : EIO, std::generic_category());
      offset += static_cast<uint64_t>(moved);
      bytes = bytes.subspan(static_cast<size_t>(moved));
    }
  }

  int descriptor_;
  std::atomic<uint64_t> size_ = 0;
};

}  // namespace shardwalk

// A scratch file that threads read and write at positions of their own choosing.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <span>
#include <system_error>

namespace shardwalk {

// Borrows the descriptor. A failure, such as a full disk, throws std::system_error.
class Spill {
 public:
  explicit Spill(int descriptor) : descriptor_(descriptor) {}

  void write(uint64_t position, std::span<const uint32_t> words) const {
    transfer(::pwrite, position, std::as_bytes(words));
  }
  void read(uint64_t position, std::span<uint32_t> words) const {
    transfer(::pread, position, std::as_writable_bytes(words));
  }

 private:
  // Positions count 32-bit words.
  void transfer(auto call, uint64_t position, auto bytes) const {
    for (auto offset = static_cast<off_t>(position * sizeof(uint32_t)); !bytes.empty();) {
      const ssize_t moved = call(descriptor_, bytes.data(), bytes.size(), offset);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) throw std::system_error(moved < 0 ? errno : EIO, std::generic_category());
      offset += moved;
      bytes = bytes.subspan(static_cast<size_t>(moved));
    }
  }

  int descriptor_;
};

}  // namespace shardwalk

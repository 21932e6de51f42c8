// A device's memory, and the buffers of freed tensors that wait to be used again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace ferrule::runtime::gpu {

/// A place in a device's memory, which the host cannot read. OpenCL has only buffers, so there each
/// is given a range of made-up addresses, and views and overlaps are reckoned as anywhere else.
using Address = std::byte*;

class Device;

struct FreeMemory {
  Device* device = nullptr;
  int64_t bytes = 0;
  void operator()(Address address) const noexcept;
};

/// It may be freed while work that uses it is under way.
using Memory = std::unique_ptr<std::byte, FreeMemory>;

/// Only for a device with a single queue, where whatever uses a buffer next comes after its last
/// use.
class Spares {
 public:
  /// The size of the buffer for so many bytes: at most an eighth more, or a few hundred.
  static int64_t sizeFor(int64_t bytes);

  /// Null if there is none of this size.
  Memory take(int64_t size);
  void keep(Memory memory) noexcept;
  /// Frees them all, and returns whether there were any.
  bool trim();
  int64_t bytes();

 private:
  std::mutex mutex_;
  std::map<int64_t, std::vector<Memory>> bySize_;
  int64_t bytes_ = 0;
};

}  // namespace ferrule::runtime::gpu

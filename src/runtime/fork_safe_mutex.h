// A mutex that a forked child never finds held by a thread that stayed in the parent.
#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/os.h"

namespace ferrule::runtime {

/// The child takes it over, so what it guards must be usable after a holder stops anywhere.
class ForkSafeMutex {
 public:
  void lock() {
    const uint32_t ours = os::forkGeneration() + 1;
    while (holder_.exchange(ours, std::memory_order_acquire) == ours) os::park(holder_, ours);
  }

  void unlock() {
    holder_.store(0, std::memory_order_release);
    os::unpark(holder_);
  }

 private:
  std::atomic<uint32_t> holder_ = 0;  ///< 1 + the fork generation of the holder, or 0
};

}  // namespace ferrule::runtime

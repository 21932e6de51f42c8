// Waiting for another thread that is expected to finish within microseconds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/os.h"

namespace ferrule::runtime {

/// Keeps the data of two threads apart. Processors fetch cache lines in pairs.
constexpr size_t kFalseSharingBytes = 128;

/// Pauses at first. Then yields, since the awaited thread may need this very core.
class Backoff {
 public:
  void wait() {
    if (++rounds_ > kPauses) return os::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");  // "yield" takes no time on most cores
#endif
  }

  /// True after some hundred microseconds, when sleeping has become the better choice.
  bool tired() const { return rounds_ > kPauses + kYields; }

 private:
  static constexpr int64_t kPauses = 1000;
  static constexpr int64_t kYields = 300;
  int64_t rounds_ = 0;
};

}  // namespace ferrule::runtime

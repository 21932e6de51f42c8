// Lets Ctrl-C end a loop of a model.
#pragma once

#include <chrono>
#include <optional>

#include "python/object.h"

namespace ferrule::python {

class Interrupts {
 public:
  /// Is called without the GIL. Taking it can mean a wait, so this looks only now and then.
  /// Any result but 0 comes with a Python exception.
  int poll(Gil& gil) {
    constexpr std::chrono::milliseconds kInterval(100);
    const auto now = std::chrono::steady_clock::now();
    if (!lastLook_) lastLook_ = now;
    if (now - *lastLook_ < kInterval) return 0;
    lastLook_ = now;
    gil.acquire();
    const int status = PyErr_CheckSignals();
    gil.release();
    return status;
  }

 private:
  std::optional<std::chrono::steady_clock::time_point> lastLook_;
};

}  // namespace ferrule::python

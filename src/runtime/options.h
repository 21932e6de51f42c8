// Checks the options that a host passes.
#pragma once

#include <cstddef>
#include <cstring>

#include "ferrule/runtime.h"
#include "runtime/failure.h"

namespace ferrule::runtime {

constexpr int32_t kMaxThreads = 4096;

inline void checkThreads(int32_t threads) {
  if (threads >= 0 && threads <= kMaxThreads) return;
  throw Failure(FERRULE_INVALID_ARGUMENT, "expected from 1 to ", kMaxThreads, " threads, got ",
                threads);
}

/// `threads` serves where the host names no number.
inline ferrule_options withDefaults(const ferrule_options* given, int32_t threads = 1) {
  if (given == nullptr) return {.struct_size = sizeof(ferrule_options), .threads = threads};
  constexpr size_t kSizeBeforeGpus = offsetof(ferrule_options, outputs_on_device);
  if (given->struct_size != sizeof(ferrule_options) && given->struct_size != kSizeBeforeGpus) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "expected 'options.struct_size' to be ",
                  sizeof(ferrule_options), ", got ", given->struct_size,
                  "; it is unset, or this library is older than the host's header");
  }
  checkThreads(given->threads);
  ferrule_options options = {};
  std::memcpy(&options, given, given->struct_size);
  options.struct_size = sizeof(ferrule_options);
  if (options.threads == 0) options.threads = threads;
  return options;
}

}  // namespace ferrule::runtime

// The device memory of one call, kept for the next.
#pragma once

#include <optional>
#include <vector>

#include "runtime/gpu/device.h"

namespace ferrule::runtime::gpu {

struct Workspace {
  /// Each is a buffer of its own, since a device may limit the size of one.
  std::vector<Memory> blocks;
  /// For those in main memory.
  std::vector<Memory> inputs;
  std::vector<Memory> outputs;
  /// An int32 that kernels set to 1 + the number of a message.
  Memory status;
  bool statusIsZero = false;
  /// On which the last call may still be at work.
  std::optional<Stream> stream;
  std::vector<Argument> arguments;
  std::vector<std::optional<Address>> inputAddresses;
};

}  // namespace ferrule::runtime::gpu

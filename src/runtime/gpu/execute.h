// Runs the steps of one call on a GPU.
#pragma once

#include <functional>

#include "runtime/call.h"
#include "runtime/gpu/device.h"

namespace ferrule::runtime::gpu {

/// Where the call's outputs go: to the device if any input is there, or if the host asks for that.
/// Throws Failure for an input that is on another device, or misaligned on this one.
DLDevice placeOutputs(const Call& call, const Device& device);

/// Copies what is in main memory to the device and back, and waits only for that, for the sizes
/// that it must know, and for kernels that may fail. `before` is called with the position of each
/// step, and may change the constants.
void execute(const Call& call, Device& device, Module& module, const Constants& constants,
             const std::function<void(size_t step)>& before = {});

}  // namespace ferrule::runtime::gpu

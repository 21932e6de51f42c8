// What the emulated driver and its kernels share.
#pragma once

#include <cstddef>
#include <cstdint>

/// Set in each address of the device, so that the host crashes if it reads one.
constexpr uint64_t kOnDevice = uint64_t{1} << 55;

struct EmulatedKernel {
  void (*launch)(unsigned groups, unsigned threads, uint64_t* arguments);
  size_t arguments;
  unsigned mostThreads;
};

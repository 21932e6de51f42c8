// What the bytes of a GPU program's image hold.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::runtime::gpu {

/// Whether this is what `Image::isa` calls a GPU's code: "opencl" or "cuda".
inline bool isApi(std::string_view isa) { return isa == "opencl" || isa == "cuda"; }

struct Code {
  struct Kernel {
    std::string name;
    uint32_t threads = 0;  ///< in a group; 0 for a function that only kernels call
    uint32_t localBytes = 0;
  };
  std::vector<Kernel> kernels;  ///< in the order of `Image::entries`
  bool needsFloat64 = false;
  /// The driver gets the first that it can load: OpenCL C, or a cubin and then PTX.
  std::vector<std::string> forms;
};

std::vector<uint8_t> encode(const Code& code);
/// Throws Failure if the bytes are damaged.
Code decode(std::span<const uint8_t> bytes);

}  // namespace ferrule::runtime::gpu

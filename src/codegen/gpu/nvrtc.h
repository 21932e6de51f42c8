// NVIDIA's compiler of CUDA C, which is loaded when it is first needed.
#pragma once

#include <string>
#include <vector>

namespace ferrule::codegen {

/// Machine code for this architecture, if NVRTC knows it, and then PTX, which the drivers of later
/// ones compile. Throws InvalidInput, which says what to install, if there is no NVRTC.
std::vector<std::string> compileCuda(const std::string& source, int architecture);

}  // namespace ferrule::codegen

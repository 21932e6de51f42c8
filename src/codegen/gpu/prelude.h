// The definitions that make OpenCL C and CUDA C look alike to the emitter.
#pragma once

#include <string>

#include "kernel/target.h"

namespace ferrule::codegen {

std::string preludeFor(const Gpu& gpu, bool usesFloat64);

}  // namespace ferrule::codegen

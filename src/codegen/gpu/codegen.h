// Kernel IR to OpenCL C or CUDA C. One emitter writes both; a short prelude bridges the dialects.
#pragma once

#include <string>
#include <vector>

#include "kernel/ir.h"
#include "kernel/target.h"
#include "runtime/program.h"

namespace ferrule::codegen {

/// One translation unit. A kernel takes each number as 64 bits. It takes each pointer as an address
/// in CUDA, and as a buffer and an offset in OpenCL.
std::string writeGpuSource(const std::vector<kernel::Function>& functions, const Gpu& gpu);

/// An image whose bytes are a `runtime::gpu::Code`. CUDA's is compiled here, by NVRTC. OpenCL's is
/// source, which the device's driver compiles.
runtime::Image compileForGpu(const std::vector<kernel::Function>& functions, const Gpu& gpu);

}  // namespace ferrule::codegen

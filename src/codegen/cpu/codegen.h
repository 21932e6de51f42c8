// Kernel IR to machine code, through MLIR and LLVM.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "kernel/ir.h"
#include "kernel/target.h"
#include "runtime/program.h"

namespace ferrule::codegen {

struct CpuOptions {
  Target target;
  /// Threads that may compile at once. The image does not depend on it.
  int threads = 1;
  /// Called on the caller's thread as functions are finished. It may throw to stop the compile.
  std::function<void(size_t done, size_t total)> progress = {};
};

/// One flat, position-independent image that imports nothing, with an entry for each function.
runtime::Image compileForCpu(const std::vector<kernel::Function>& functions,
                             const CpuOptions& options);

}  // namespace ferrule::codegen

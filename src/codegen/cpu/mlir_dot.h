// The dot products of narrow words, in the best instructions that the target has.
#pragma once

#include <span>

#include "codegen/cpu/mlir_writer.h"
#include "kernel/target.h"

namespace ferrule::codegen {

/// As `kernel::Builder::dot`.
MlirValue writeDot(MlirWriter& out, MlirValue sums, std::span<const MlirValue> words, DType left,
                   const Target& target);

}  // namespace ferrule::codegen

// The scalar operations in MLIR, with every case defined that LLVM would leave as poison or a trap.
#pragma once

#include <span>

#include "codegen/cpu/mlir_writer.h"
#include "kernel/target.h"

namespace ferrule::codegen {

MlirValue writeCast(MlirWriter& out, MlirValue x, DType dtype);
/// Any operation that `kernel::Builder::apply` takes.
MlirValue writeApply(MlirWriter& out, ScalarOp op, std::span<const MlirValue> operands, Isa isa);

}  // namespace ferrule::codegen

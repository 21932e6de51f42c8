// The operations of kernel IR as expressions of C, in which none is undefined.
//
// With more than one lane, they are on OpenCL's vectors of F32 or I32. A Bool vector is one of
// ints that are 0 or -1.
#pragma once

#include <span>
#include <string>

#include "kernel/ir.h"

namespace ferrule::codegen {

struct Term {
  std::string text;  ///< needs no parentheses
  DType dtype = DType::I64;
  int lanes = 1;
  const Scalar* literal = nullptr;
};

std::string typeName(DType dtype, int lanes = 1);
std::string literalText(const Scalar& value, DType dtype);

/// Whether `applyText` takes vectors for this.
bool hasVectorForm(ScalarOp op, std::span<const Term> operands, DType result);
std::string applyText(ScalarOp op, std::span<const Term> operands, DType result);

}  // namespace ferrule::codegen

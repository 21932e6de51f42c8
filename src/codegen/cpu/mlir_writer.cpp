#include "codegen/cpu/mlir_writer.h"

#include <array>
#include <bit>
#include <charconv>

namespace ferrule::codegen {
namespace {

std::string hexadecimal(uint64_t bits) {
  std::array<char, 16> digits{};
  char* end = std::to_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr;
  return "0x" + std::string(digits.data(), end);
}

/// Floats are written as their bits, which is exact and covers NaN and the infinities.
std::string spell(Scalar value, DType dtype) {
  if (isHalf(dtype)) return std::to_string(std::get<int64_t>(value));
  value = convert(value, dtype);
  if (dtype == DType::F64) return hexadecimal(std::bit_cast<uint64_t>(std::get<double>(value)));
  if (dtype == DType::F32) {
    return hexadecimal(std::bit_cast<uint32_t>(static_cast<float>(std::get<double>(value))));
  }
  return std::to_string(std::get<int64_t>(value));
}

}  // namespace

void MlirWriter::append(const kernel::Type& type) {
  if (type.pointer) {
    write("!llvm.ptr");
  } else if (type.lanes > 1) {
    write("vector<", type.lanes, "x", kernel::Type{type.dtype}, ">");
  } else if (type.dtype == DType::Bool) {
    write("i1");
  } else {
    write(isFloat(type.dtype) && !isHalf(type.dtype) ? "f" : "i", 8 * byteSize(type.dtype));
  }
}

MlirValue MlirWriter::constant(Scalar value, kernel::Type type) {
  const std::string text = spell(value, type.dtype);
  if (type.lanes == 1) return define(type, "llvm.mlir.constant(", text, " : ", type, ") : ", type);
  return define(type, "llvm.mlir.constant(dense<", text, "> : ", type, ") : ", type);
}

MlirValue MlirWriter::unary(std::string_view operation, MlirValue x) {
  return define(x.type, operation, " ", x, " : ", x.type);
}

MlirValue MlirWriter::binary(std::string_view operation, MlirValue a, MlirValue b) {
  return define(a.type, operation, " ", a, ", ", b, " : ", a.type);
}

MlirValue MlirWriter::binary(std::string_view operation, MlirValue a, int64_t b) {
  return binary(operation, a, constant(b, a.type));
}

MlirValue MlirWriter::compare(std::string_view predicate, MlirValue a, MlirValue b) {
  return define({DType::Bool, a.type.lanes}, isFloat(a.type.dtype) ? "arith.cmpf " : "arith.cmpi ",
                predicate, ", ", a, ", ", b, " : ", a.type);
}

MlirValue MlirWriter::compare(std::string_view predicate, MlirValue a, int64_t b) {
  return compare(predicate, a, constant(b, a.type));
}

MlirValue MlirWriter::select(MlirValue condition, MlirValue a, MlirValue b) {
  return define(a.type, "llvm.select ", condition, ", ", a, ", ", b, " : ", condition.type, ", ",
                a.type);
}

MlirValue MlirWriter::convert(std::string_view operation, MlirValue x, DType dtype) {
  const kernel::Type type = {dtype, x.type.lanes};
  return define(type, operation, " ", x, " : ", x.type, " to ", type);
}

}  // namespace ferrule::codegen

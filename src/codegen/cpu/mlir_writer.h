// Spells single MLIR operations. Only numbers and fixed words ever reach the text.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "kernel/ir.h"

namespace ferrule::codegen {

/// An SSA value of the text. Half types are held as their bits, in i16.
struct MlirValue {
  int id = -1;
  kernel::Type type;
  /// Set if the value is a constant.
  const Scalar* literal = nullptr;
};

class MlirWriter {
 public:
  /// Appends words, integers, values and types.
  template <typename... Parts>
  void write(const Parts&... parts) {
    (append(parts), ...);
  }

  MlirValue fresh(kernel::Type type) { return {nextId_++, type}; }

  /// Writes a line that gives a new value the meaning of `parts`.
  template <typename... Parts>
  MlirValue define(kernel::Type type, const Parts&... parts) {
    const MlirValue value = fresh(type);
    write(value, " = ", parts..., "\n");
    return value;
  }

  /// `value` in each lane. A half type takes its bits.
  MlirValue constant(Scalar value, kernel::Type type);
  MlirValue unary(std::string_view operation, MlirValue x);
  MlirValue binary(std::string_view operation, MlirValue a, MlirValue b);
  MlirValue binary(std::string_view operation, MlirValue a, int64_t b);
  MlirValue compare(std::string_view predicate, MlirValue a, MlirValue b);
  MlirValue compare(std::string_view predicate, MlirValue a, int64_t b);
  MlirValue select(MlirValue condition, MlirValue a, MlirValue b);
  MlirValue convert(std::string_view operation, MlirValue x, DType dtype);

  std::string take() { return std::move(text_); }

 private:
  void append(std::string_view text) { text_ += text; }
  void append(std::integral auto number) { text_ += std::to_string(number); }
  void append(const MlirValue& value) { write("%", value.id); }
  void append(const kernel::Type& type);

  std::string text_;
  int nextId_ = 0;
};

}  // namespace ferrule::codegen

// Kernel IR as the text of an MLIR module. Text keeps MLIR's large headers out of all but one file.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "kernel/ir.h"
#include "kernel/target.h"

namespace ferrule::codegen {

/// The symbol of the program's function at this position. Functions' own names never reach MLIR.
std::string symbolOf(size_t position);

/// A program's functions, which calls find by name.
class FunctionTable {
 public:
  explicit FunctionTable(std::span<const kernel::Function> functions);

  const kernel::Function& operator[](size_t position) const { return functions_[position]; }
  /// Fails unless exactly one function has this name.
  size_t find(std::string_view name) const;

 private:
  std::span<const kernel::Function> functions_;
  std::unordered_multimap<std::string_view, size_t> positions_;
};

/// Defines the functions at positions `[begin, end)` and declares the others that they call.
std::string toMlir(const FunctionTable& functions, size_t begin, size_t end, const Target& target);

}  // namespace ferrule::codegen

// MLIR text to a position-independent ELF object, by a short LLVM pipeline. The schedules have
// already tiled, unrolled and vectorised, so LLVM only tidies up and selects instructions.
#pragma once

#include <memory>
#include <string>

#include "kernel/target.h"

namespace ferrule::codegen {

/// For one thread. An object depends only on its own text, not on those compiled before it.
class ObjectCompiler {
 public:
  explicit ObjectCompiler(Isa isa, Extension extension = Extension::None);
  ~ObjectCompiler();
  ObjectCompiler(const ObjectCompiler&) = delete;
  ObjectCompiler& operator=(const ObjectCompiler&) = delete;

  /// Throws InternalError with MLIR's or LLVM's message.
  std::string compile(const std::string& mlirText);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ferrule::codegen

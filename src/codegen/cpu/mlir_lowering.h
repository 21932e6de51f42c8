// MLIR text to LLVM IR.
#pragma once

#include <memory>
#include <string>

namespace llvm {
class LLVMContext;
class Module;
}  // namespace llvm

namespace mlir {
class FrozenRewritePatternSet;
class LLVMTypeConverter;
class MLIRContext;
}  // namespace mlir

namespace ferrule::codegen {

/// For one thread. Loading the dialects is slow, so one serves many modules.
class MlirLowering {
 public:
  MlirLowering();
  ~MlirLowering();
  MlirLowering(const MlirLowering&) = delete;
  MlirLowering& operator=(const MlirLowering&) = delete;

  /// `text` may use the arith, math, scf, vector and llvm dialects. Throws InternalError.
  std::unique_ptr<llvm::Module> lower(const std::string& text, llvm::LLVMContext& context);

 private:
  std::string diagnostics_;
  std::unique_ptr<mlir::MLIRContext> context_;
  std::unique_ptr<mlir::LLVMTypeConverter> converter_;
  std::unique_ptr<mlir::FrozenRewritePatternSet> patterns_;
};

}  // namespace ferrule::codegen

#include "codegen/cpu/mlir_lowering.h"

#include <llvm/IR/Module.h>
#include <mlir/Conversion/ArithToLLVM/ArithToLLVM.h>
#include <mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h>
#include <mlir/Conversion/LLVMCommon/TypeConverter.h>
#include <mlir/Conversion/MathToLLVM/MathToLLVM.h>
#include <mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h>
#include <mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/Diagnostics.h>
#include <mlir/Parser/Parser.h>
#include <mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h>
#include <mlir/Target/LLVMIR/Export.h>
#include <mlir/Transforms/DialectConversion.h>

// Only the dialects' classes: the headers that declare their operations are slow to compile.
#include <mlir/Dialect/Arith/IR/ArithOpsDialect.h.inc>
#include <mlir/Dialect/ControlFlow/IR/ControlFlowOpsDialect.h.inc>
#include <mlir/Dialect/Math/IR/MathOpsDialect.h.inc>
#include <mlir/Dialect/SCF/IR/SCFOpsDialect.h.inc>
#include <mlir/Dialect/Vector/IR/VectorDialect.h.inc>

#include "support/error.h"

namespace ferrule::codegen {

MlirLowering::MlirLowering() {
  mlir::DialectRegistry registry;
  registry.insert<mlir::arith::ArithDialect, mlir::cf::ControlFlowDialect, mlir::math::MathDialect,
                  mlir::scf::SCFDialect, mlir::vector::VectorDialect>();
  mlir::registerBuiltinDialectTranslation(registry);
  mlir::registerLLVMDialectTranslation(registry);
  context_ = std::make_unique<mlir::MLIRContext>(registry, mlir::MLIRContext::Threading::DISABLED);
  context_->loadAllAvailableDialects();
  context_->getDiagEngine().registerHandler([this](mlir::Diagnostic& diagnostic) {
    llvm::raw_string_ostream(diagnostics_) << "\n"
                                           << diagnostic.getLocation() << ": " << diagnostic;
  });

  converter_ = std::make_unique<mlir::LLVMTypeConverter>(context_.get());
  mlir::RewritePatternSet patterns(context_.get());
  mlir::populateSCFToControlFlowConversionPatterns(patterns);
  mlir::cf::populateControlFlowToLLVMConversionPatterns(*converter_, patterns);
  mlir::arith::populateArithToLLVMConversionPatterns(*converter_, patterns);
  mlir::populateMathToLLVMConversionPatterns(*converter_, patterns);
  mlir::populateVectorToLLVMConversionPatterns(*converter_, patterns);
  patterns_ = std::make_unique<mlir::FrozenRewritePatternSet>(std::move(patterns));
}

MlirLowering::~MlirLowering() = default;

std::unique_ptr<llvm::Module> MlirLowering::lower(const std::string& text,
                                                  llvm::LLVMContext& context) {
  diagnostics_.clear();
  const mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::parseSourceString<mlir::ModuleOp>(text, mlir::ParserConfig(context_.get()));
  FERRULE_CHECK(module, "the generated MLIR is invalid:", diagnostics_);

  mlir::ConversionTarget target(*context_);
  target.addLegalDialect("llvm");
  target.addLegalOp<mlir::ModuleOp>();
  mlir::ConversionConfig config;
  config.allowPatternRollback = false;
  config.foldingMode = mlir::DialectConversionFoldingMode::Never;
  FERRULE_CHECK(mlir::succeeded(mlir::applyFullConversion(*module, target, *patterns_, config)),
                "the generated MLIR cannot be lowered:", diagnostics_);

  // The text was verified when it was parsed, and LLVM's verifier would print.
  auto result =
      mlir::translateModuleToLLVMIR(*module, context, "kernels", /*disableVerification=*/true);
  FERRULE_CHECK(result, "the generated MLIR cannot be translated:", diagnostics_);
  return result;
}

}  // namespace ferrule::codegen

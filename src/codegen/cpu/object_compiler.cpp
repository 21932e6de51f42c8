#include "codegen/cpu/object_compiler.h"

#include <llvm-c/Target.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/Transforms/InstCombine/InstCombine.h>
#include <llvm/Transforms/Scalar/EarlyCSE.h>
#include <llvm/Transforms/Scalar/LICM.h>
#include <llvm/Transforms/Scalar/LoopRotation.h>
#include <llvm/Transforms/Scalar/SimplifyCFG.h>

#include <mutex>
#include <new>
#include <tuple>

#include "codegen/cpu/mlir_lowering.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

constexpr unsigned kFunctionAlignment = 64;

struct Processor {
  const char* triple;
  const char* cpu;
  const char* tuning;
  unsigned loopAlignment;
};

Processor processorFor(Isa isa) {
  switch (isa) {
    case Isa::Avx2:
      return {"x86_64-unknown-linux-gnu", "x86-64-v3", "generic", 32};
    case Isa::Avx512:
      return {"x86_64-unknown-linux-gnu", "x86-64-v4", "x86-64-v4", 32};
    case Isa::Neon:
      return {"aarch64-unknown-linux-gnu", "generic", "generic", 16};
  }
  FERRULE_FAIL("unknown instruction set");
}

const char* featuresFor(Isa isa, Extension extension) {
  if (extension == Extension::None) return "";
  if (extension == Extension::BF16) return "+avx512bf16";
  if (isa == Isa::Neon) return "+dotprod";
  return isa == Isa::Avx512 ? "+avx512vnni" : "+avxvnni";
}

/// This copy of LLVM is private to the library, so its global handlers are ours to set.
void initializeLlvm() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  llvm::install_fatal_error_handler(
      [](void*, const char* reason, bool) { FERRULE_FAIL("LLVM failed: ", reason); });
  llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
}

std::unique_ptr<llvm::TargetMachine> createMachine(const Processor& processor,
                                                   const char* features) {
  static std::once_flag initialized;
  std::call_once(initialized, initializeLlvm);
  const llvm::Triple triple(processor.triple);
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, error);
  FERRULE_CHECK(target != nullptr, error);
  llvm::TargetOptions options;
  options.LoopAlignment = processor.loopAlignment;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(triple, processor.cpu, features, options, llvm::Reloc::PIC_,
                                  llvm::CodeModel::Small, llvm::CodeGenOptLevel::Default));
}

void setAttributes(llvm::Function& function, const Processor& processor) {
  function.setAlignment(llvm::Align(kFunctionAlignment));
  function.addFnAttr(llvm::Attribute::NoUnwind);
  function.addFnAttr(llvm::Attribute::NoInline);
  function.addFnAttr("no-builtins");
  function.addFnAttr("no-jump-tables", "true");
  function.addFnAttr("tune-cpu", processor.tuning);
  function.addFnAttr("prefer-vector-width", "512");
}

void collectError(const llvm::DiagnosticInfo* diagnostic, void* errors) {
  if (diagnostic->getSeverity() != llvm::DS_Error) return;
  llvm::raw_string_ostream out(*static_cast<std::string*>(errors));
  llvm::DiagnosticPrinterRawOStream printer(out);
  diagnostic->print(printer << "\n");
}

llvm::FunctionPassManager createPipeline() {
  llvm::LoopPassManager loopPasses;
  // A rotated loop is known to run, so that invariant loads can leave it.
  loopPasses.addPass(llvm::LoopRotatePass());
  loopPasses.addPass(llvm::LICMPass(llvm::LICMOptions()));

  llvm::FunctionPassManager passes;
  passes.addPass(llvm::InstCombinePass());
  passes.addPass(llvm::SimplifyCFGPass());
  passes.addPass(llvm::createFunctionToLoopPassAdaptor(std::move(loopPasses), true));
  passes.addPass(llvm::EarlyCSEPass());
  passes.addPass(llvm::SimplifyCFGPass());
  return passes;
}

/// Everything that one compile changes, in the order in which the parts depend on each other.
struct Job {
  std::string errors;
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module;
  llvm::LoopAnalysisManager loopAnalyses;
  llvm::FunctionAnalysisManager functionAnalyses;
  llvm::CGSCCAnalysisManager callGraphAnalyses;
  llvm::ModuleAnalysisManager moduleAnalyses;
  llvm::FunctionPassManager optimizer = createPipeline();
  llvm::SmallString<0> object;
  llvm::raw_svector_ostream objectStream{object};
  llvm::legacy::PassManager emitter;
};

void optimize(Job& job, llvm::TargetMachine& machine, const Processor& processor) {
  job.module->setTargetTriple(machine.getTargetTriple());
  job.module->setDataLayout(machine.createDataLayout());
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(job.moduleAnalyses);
  builder.registerFunctionAnalyses(job.functionAnalyses);
  builder.registerLoopAnalyses(job.loopAnalyses);
  builder.crossRegisterProxies(job.loopAnalyses, job.functionAnalyses, job.callGraphAnalyses,
                               job.moduleAnalyses);
  for (llvm::Function& function : *job.module) {
    if (!function.isIntrinsic()) setAttributes(function, processor);
  }
  for (llvm::Function& function : *job.module) {
    if (!function.isDeclaration()) job.optimizer.run(function, job.functionAnalyses);
  }
  job.functionAnalyses.clear();
}

void emit(Job& job, llvm::TargetMachine& machine) {
  const bool refused = machine.addPassesToEmitFile(job.emitter, job.objectStream, nullptr,
                                                   llvm::CodeGenFileType::ObjectFile);
  FERRULE_CHECK(!refused, "LLVM cannot write objects for ", machine.getTargetTriple().str());
  job.emitter.run(*job.module);
  FERRULE_CHECK(job.errors.empty(), "LLVM failed:", job.errors);
}

}  // namespace

struct ObjectCompiler::State {
  State(Isa isa, Extension extension)
      : processor(processorFor(isa)),
        machine(createMachine(processor, featuresFor(isa, extension))) {}

  Processor processor;
  std::unique_ptr<llvm::TargetMachine> machine;
  MlirLowering lowering;
};

ObjectCompiler::ObjectCompiler(Isa isa, Extension extension)
    : state_(std::make_unique<State>(isa, extension)) {}

ObjectCompiler::~ObjectCompiler() = default;

std::string ObjectCompiler::compile(const std::string& mlirText) {
  auto job = std::make_unique<Job>();
  job->context.setDiscardValueNames(true);
  job->context.setDiagnosticHandlerCallBack(collectError, &job->errors, /*RespectFilters=*/true);
  job->module = state_->lowering.lower(mlirText, job->context);
  try {
    optimize(*job, *state_->machine, state_->processor);
    emit(*job, *state_->machine);
  } catch (...) {
    // LLVM is built without exceptions, so what it was working on is not safe to destroy.
    std::ignore = job.release();
    throw;
  }
  return std::string(job->object);
}

}  // namespace ferrule::codegen

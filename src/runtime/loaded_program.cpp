#include "runtime/loaded_program.h"

#include "runtime/isa.h"
#include "runtime/verify.h"

namespace ferrule::runtime {
namespace {

void checkKernels(const Program& program, const gpu::Code& code) {
  for (const Entry& entry : program.entries) {
    for (const Step& step : entry.steps) {
      if (step.function < code.kernels.size() && code.kernels[step.function].threads > 0) continue;
      failDamaged("a step has no kernel");
    }
  }
}

}  // namespace

LoadedProgram::LoadedProgram(Program program) : program_(std::move(program)) {
  if (gpu::isApi(program_.image.isa)) {
    gpuCode_ = gpu::decode(program_.image.bytes);
    checkKernels(program_, gpuCode_);
  } else {
    requireInstructionSet(program_.image.isa);
    code_ = os::mapCode(program_.image.bytes);
  }
  for (const Entry& entry : program_.entries) signatures_.emplace_back(entry, isForGpu());
  program_.image.bytes = std::vector<uint8_t>();
}

const Signature& LoadedProgram::signature(std::string_view entry) const {
  for (const Signature& signature : signatures_) {
    if (signature.entry().name == entry) return signature;
  }
  throw Failure(FERRULE_INVALID_ARGUMENT, "the program has no entry point '", entry, "'");
}

}  // namespace ferrule::runtime

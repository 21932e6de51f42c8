#include "runtime/loaded_program.h"

#include "runtime/isa.h"

namespace ferrule::runtime {

LoadedProgram::LoadedProgram(Program program) : program_(std::move(program)) {
  requireInstructionSet(program_.image.isa);
  for (const Entry& entry : program_.entries) signatures_.emplace_back(entry);
  code_ = os::mapCode(program_.image.bytes);
  program_.image.bytes = std::vector<uint8_t>();
}

const Signature& LoadedProgram::signature(std::string_view entry) const {
  for (const Signature& signature : signatures_) {
    if (signature.entry().name == entry) return signature;
  }
  throw Failure(FERRULE_INVALID_ARGUMENT, "the program has no entry point '", entry, "'");
}

}  // namespace ferrule::runtime

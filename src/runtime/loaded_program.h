// A program whose code is mapped and ready to call.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/gpu/code.h"
#include "runtime/kernel_abi.h"
#include "runtime/os.h"
#include "runtime/program.h"
#include "runtime/signature.h"

namespace ferrule::runtime {

class LoadedProgram {
 public:
  /// The program must be verified. Throws Failure if this CPU cannot run it.
  explicit LoadedProgram(Program program);
  LoadedProgram(const LoadedProgram&) = delete;
  LoadedProgram& operator=(const LoadedProgram&) = delete;

  const Program& program() const { return program_; }

  /// Each instance then loads the code on its own store's device.
  bool isForGpu() const { return !gpuCode_.forms.empty(); }
  const gpu::Code& code() const { return gpuCode_; }

  /// Throws Failure if there is no entry of that name.
  const Signature& signature(std::string_view entry) const;

  ferrule_kernel kernel(uint32_t function) const {
    return reinterpret_cast<ferrule_kernel>(code_.get() + program_.image.entries[function]);
  }

 private:
  Program program_;
  std::vector<Signature> signatures_;
  os::Pages code_;
  gpu::Code gpuCode_;
};

}  // namespace ferrule::runtime

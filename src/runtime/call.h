// One call of an entry, from checked inputs to finished outputs.
#pragma once

#include <span>

#include "ferrule/runtime.h"
#include "runtime/loaded_program.h"
#include "runtime/store.h"
#include "runtime/workspace.h"

namespace ferrule::runtime {

/// What `on_profile` hears of; `ferrule_private_time_tasks` describes the second.
enum class Timing : uint8_t { Steps, Tasks };

/// `workspace.sizes` must hold the result of matching `inputs` against the entry's signature.
struct Call {
  const LoadedProgram& program;
  const Signature& signature;
  std::span<const DLTensor> inputs;
  const ferrule_options& options;
  Workspace& workspace;
  Timing timing = Timing::Steps;
  DLDevice outputDevice = {kDLCPU, 0};

  const Entry& entry() const { return signature.entry(); }
};

/// Asks the host for each output whose layout does not depend on data.
void allocateOutputs(const Call& call);

/// Asks the host for the output, unless it has been asked already.
void* outputAddress(const Call& call, size_t index);

/// Acts on `value`, the result of the step that has just run, and returns the step that comes next.
size_t nextStep(const Call& call, size_t position, int64_t value);

[[noreturn]] void failInKernel(int64_t error, const Program& program);

/// Runs the steps, and asks for the other outputs on the way. Throws Failure if a kernel reports
/// one.
void execute(const Call& call, const Constants& constants);

}  // namespace ferrule::runtime

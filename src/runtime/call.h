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

  const Entry& entry() const { return signature.entry(); }
};

/// Asks the host for each output whose layout does not depend on data.
void allocateOutputs(const Call& call);

/// Runs the steps, and asks for the other outputs on the way. Throws Failure if a kernel reports
/// one.
void execute(const Call& call, const Constants& constants);

}  // namespace ferrule::runtime

#include "runtime/call.h"

#include <algorithm>

#include "runtime/checked.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

/// Prefetchers stay within a page, so they then never pull in another worker's scratch memory.
constexpr int64_t kScratchAlignment = 4096;

/// The result points into `workspace.layout`.
DLTensor layoutOf(const TensorSpec& spec, Workspace& workspace) {
  const size_t rank = spec.sizes.size();
  workspace.layout.resize(2 * rank);
  const DLTensor layout{.device = {kDLCPU, 0},
                        .ndim = static_cast<int32_t>(rank),
                        .dtype = {spec.type.code, spec.type.bits, 1},
                        .shape = workspace.layout.data(),
                        .strides = workspace.layout.data() + rank};
  int64_t bytes = spec.type.bits / 8;
  for (size_t axis = 0; axis < rank; ++axis) {
    layout.shape[axis] = workspace.sizes[spec.sizes[axis]];
    layout.strides[axis] = workspace.sizes[spec.strides[axis]];
    if (layout.shape[axis] < 0) {
      throw Failure(FERRULE_INVALID_ARGUMENT, "these inputs give ", Subject{"output", spec.name},
                    " the sizes ", workspace.sizes[spec.sizes]);
    }
    bytes = checkedMul(bytes, layout.shape[axis]);  // the host need not fear an overflow
  }
  return layout;
}

void* addressOf(const Operand& operand, const Call& call, const Constants& constants,
                std::byte* arena) {
  switch (operand.space) {
    case Operand::Space::Input:
      return dataOf(call.inputs[operand.index]);
    case Operand::Space::Output:
      return call.workspace.outputs[operand.index];
    case Operand::Space::Weight:
      return constants.weights[operand.index];
    case Operand::Space::Prepared:
      return constants.prepared[operand.index];
    case Operand::Space::Arena:
      break;
  }
  return arena + call.workspace.sizes[operand.index];
}

void resolveOperands(const Call& call, const Constants& constants) {
  Workspace& workspace = call.workspace;
  std::byte* arena = workspace.arena.reserve(workspace.sizes[call.entry.arenaBytes]);
  workspace.operands.clear();
  for (const Step& step : call.entry.steps) {
    for (const Operand& operand : step.operands) {
      workspace.operands.push_back(addressOf(operand, call, constants, arena));
    }
  }
}

Plan makePlan(const Call& call) {
  Workspace& workspace = call.workspace;
  workspace.launches.clear();
  void* const* operands = workspace.operands.data();
  int64_t mostTasks = 1;
  int64_t allTasks = 0;
  for (const Step& step : call.entry.steps) {
    const int64_t tasks = std::max<int64_t>(workspace.sizes[step.tasks], 0);
    workspace.launches.push_back({call.program.kernel(step.function), operands, tasks});
    operands += step.operands.size();
    mostTasks = std::max(mostTasks, tasks);
    allTasks = checkedAdd(allTasks, tasks);  // the executor counts this far
  }
  const auto workers = static_cast<int32_t>(std::min<int64_t>(call.options.threads, mostTasks));
  const int64_t stride = roundUp(workspace.sizes[call.entry.scratchBytes], kScratchAlignment);
  return {.launches = workspace.launches,
          .workers = workers,
          .symbols = workspace.sizes.symbols.data(),
          .scratch = workspace.scratch.reserve(checkedMul(stride, workers)),
          .scratchStride = stride};
}

[[noreturn]] void failInKernel(int64_t error, const Program& program) {
  if (error < 1 || error > std::ssize(program.messages)) {
    throw Failure(FERRULE_INTERNAL_ERROR, "a kernel reported the unknown failure ", error);
  }
  throw Failure(FERRULE_KERNEL_ERROR, program.messages[error - 1]);
}

}  // namespace

void allocateOutputs(const Call& call) {
  const std::vector<TensorSpec>& outputs = call.entry.outputs;
  if (!outputs.empty() && call.options.allocate == nullptr) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "the program has outputs, so set 'options.allocate'");
  }
  call.workspace.outputs.resize(outputs.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    const TensorSpec& spec = outputs[index];
    const Subject subject{"output", spec.name};
    DLTensor output = layoutOf(spec, call.workspace);
    void* data = nullptr;
    if (call.options.allocate(call.options.context, index, &output, &data) != 0) {
      throw Failure(FERRULE_CANCELLED, subject, ": the host could not allocate sizes ",
                    sizesOf(output));
    }
    output.data = data;
    checkReadable(output, subject);
    checkType(output, spec.type, spec.sizes.size(), subject);
    call.workspace.outputs[index] = data;
    // A large result is usually memory never touched, and a fault per small page is slow.
    int64_t bytes = spec.type.bits / 8;
    for (const int64_t size : sizesOf(output)) bytes *= size;
    os::preferHugePages(data, bytes);
  }
}

void execute(const Call& call, const Constants& constants) {
  resolveOperands(call, constants);
  Plan plan = makePlan(call);
  std::vector<double> seconds(call.options.on_profile != nullptr ? plan.launches.size() : 0);
  plan.seconds = seconds;
  const int64_t error = call.workspace.executor.run(plan, call.options);
  if (error != 0) failInKernel(error, call.program.program());
  for (size_t step = 0; step < seconds.size(); ++step) {
    call.options.on_profile(call.options.context, call.entry.steps[step].label.c_str(),
                            seconds[step]);
  }
}

}  // namespace ferrule::runtime

#include "runtime/call.h"

#include <algorithm>
#include <cstring>

#include "runtime/checked.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

/// Prefetchers stay within a page, so they then never pull in another worker's scratch memory.
constexpr int64_t kScratchAlignment = 4096;

using Steps = std::span<const Step>;

/// The result points into `workspace.layout`.
DLTensor layoutOf(const TensorSpec& spec, Workspace& workspace, int64_t& bytes) {
  const size_t rank = spec.sizes.size();
  workspace.layout.resize(2 * rank);
  const DLTensor layout{.device = {kDLCPU, 0},
                        .ndim = static_cast<int32_t>(rank),
                        .dtype = {spec.type.code, spec.type.bits, 1},
                        .shape = workspace.layout.data(),
                        .strides = workspace.layout.data() + rank};
  bytes = spec.type.bits / 8;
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

std::byte* growingAddress(const Call& call, size_t index) {
  const Growing& buffer = call.entry().growing[index];
  std::vector<GrowingBuffer>& blocks = call.workspace.blocks;
  if (blocks.size() <= buffer.block) blocks.resize(buffer.block + 1);
  return blocks[buffer.block].extend(call.workspace.sizes[buffer.bytes]);
}

void* addressOf(const Operand& operand, const Call& call, const Constants& constants,
                std::byte* arena) {
  switch (operand.space) {
    case Operand::Space::Input:
      return dataOf(call.inputs[operand.index]);
    case Operand::Space::Output:
      return outputAddress(call, operand.index);
    case Operand::Space::Weight:
      return constants.weights[operand.index];
    case Operand::Space::Prepared:
      return constants.prepared[operand.index];
    case Operand::Space::Growing:
      return growingAddress(call, operand.index);
    default:
      return arena + call.workspace.sizes[operand.index];
  }
}

void resolveOperands(const Call& call, Steps steps, const Constants& constants, std::byte* arena) {
  Workspace& workspace = call.workspace;
  // A block may move when it grows, so the first round only brings each to its size.
  for (int rounds = call.entry().growing.empty() ? 1 : 2; rounds > 0; --rounds) {
    workspace.operands.clear();
    for (const Step& step : steps) {
      for (const Operand& operand : step.operands) {
        workspace.operands.push_back(addressOf(operand, call, constants, arena));
      }
    }
  }
}

Plan makePlan(const Call& call, Steps steps) {
  Workspace& workspace = call.workspace;
  workspace.launches.clear();
  void* const* operands = workspace.operands.data();
  int64_t mostTasks = 1;
  int64_t allTasks = 0;
  for (const Step& step : steps) {
    const int64_t tasks = std::max<int64_t>(workspace.sizes[step.tasks], 0);
    workspace.launches.push_back({call.program.kernel(step.function), operands, tasks});
    operands += step.operands.size();
    mostTasks = std::max(mostTasks, tasks);
    allTasks = checkedAdd(allTasks, tasks);  // the executor counts this far
  }
  const auto workers = static_cast<int32_t>(std::min<int64_t>(call.options.threads, mostTasks));
  const int64_t stride = roundUp(workspace.sizes[call.entry().scratchBytes], kScratchAlignment);
  return {.launches = workspace.launches,
          .workers = workers,
          .symbols = workspace.sizes.symbols.data(),
          .scratch = workspace.scratch.reserve(checkedMul(stride, workers)),
          .scratchStride = stride};
}

/// Runs steps between which no size changes, and adds their times to `seconds` unless it is empty.
void runKernels(const Call& call, Steps steps, std::span<double> seconds) {
  Plan plan = makePlan(call, steps);
  std::vector<double> times(seconds.size());
  plan.seconds = times;
  const int64_t error = call.timing == Timing::Tasks
                            ? timeTasks(plan, call.options)
                            : call.workspace.executor.run(plan, call.options);
  if (error != 0) failInKernel(error, call.program.program());
  std::ranges::transform(seconds, times, seconds.begin(), std::plus());
}

}  // namespace

void* outputAddress(const Call& call, size_t index) {
  std::optional<void*>& address = call.workspace.outputs[index];
  if (address) return *address;
  const TensorSpec& spec = call.entry().outputs[index];
  const Subject subject{"output", spec.name};
  int64_t bytes = 0;
  DLTensor output = layoutOf(spec, call.workspace, bytes);
  output.device = call.outputDevice;
  void* data = nullptr;
  if (call.options.allocate(call.options.context, index, &output, &data) != 0) {
    throw Failure(FERRULE_CANCELLED, subject, ": the host could not allocate sizes ",
                  sizesOf(output));
  }
  output.data = data;
  checkReadable(output, subject, /*orOnGpu=*/true);
  checkType(output, spec.type, spec.sizes.size(), subject);
  // A large result is usually memory never touched, and a fault per small page is slow.
  if (isMainMemory(output.device)) os::preferHugePages(data, bytes);
  return address.emplace(data);
}

void failInKernel(int64_t error, const Program& program) {
  if (error < 1 || error > std::ssize(program.messages)) {
    throw Failure(FERRULE_INTERNAL_ERROR, "a kernel reported the unknown failure ", error);
  }
  throw Failure(FERRULE_KERNEL_ERROR, program.messages[error - 1]);
}

size_t nextStep(const Call& call, size_t position, int64_t value) {
  const Step& step = call.entry().steps[position];
  if (step.kind == Step::Kind::Kernel) return position + 1;
  if (step.kind == Step::Kind::Measure) {
    call.signature.measure(step.argument, value, call.workspace.sizes);
    return position + 1;
  }
  if ((step.kind == Step::Kind::Begin) != (value == 0)) return position + 1;
  const ferrule_options& options = call.options;
  if (step.kind == Step::Kind::End && options.should_stop != nullptr &&
      options.should_stop(options.context) != 0) {
    throw Failure(FERRULE_CANCELLED, "the host stopped a loop");
  }
  return step.argument;
}

void allocateOutputs(const Call& call) {
  const size_t count = call.entry().outputs.size();
  if (count != 0 && call.options.allocate == nullptr) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "the program has outputs, so set 'options.allocate'");
  }
  call.workspace.outputs.assign(count, std::nullopt);
  for (size_t index = 0; index < count; ++index) {
    if (!call.signature.isLate(index)) outputAddress(call, index);
  }
}

void execute(const Call& call, const Constants& constants) {
  const Steps steps = call.entry().steps;
  std::byte* arena = call.workspace.arena.reserve(call.workspace.sizes[call.entry().arenaBytes]);
  const bool timed = call.options.on_profile != nullptr && call.timing == Timing::Steps;
  std::vector<double> seconds(timed ? steps.size() : 0);
  for (size_t first = 0; first < steps.size();) {
    size_t last = first;
    while (last + 1 < steps.size() && steps[last].kind == Step::Kind::Kernel) ++last;
    const size_t count = last + 1 - first;
    resolveOperands(call, steps.subspan(first, count), constants, arena);
    runKernels(call, steps.subspan(first, count),
               seconds.empty() ? std::span<double>() : std::span(seconds).subspan(first, count));
    int64_t value = 0;
    if (steps[last].kind != Step::Kind::Kernel) {
      std::memcpy(&value, call.workspace.operands.back(), sizeof(value));
    }
    first = nextStep(call, last, value);
  }
  for (size_t index = 0; index < call.entry().outputs.size(); ++index) outputAddress(call, index);
  for (size_t step = 0; step < seconds.size(); ++step) {
    call.options.on_profile(call.options.context, steps[step].label.c_str(), seconds[step]);
  }
}

}  // namespace ferrule::runtime

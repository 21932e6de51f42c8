// The writer's groups of GPU threads, and the arguments that the host passes them.
#include <algorithm>
#include <bit>
#include <set>

#include "kernel/schedules/writer.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kLocalAlignment = 16;
/// Smaller groups leave lanes of a GPU idle, and larger ones gain nothing.
constexpr int64_t kLeastItems = 32;
constexpr int64_t kMostItems = 128;

/// The numbers come first. The entry's symbols follow these, and then the pointers.
enum Number : uint8_t { kTasks = kFirstPassed, kScratchStride, kFirstSymbol };
enum Pointer : uint8_t { kStatus, kScratch, kFirstBuffer };

int position(const Environment& environment, Pointer pointer) {
  return kFirstSymbol + environment.symbols + pointer;
}

std::set<int> usedRegisters(const Block& body) {
  std::set<int> used;
  forEachInstruction(body, [&](const Instruction& instruction) {
    for (const Reg& reg : instruction.operands) used.insert(reg.id);
    for (const Block& block : instruction.blocks) {
      for (const Reg& reg : block.yields) used.insert(reg.id);
    }
  });
  return used;
}

void dropLeave(Block& body) {
  const auto leave = std::ranges::find(body.instructions, Opcode::Leave, &Instruction::opcode);
  const int condition = leave->operands[0].id;
  body.instructions.erase(leave);
  std::erase_if(body.instructions, [&](const Instruction& instruction) {
    return instruction.results.size() == 1 && instruction.results[0].id == condition;
  });
}

}  // namespace

std::vector<Type> Writer::gpuParameters(const Environment& environment, const Kernel& kernel) {
  std::vector<Type> types(position(environment, kStatus));
  types[kLocal] = Type::address();
  types.insert(types.end(), kFirstBuffer + buffersUsed(environment.plan, kernel).size(),
               Type::address());
  return types;
}

// Threads without a task leave before anything else. If there are none, `dropLeave` undoes that.
void Writer::readGpuParameters() {
  code.leaveIf(code.apply(ScalarOp::LessEqual, {code.parameter(kTasks), code.parameter(kItem)}));
  for (int id = 0; id < environment.symbols; ++id) {
    symbols_.push_back(code.parameter(kFirstSymbol + id));
  }
  status_ = code.parameter(position(environment, kStatus));
  int next = position(environment, kFirstBuffer);
  for (const int buffer : launch_.buffers) places_[buffer].pointer = code.parameter(next++);
  placeGpuScratch(code.parameter(kItem));
}

void Writer::placeGpuScratch(Reg task) {
  const Reg before = code.mul(task, code.parameter(kScratchStride));
  scratch_ = code.offset(code.parameter(position(environment, kScratch)), before, 1);
}

Expr Writer::group(const Expr& groups, int threads) {
  launch_.tasks = gpuTasks_ = groups;
  groupSize_ = threads;
  placeGpuScratch(code.parameter(kGroup));
  return bind(code.parameter(kGroup), groups);
}

Expr Writer::item(const Expr& items, int64_t mostThreads) {
  const int64_t least = gpu()->lanes == 1 ? kLeastItems : 1;
  const int64_t wanted =
      std::clamp(generousHint(items, 1 << 10) / (int64_t{4} * gpu()->units), least, kMostItems);
  const int64_t most = std::clamp<int64_t>(mostThreads, 1, gpu()->threads);
  const int64_t usual = std::min({wanted, most, items.constant().value_or(most)});
  const int64_t size = choose("group", {usual, std::min(most, 2 * usual), (usual + 3) / 4});
  groupSize_ = static_cast<int>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(size, 1))));
  gpuTasks_ = items;
  launch_.tasks = ceilDiv(items, groupSize_);
  hasSpareThreads_ = !exactDiv(items, groupSize_);
  return bind(code.parameter(kItem), items);
}

Reg Writer::local(int64_t elements, DType dtype) {
  const int64_t start = roundUp(localBytes_, kLocalAlignment).offset();
  localBytes_ = start + elements * byteSize(dtype);
  return code.offset(code.parameter(kLocal), code.integer(start), 1);
}

Reg Writer::loadLocal(Type type, Reg pointer) {
  return hasGpuThreads() ? code.loadAligned(type, pointer) : code.load(type, pointer);
}

void Writer::storeLocal(Reg value, Reg pointer) {
  hasGpuThreads() ? code.storeAligned(value, pointer) : code.store(value, pointer);
}

// Each buffer that the runtime allocates is one of the driver's. Arguments may start anywhere.
bool Writer::isAligned(int buffer, const Expr& offset) const {
  const Buffer::Space space = plan.buffers[buffer].space;
  const bool isOwn = space == Buffer::Space::Temporary || space == Buffer::Space::Prepared ||
                     plan.buffers[buffer].isWeight;
  if (!hasGpuThreads() || !lanes_.isAligned || !isOwn || kernel.local.contains(buffer))
    return false;
  return lanes_.variable >= 0 && exactDiv(offset.substitute({{lanes_.variable, 0}}), lanes_.count);
}

Function Writer::finishForGpu(Function function) {
  FERRULE_CHECK(groupSize_ <= gpu()->threads && localBytes_ <= gpu()->localBytes,
                describe(plan, kernel), " takes ", groupSize_, " threads and ", localBytes_,
                " bytes");
  if (!gpu()->float64 && usesFloat64(function.body)) {
    const Value main = kernel.anchor != nullptr ? kernel.anchor : kernel.stages.back().value;
    const std::string text = describe(plan, kernel);
    throw Unsupported(concat('\t', main->source, "\tit computes ", text.substr(0, text.find(' ')),
                             " in float64, which this device lacks"));
  }
  if (!hasSpareThreads_) dropLeave(function.body);
  function.threads = groupSize_;
  function.localBytes = localBytes_;

  // The host passes only what is used, and every buffer, since it may read the last one.
  const std::set<int> used = usedRegisters(function.body);
  const Regs all = std::move(function.body.arguments);
  function.body.arguments.assign(all.begin(), all.begin() + kFirstPassed);
  const auto passes = [&](int parameter) {
    if (used.contains(all[parameter].id)) function.body.arguments.push_back(all[parameter]);
    return used.contains(all[parameter].id);
  };
  if (passes(kTasks)) launch_.numbers.push_back(gpuTasks_);
  if (passes(kScratchStride)) launch_.numbers.push_back(launch_.scratchBytes);
  for (int id = 0; id < environment.symbols; ++id) {
    if (passes(kFirstSymbol + id))
      launch_.numbers.push_back(Expr::symbol(id, 0, Expr::kUnbounded, 1));
  }
  launch_.reports = passes(position(environment, kStatus));
  launch_.scratchBytes =
      passes(position(environment, kScratch)) ? max(launch_.scratchBytes * gpuTasks_, 1) : 0;
  function.body.arguments.insert(function.body.arguments.end(),
                                 all.begin() + position(environment, kFirstBuffer), all.end());
  return function;
}

}  // namespace ferrule::kernel

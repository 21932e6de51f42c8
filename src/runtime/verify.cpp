#include "runtime/verify.h"

#include <algorithm>
#include <bit>

#include "runtime/failure.h"
#include "runtime/gpu/code.h"

namespace ferrule::runtime {
namespace {

void expect(bool condition, std::string_view cause) {
  if (!condition) failDamaged(cause);
}

template <typename Index>
void expectBelow(Index index, size_t count, std::string_view what) {
  if (static_cast<uint64_t>(index) < count) return;
  failDamaged(toText("it refers to ", what, " ", index, " of ", count));
}

void verifyTensor(const auto& tensor) {
  expect(tensor.type.bits >= 8 && std::has_single_bit(tensor.type.bits),
         "an element type has an impossible width");
  expect(tensor.sizes.size() == tensor.strides.size(), "a tensor lacks a stride for each size");
}

void verifySpec(const TensorSpec& spec, const Entry& entry) {
  verifyTensor(spec);
  for (SizeRef size : spec.sizes) expectBelow(size, entry.sizes.size(), "size");
  for (SizeRef stride : spec.strides) expectBelow(stride, entry.sizes.size(), "size");
}

void verifySizes(const Entry& entry) {
  for (const Symbol& symbol : entry.symbols) {
    expect(symbol.min <= symbol.max, "a symbol has an empty range");
  }
  verifySizeOps(entry.sizes, entry.symbols.size() + 1);
}

size_t countOf(Operand::Space space, const Entry& entry, const Program& program) {
  const bool isForGpu = gpu::isApi(program.image.isa);
  switch (space) {
    case Operand::Space::Input:
      return entry.inputs.size();
    case Operand::Space::Output:
      return entry.outputs.size();
    case Operand::Space::Weight:
      return program.weights.size();
    case Operand::Space::Prepared:
      return program.prepared.size();
    case Operand::Space::Arena:
      return isForGpu ? 0 : entry.sizes.size();
    case Operand::Space::Number:
      return isForGpu ? entry.sizes.size() : 0;
    case Operand::Space::Status:
      return isForGpu ? 1 : 0;
    case Operand::Space::Growing:
      return entry.growing.size();
  }
  failDamaged("an operand lies in an unknown space");
}

void verifyAction(const Step& step, const Entry& entry) {
  expect(step.kind <= Step::Kind::End, "a step is of an unknown kind");
  if (step.kind == Step::Kind::Kernel) return;
  expect(!step.operands.empty(), "a step has no operand to act on");
  expect(step.operands.back().space < Operand::Space::Number, "a step acts on no buffer");
  if (step.kind != Step::Kind::Measure) {
    return expectBelow(step.argument, entry.steps.size() + 1, "step");
  }
  expectBelow(step.argument, entry.symbols.size(), "symbol");
  expect(entry.symbols[step.argument].measured, "a step sets the size of an input");
}

void verifyEntry(const Entry& entry, const Program& program) {
  expect(entry.name != "prepare" || (entry.inputs.empty() && entry.outputs.empty()),
         "its prepare entry has arguments");
  verifySizes(entry);
  for (const Guard& guard : entry.guards) expectBelow(guard.condition, entry.sizes.size(), "size");
  for (const TensorSpec& spec : entry.inputs) verifySpec(spec, entry);
  for (const TensorSpec& spec : entry.outputs) verifySpec(spec, entry);
  expectBelow(entry.arenaBytes, entry.sizes.size(), "size");
  expectBelow(entry.scratchBytes, entry.sizes.size(), "size");
  for (const Growing& buffer : entry.growing) {
    expectBelow(buffer.block, entry.growing.size(), "block");
    expectBelow(buffer.bytes, entry.sizes.size(), "size");
  }
  for (const Step& step : entry.steps) {
    verifyAction(step, entry);
    expectBelow(step.function, program.image.entries.size(), "function");
    expectBelow(step.tasks, entry.sizes.size(), "size");
    for (const Operand& operand : step.operands) {
      expectBelow(operand.index, countOf(operand.space, entry, program), "buffer");
    }
  }
}

}  // namespace

void failDamaged(std::string_view cause) {
  throw Failure(FERRULE_BAD_PROGRAM, "the program is damaged: ", cause, "; compile it again");
}

void verifySizeOps(std::span<const SizeOp> sizes, size_t symbols) {
  for (size_t position = 0; position < sizes.size(); ++position) {
    const SizeOp& op = sizes[position];
    expect(op.kind <= SizeOp::Kind::Max, "a size has an unknown operation");
    if (op.kind == SizeOp::Kind::Symbol) {
      expectBelow(op.a, symbols, "symbol");
    } else if (op.kind != SizeOp::Kind::Constant) {
      expectBelow(op.a, position, "size");
      expectBelow(op.b, position, "size");
    }
  }
}

void verify(const Program& program) {
  for (const Weight& weight : program.weights) verifyTensor(weight);
  for (const Prepared& prepared : program.prepared) {
    expect(prepared.bytes <= INT64_MAX, "a prepared buffer is impossibly large");
  }
  const bool prepares = std::ranges::any_of(
      program.entries, [](const Entry& entry) { return entry.name == "prepare"; });
  expect(prepares || program.prepared.empty(), "nothing fills its prepared buffers");
  for (const Entry& entry : program.entries) verifyEntry(entry, program);
  for (uint64_t offset : program.image.entries) {
    expectBelow(offset, program.image.bytes.size(), "code byte");
  }
}

}  // namespace ferrule::runtime

#include "compiler/assemble.h"

#include <dlpack/dlpack.h>

#include <algorithm>

#include "compiler/remnants.h"
#include "compiler/size_program.h"
#include "kernel/plan/arena.h"

namespace ferrule {
namespace {

using kernel::Buffer;
using runtime::Operand;
using runtime::SizeRef;

constexpr int64_t kAlignment = 64;

runtime::ElementType elementType(DType dtype) {
  uint8_t code = isFloat(dtype) ? kDLFloat : kDLInt;
  if (dtype == DType::Bool) code = kDLBool;
  if (dtype == DType::U8) code = kDLUInt;
  if (dtype == DType::BF16) code = kDLBfloat;
  return {code, static_cast<uint8_t>(8 * byteSize(dtype))};
}

std::vector<int64_t> constants(const Shape& exprs) {
  std::vector<int64_t> values;
  values.reserve(exprs.size());
  for (const Expr& expr : exprs) values.push_back(expr.offset());
  return values;
}

/// A tensor as the caller sees it.
struct Boundary {
  runtime::ElementType type;
  Shape sizes;
  Shape strides;
};

/// A complex tensor loses its last axis, which holds the two parts.
Boundary boundary(const TensorType& type, const Shape& strides, bool isComplex) {
  Boundary result{elementType(type.dtype), type.sizes, strides};
  if (!isComplex) return result;
  result.type = {kDLComplex, static_cast<uint8_t>(2 * result.type.bits)};
  result.sizes.pop_back();
  result.strides.pop_back();
  for (Expr& stride : result.strides) stride = floorDiv(stride, 2);
  return result;
}

class Assembler {
 public:
  Assembler(const Graph& graph, const kernel::Plan& plan,
            const std::vector<kernel::Launch>& launches, bool isForGpu)
      : graph_(graph), plan_(plan), launches_(launches), isForGpu_(isForGpu) {}

  runtime::Program run() {
    runtime::Entry main = entry("main");
    SizeProgram sizes(main.sizes);
    declareInputs(main, sizes);
    declareResults(main, sizes);
    addSteps(main, sizes, false);
    program_.entries.push_back(std::move(main));

    runtime::Entry prepare = entry("prepare");
    SizeProgram prepareSizes(prepare.sizes);
    addSteps(prepare, prepareSizes, true);
    if (!prepare.steps.empty()) program_.entries.push_back(std::move(prepare));
    if (!isForGpu_) program_.remnants = findRemnants(graph_, plan_, prepared_, program_);
    return std::move(program_);
  }

 private:
  static runtime::Entry entry(std::string name) {
    runtime::Entry result;
    result.name = std::move(name);
    return result;
  }

  void declareInputs(runtime::Entry& main, SizeProgram& sizes) {
    for (const Graph::Symbol& symbol : graph_.symbols) {
      const Atom& atom = *symbol.value.atom();
      main.symbols.push_back({symbol.name, atom.min, atom.max, symbol.measured});
    }
    for (const Graph::Guard& guard : graph_.guards) {
      main.guards.push_back({sizes.of(guard.condition), guard.text});
    }
    for (const auto& [name, type, strides, weight] : graph_.inputs) {
      const bool isComplex = std::ranges::count(graph_.complexInputs, inputs_.size()) > 0;
      const Boundary seen = boundary(type, strides, isComplex);
      if (weight) {
        inputs_.push_back({Operand::Space::Weight, static_cast<uint32_t>(program_.weights.size())});
        program_.weights.push_back(
            {name, seen.type, constants(seen.sizes), constants(seen.strides)});
      } else {
        inputs_.push_back({Operand::Space::Input, static_cast<uint32_t>(main.inputs.size())});
        main.inputs.push_back({name, seen.type, sizes.of(seen.sizes), sizes.of(seen.strides)});
      }
    }
  }

  void declareResults(runtime::Entry& main, SizeProgram& sizes) {
    for (const Graph::Update& update : graph_.updates) {
      main.inputs[inputs_[update.input].index].written = true;
    }
    for (const auto& [value, strides] : graph_.outputs) {
      const bool isComplex = std::ranges::count(graph_.complexOutputs, main.outputs.size()) > 0;
      const Boundary seen = boundary(value->type, strides, isComplex);
      main.outputs.push_back({"result " + std::to_string(main.outputs.size()), seen.type,
                              sizes.of(seen.sizes), sizes.of(seen.strides)});
    }
  }

  Operand operand(int id) {
    const Buffer& buffer = plan_.buffers[id];
    if (buffer.space == Buffer::Space::Input) return inputs_[buffer.position];
    if (buffer.space == Buffer::Space::Output) {
      return {Operand::Space::Output, static_cast<uint32_t>(buffer.position)};
    }
    const auto [found, fresh] = prepared_.try_emplace(id, static_cast<uint32_t>(prepared_.size()));
    const auto bytes = static_cast<uint64_t>(buffer.elements.offset() * byteSize(buffer.dtype));
    if (fresh) program_.prepared.push_back({buffer.key, bytes});
    return {Operand::Space::Prepared, found->second};
  }

  /// The offset of each slot, then the size of the arena.
  static std::vector<SizeRef> layOut(const kernel::Arena& arena, SizeProgram& sizes) {
    std::vector<SizeRef> offsets = {sizes.of(0)};
    for (const kernel::Arena::Slot& slot : arena.slots) {
      SizeRef largest = sizes.of(0);
      for (const Expr& bytes : slot.grows ? std::vector<Expr>() : slot.bytes) {
        largest = sizes.emit(SizeProgram::Kind::Max, largest, sizes.of(roundUp(bytes, kAlignment)));
      }
      offsets.push_back(sizes.emit(SizeProgram::Kind::Add, offsets.back(), largest));
    }
    return offsets;
  }

  /// Says what follows the last step's kernel. `begins` holds the steps that opened regions.
  static void addAction(std::vector<runtime::Step>& steps, Value effect,
                        std::vector<uint32_t>& begins) {
    using Kind = runtime::Step::Kind;
    runtime::Step& step = steps.back();
    const auto next = static_cast<uint32_t>(steps.size());
    if (const auto* measure = effect->as<prim::Measure>()) {
      step.kind = Kind::Measure;
      step.argument = measure->symbol;
    } else if (effect->is<prim::Begin>()) {
      step.kind = Kind::Begin;
      begins.push_back(next - 1);
    } else if (effect->is<prim::End>()) {
      step.kind = Kind::End;
      step.argument = begins.back() + 1;
      steps[begins.back()].argument = next;
      begins.pop_back();
    }
  }

  void addSteps(runtime::Entry& entry, SizeProgram& sizes, bool prepares) {
    kernel::Arena arena = planArena(plan_, prepares);
    // A GPU may limit the size of a buffer, so there each slot is a block of its own.
    for (kernel::Arena::Slot& slot : arena.slots) slot.grows |= isForGpu_;
    const std::vector<SizeRef> offsets = layOut(arena, sizes);
    std::map<size_t, uint32_t> blocks;  // by slot
    const auto grow = [&](size_t slot, const Expr& bytes) -> Operand {
      const auto block = blocks.try_emplace(slot, blocks.size()).first->second;
      entry.growing.push_back({block, sizes.of(bytes)});
      return {Operand::Space::Growing, static_cast<uint32_t>(entry.growing.size() - 1)};
    };
    const auto place = [&](int id) -> Operand {
      const auto slot = arena.slotOf.find(id);
      if (slot == arena.slotOf.end()) return operand(id);
      if (!arena.slots[slot->second].grows) return {Operand::Space::Arena, offsets[slot->second]};
      const Buffer& buffer = plan_.buffers[id];
      return grow(slot->second, buffer.elements * byteSize(buffer.dtype));
    };
    entry.arenaBytes = offsets.back();
    entry.scratchBytes = sizes.of(0);
    std::set<Expr> scratchSizes;
    std::vector<uint32_t> begins;
    for (size_t i = 0; i < launches_.size(); ++i) {
      const kernel::Kernel& kernel = plan_.kernels[i];
      if (kernel.prepares != prepares) continue;
      runtime::Step& step = entry.steps.emplace_back();
      step.function = launches_[i].function;
      step.tasks = sizes.of(launches_[i].tasks);
      step.label = describe(plan_, kernel);
      for (const Expr& number : launches_[i].numbers) {
        step.operands.push_back({Operand::Space::Number, sizes.of(number)});
      }
      if (launches_[i].reports) step.operands.push_back({Operand::Space::Status, 0});
      if (!isForGpu_) {
        scratchSizes.insert(launches_[i].scratchBytes);
      } else if (launches_[i].scratchBytes != 0) {
        step.operands.push_back(grow(arena.slots.size(), launches_[i].scratchBytes));
      }
      for (const int id : launches_[i].buffers) step.operands.push_back(place(id));
      if (kernel.anchor != nullptr) addAction(entry.steps, kernel.anchor, begins);
    }
    for (const Expr& bytes : scratchSizes) {
      entry.scratchBytes = sizes.emit(SizeProgram::Kind::Max, entry.scratchBytes, sizes.of(bytes));
    }
  }

  const Graph& graph_;
  const kernel::Plan& plan_;
  const std::vector<kernel::Launch>& launches_;
  bool isForGpu_;
  std::vector<Operand> inputs_;
  std::map<int, uint32_t> prepared_;
  runtime::Program program_;
};

}  // namespace

runtime::Program assemble(const Graph& graph, const kernel::Plan& plan,
                          const std::vector<kernel::Launch>& launches, bool isForGpu) {
  return Assembler(graph, plan, launches, isForGpu).run();
}

}  // namespace ferrule

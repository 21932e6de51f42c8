#include "codegen/cpu/mlir_text.h"

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "codegen/cpu/mlir_arithmetic.h"
#include "codegen/cpu/mlir_dot.h"
#include "codegen/cpu/mlir_writer.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

using kernel::Block;
using kernel::Instruction;
using kernel::Opcode;
using kernel::Reg;
using kernel::Type;
using Values = std::span<const MlirValue>;

Type inMemory(Type type) { return type.dtype == DType::Bool ? Type{DType::U8, type.lanes} : type; }

class ModuleEmitter {
 public:
  ModuleEmitter(const FunctionTable& functions, const Target& target)
      : functions_(functions), target_(target) {}

  std::string emit(size_t begin, size_t end) {
    for (size_t position = begin; position < end; ++position) {
      values_.clear();
      signature(position);
      out_.write(" {\n");
      instructions(functions_[position].body);
      out_.write("llvm.return\n}\n");
    }
    for (const size_t position : called_) {
      if (position < begin || position >= end) signature(position);
    }
    return out_.take();
  }

 private:
  void bind(Reg reg, MlirValue value) {
    if (std::ssize(values_) <= reg.id) values_.resize(reg.id + 1);
    value.type = reg.type;
    values_.at(reg.id) = value;
  }

  std::vector<MlirValue> introduce(const std::vector<Reg>& regs) {
    for (const Reg& reg : regs) bind(reg, out_.fresh(reg.type));
    return valuesOf(regs);
  }

  std::vector<MlirValue> valuesOf(const std::vector<Reg>& regs) const {
    std::vector<MlirValue> values;
    values.reserve(regs.size());
    for (const Reg& reg : regs) values.push_back(values_.at(reg.id));
    return values;
  }

  template <typename WriteItem>
  void list(size_t count, const WriteItem& writeItem) {
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.write(", ");
      writeItem(i);
    }
  }

  void names(Values values) {
    list(values.size(), [&](size_t i) { out_.write(values[i]); });
  }

  void types(Values values) {
    list(values.size(), [&](size_t i) { out_.write(values[i].type); });
  }

  void signature(size_t position) {
    const std::vector<MlirValue> parameters = introduce(functions_[position].body.arguments);
    out_.write("\nllvm.func hidden @", symbolOf(position), "(");
    list(parameters.size(), [&](size_t i) { out_.write(parameters[i], ": ", parameters[i].type); });
    out_.write(")");
  }

  void instructions(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      const std::vector<MlirValue> operands = valuesOf(instruction.operands);
      switch (instruction.opcode) {
        case Opcode::Store:
          store(operands.at(0), operands.at(1),
                operands.size() > 2 ? std::optional(operands[2]) : std::nullopt);
          break;
        case Opcode::Stream:
          operands.empty() ? out_.write("llvm.fence seq_cst\n") : stream(operands[0], operands[1]);
          break;
        case Opcode::Prefetch:
          prefetch(operands.at(0), instruction.immediates.at(0));
          break;
        case Opcode::Loop:
          loop(instruction, operands);
          break;
        case Opcode::While:
          whileLoop(instruction, operands);
          break;
        case Opcode::Branch:
          branch(instruction, operands.at(0));
          break;
        case Opcode::Call:
          call(instruction.callee, operands);
          break;
        default:
          bind(instruction.results.at(0), compute(instruction, operands));
      }
    }
  }

  MlirValue compute(const Instruction& instruction, Values operands) {
    const Type type = instruction.results.at(0).type;
    const std::vector<int64_t>& immediates = instruction.immediates;
    switch (instruction.opcode) {
      case Opcode::Constant:
        return constant(instruction.literal, type);
      case Opcode::Apply:
        if (instruction.op == ScalarOp::Cast) return writeCast(out_, operands[0], type.dtype);
        return writeApply(out_, instruction.op, operands, target_.isa);
      case Opcode::Bitcast:
        return out_.convert("llvm.bitcast", operands[0], type.dtype);
      case Opcode::Splat:
        return out_.define(type, "vector.broadcast ", operands[0], " : ", operands[0].type, " to ",
                           type);
      case Opcode::Iota:
        return iota(type);
      case Opcode::Extract:
        return out_.define(type, "vector.extract ", operands[0], "[", immediates.at(0),
                           "] : ", type, " from ", operands[0].type);
      case Opcode::Pack:
        return pack(operands, type);
      case Opcode::Shuffle:
        return shuffle(operands[0], operands[1], immediates, type);
      case Opcode::Dot:
        return writeDot(out_, operands[0], operands.subspan(1),
                        static_cast<DType>(immediates.at(0)), target_);
      case Opcode::Offset:
        return offset(operands[0], operands[1], immediates.at(0));
      case Opcode::Load:
        return writeCast(out_, load(operands, inMemory(type), immediates.at(0) != 0), type.dtype);
      case Opcode::CallPointer:
        return callPointer(operands[0], operands.subspan(1), type);
      default:
        FERRULE_FAIL("opcode ", static_cast<int>(instruction.opcode), " computes no value");
    }
  }

  /// Starts a definition whose line the caller ends.
  MlirValue begin(Type type, std::string_view operation) {
    const MlirValue value = out_.fresh(type);
    out_.write(value, " = ", operation);
    return value;
  }

  MlirValue constant(const Scalar& literal, Type type) {
    if (isHalf(type.dtype)) {
      return writeCast(out_, out_.constant(literal, {DType::F32, type.lanes}), type.dtype);
    }
    MlirValue value = out_.constant(literal, type);
    value.literal = &literal;
    return value;
  }

  MlirValue iota(Type type) {
    const MlirValue value = begin(type, "llvm.mlir.constant(dense<[");
    list(type.lanes, [&](size_t lane) {
      out_.write(std::get<int64_t>(convert(static_cast<int64_t>(lane), type.dtype)));
    });
    out_.write("]> : ", type, ") : ", type, "\n");
    return value;
  }

  MlirValue pack(Values scalars, Type type) {
    const MlirValue value = begin(type, "vector.from_elements ");
    names(scalars);
    out_.write(" : ", type, "\n");
    return value;
  }

  MlirValue shuffle(MlirValue a, MlirValue b, const std::vector<int64_t>& lanes, Type type) {
    const MlirValue value = begin(type, "vector.shuffle ");
    out_.write(a, ", ", b, " [");
    list(lanes.size(), [&](size_t i) { out_.write(lanes[i]); });
    out_.write("] : ", a.type, ", ", b.type, "\n");
    return value;
  }

  MlirValue offset(MlirValue pointer, MlirValue elements, int64_t elementBytes) {
    if (elementBytes != 1) elements = out_.binary("arith.muli", elements, elementBytes);
    return out_.define(pointer.type, "llvm.getelementptr ", pointer, "[", elements,
                       "] : (!llvm.ptr, i64) -> !llvm.ptr, i8");
  }

  MlirValue load(Values operands, Type type, bool invariant) {
    const int alignment = byteSize(type.dtype);
    if (operands.size() == 1) {
      return out_.define(type, "llvm.load ", operands[0], invariant ? " invariant" : "",
                         " {alignment = ", alignment, "} : !llvm.ptr -> ", type);
    }
    const MlirValue mask = operands[1];
    const MlirValue zero = out_.constant(int64_t{0}, type);
    return out_.define(type, "llvm.intr.masked.load ", operands[0], ", ", mask, ", ", zero,
                       " {alignment = ", alignment, " : i32} : (!llvm.ptr, ", mask.type, ", ", type,
                       ") -> ", type);
  }

  void store(MlirValue value, MlirValue pointer, std::optional<MlirValue> mask) {
    value = writeCast(out_, value, inMemory(value.type).dtype);
    const int alignment = byteSize(value.type.dtype);
    if (target_.isa == Isa::Neon && alignment == 1 && value.type.lanes == 3) {
      // LLVM 22 stores the wrong bytes if these three were truncated from 64 bits.
      const Type three = {DType::Bool, 3};
      if (!mask) mask = out_.constant(int64_t{1}, three);
      mask = shuffle(*mask, out_.constant(int64_t{0}, three), {0, 1, 2, 3}, {DType::Bool, 4});
      value = shuffle(value, value, {0, 1, 2, 2}, {value.type.dtype, 4});
    }
    if (mask) {
      out_.write("llvm.intr.masked.store ", value, ", ", pointer, ", ", *mask,
                 " {alignment = ", alignment, " : i32} : ", value.type, ", ", mask->type,
                 " into !llvm.ptr\n");
    } else {
      out_.write("llvm.store ", value, ", ", pointer, " {alignment = ", alignment,
                 "} : ", value.type, ", !llvm.ptr\n");
    }
  }

  void stream(MlirValue value, MlirValue pointer) {
    constexpr int64_t kLine = 64;
    const MlirValue address = out_.define({}, "llvm.ptrtoint ", pointer, " : !llvm.ptr to i64");
    const MlirValue aligned = out_.compare("eq", out_.binary("arith.andi", address, kLine - 1), 0);
    value = writeCast(out_, value, inMemory(value.type).dtype);
    out_.write("scf.if ", aligned, " {\nllvm.store ", value, ", ", pointer, " {alignment = ", kLine,
               ", nontemporal} : ", value.type, ", !llvm.ptr\n} else {\n");
    store(value, pointer, std::nullopt);
    out_.write("}\n");
  }

  void prefetch(MlirValue pointer, int64_t level) {
    const int64_t locality = 4 - level;
    out_.write("\"llvm.intr.prefetch\"(", pointer, ") <{rw = 0 : i32, hint = ", locality,
               " : i32, cache = 1 : i32}> : (!llvm.ptr) -> ()\n");
  }

  void region(const Block& block) {
    out_.write(" {\n");
    finishRegion(block);
  }

  void finishRegion(const Block& block) {
    instructions(block);
    const std::vector<MlirValue> yields = valuesOf(block.yields);
    out_.write("scf.yield ");
    names(yields);
    if (!yields.empty()) out_.write(" : ");
    types(yields);
    out_.write("\n}\n");
  }

  std::vector<MlirValue> beginResults(const Instruction& instruction) {
    std::vector<MlirValue> results = introduce(instruction.results);
    names(results);
    if (!results.empty()) out_.write(" = ");
    return results;
  }

  void resultTypes(Values results) {
    if (results.empty()) return;
    out_.write(" -> (");
    types(results);
    out_.write(")");
  }

  void loop(const Instruction& instruction, Values operands) {
    const Block& body = instruction.blocks.at(0);
    const std::vector<MlirValue> results = beginResults(instruction);
    const std::vector<MlirValue> arguments = introduce(body.arguments);
    out_.write("scf.for ", arguments[0], " = ", operands[0], " to ", operands[1], " step ",
               operands[2]);
    if (!results.empty()) {
      out_.write(" iter_args(");
      list(results.size(), [&](size_t i) { out_.write(arguments[1 + i], " = ", operands[3 + i]); });
      out_.write(")");
    }
    resultTypes(results);
    out_.write(" : i64");
    region(body);
  }

  void whileLoop(const Instruction& instruction, Values initial) {
    const Block& test = instruction.blocks.at(0);
    const Block& body = instruction.blocks.at(1);
    const std::vector<MlirValue> results = beginResults(instruction);
    const std::vector<MlirValue> tested = introduce(test.arguments);
    out_.write("scf.while (");
    list(tested.size(), [&](size_t i) { out_.write(tested[i], " = ", initial[i]); });
    out_.write(") : (");
    types(results);
    out_.write(") -> (");
    types(results);
    out_.write(") {\n");
    instructions(test);
    out_.write("scf.condition(", valuesOf(test.yields).at(0), ") ");
    names(tested);
    if (!tested.empty()) out_.write(" : ");
    types(tested);
    out_.write("\n} do {\n^body(");
    const std::vector<MlirValue> carried = introduce(body.arguments);
    list(carried.size(), [&](size_t i) { out_.write(carried[i], ": ", carried[i].type); });
    out_.write("):\n");
    finishRegion(body);
  }

  void branch(const Instruction& instruction, MlirValue condition) {
    const std::vector<MlirValue> results = beginResults(instruction);
    out_.write("scf.if ", condition);
    resultTypes(results);
    region(instruction.blocks.at(0));
    out_.write("else");
    region(instruction.blocks.at(1));
  }

  void call(const std::string& callee, Values arguments) {
    const size_t position = functions_.find(callee);
    FERRULE_CHECK(std::ranges::equal(functions_[position].body.arguments, arguments, {}, &Reg::type,
                                     &MlirValue::type),
                  "the arguments of a call do not match the parameters of ", callee);
    called_.insert(position);
    out_.write("llvm.call @", symbolOf(position), "(");
    names(arguments);
    out_.write(") : (");
    types(arguments);
    out_.write(") -> ()\n");
  }

  MlirValue callPointer(MlirValue function, Values arguments, Type type) {
    const MlirValue value = begin(type, "llvm.call ");
    out_.write(function, "(");
    names(arguments);
    out_.write(") : !llvm.ptr, (");
    types(arguments);
    out_.write(") -> ", type, "\n");
    return value;
  }

  const FunctionTable& functions_;
  Target target_;
  MlirWriter out_;
  std::vector<MlirValue> values_;  ///< by register of the current function
  std::set<size_t> called_;
};

}  // namespace

std::string symbolOf(size_t position) { return "kernel" + std::to_string(position); }

FunctionTable::FunctionTable(std::span<const kernel::Function> functions) : functions_(functions) {
  for (size_t i = 0; i < functions.size(); ++i) positions_.emplace(functions[i].name, i);
}

size_t FunctionTable::find(std::string_view name) const {
  const size_t count = positions_.count(name);
  FERRULE_CHECK(count == 1, "a call needs one function named ", name, ", but there are ", count);
  return positions_.find(name)->second;
}

std::string toMlir(const FunctionTable& functions, size_t begin, size_t end, const Target& target) {
  return ModuleEmitter(functions, target).emit(begin, end);
}

}  // namespace ferrule::codegen

// Prints kernel IR. The text is the key by which equal functions are found, so it omits nothing.
#include "kernel/ir.h"

#include <array>
#include <ostream>
#include <string_view>

namespace ferrule::kernel {
namespace {

std::string_view mnemonic(const Instruction& instruction) {
  static constexpr std::array<std::string_view, 22> kNames = {
      "constant", "apply",  "bitcast",      "splat",   "iota",   "extract",  "pack", "shuffle",
      "dot",      "offset", "load",         "store",   "stream", "prefetch", "loop", "while",
      "branch",   "call",   "call_pointer", "barrier", "leave",  "report"};
  static_assert(kNames.size() == static_cast<size_t>(Opcode::Report) + 1);
  if (instruction.opcode == Opcode::Apply) return name(instruction.op);
  return kNames.at(static_cast<size_t>(instruction.opcode));
}

void printDefinitions(std::ostream& out, const std::vector<Reg>& regs) {
  for (size_t i = 0; i < regs.size(); ++i) {
    out << (i == 0 ? "%" : ", %") << regs[i].id << ": " << regs[i].type;
  }
}

void printUses(std::ostream& out, const std::vector<Reg>& regs) {
  for (size_t i = 0; i < regs.size(); ++i) out << (i == 0 ? " %" : ", %") << regs[i].id;
}

void printBlock(std::ostream& out, const Block& block, const std::string& indent);

void printInstruction(std::ostream& out, const Instruction& instruction,
                      const std::string& indent) {
  out << indent;
  printDefinitions(out, instruction.results);
  if (!instruction.results.empty()) out << " = ";
  out << mnemonic(instruction);
  if (instruction.opcode == Opcode::Constant) ferrule::operator<<(out << ' ', instruction.literal);
  if (instruction.opcode == Opcode::Call) out << " @" << instruction.callee;
  printUses(out, instruction.operands);
  for (size_t i = 0; i < instruction.immediates.size(); ++i) {
    out << (i == 0 ? " [" : ", ") << instruction.immediates[i];
  }
  if (!instruction.immediates.empty()) out << ']';
  for (const Block& block : instruction.blocks) printBlock(out << ' ', block, indent);
  out << '\n';
}

void printBlock(std::ostream& out, const Block& block, const std::string& indent) {
  if (!block.arguments.empty()) {
    printDefinitions(out << '(', block.arguments);
    out << ") ";
  }
  out << "{\n";
  const std::string inner = indent + "  ";
  for (const Instruction& instruction : block.instructions) {
    printInstruction(out, instruction, inner);
  }
  if (!block.yields.empty()) {
    printUses(out << inner << "yield", block.yields);
    out << '\n';
  }
  out << indent << '}';
}

}  // namespace

void forEachInstruction(const Block& block, const std::function<void(const Instruction&)>& visit) {
  for (const Instruction& instruction : block.instructions) {
    visit(instruction);
    for (const Block& inner : instruction.blocks) forEachInstruction(inner, visit);
  }
}

bool usesFloat64(const Block& body) {
  bool found = false;
  forEachInstruction(body, [&](const Instruction& instruction) {
    for (const Reg& reg : instruction.results) found |= reg.type.dtype == DType::F64;
  });
  return found;
}

std::ostream& operator<<(std::ostream& out, const Type& type) {
  if (type.pointer) return out << "ptr";
  out << name(type.dtype);
  if (type.lanes != 1) out << 'x' << type.lanes;
  return out;
}

std::ostream& operator<<(std::ostream& out, const Block& block) {
  printBlock(out, block, "");
  return out;
}

std::ostream& operator<<(std::ostream& out, const Function& function) {
  return out << "function @" << function.name << function.body << '\n';
}

}  // namespace ferrule::kernel

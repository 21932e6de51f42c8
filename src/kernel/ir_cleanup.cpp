#include "kernel/ir_cleanup.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace ferrule::kernel {
namespace {

bool hasEffect(const Instruction& instruction) {
  const Opcode opcode = instruction.opcode;
  if (opcode == Opcode::Store || opcode == Opcode::Stream || opcode == Opcode::Prefetch ||
      opcode == Opcode::Call || opcode >= Opcode::Barrier)
    return true;
  return std::ranges::any_of(instruction.blocks, [](const Block& block) {
    return std::ranges::any_of(block.instructions, hasEffect);
  });
}

void dropUnused(Block& block, std::vector<bool>& used) {
  for (const Reg& reg : block.yields) used[reg.id] = true;
  auto& instructions = block.instructions;
  auto kept = instructions.rbegin();
  for (auto at = instructions.rbegin(); at != instructions.rend(); ++at) {
    const bool needed = std::ranges::any_of(at->results, [&](Reg reg) { return used[reg.id]; });
    if (!needed && !hasEffect(*at)) continue;
    for (Block& inner : at->blocks) dropUnused(inner, used);
    for (const Reg& reg : at->operands) used[reg.id] = true;
    if (kept != at) *kept = std::move(*at);
    ++kept;
  }
  instructions.erase(instructions.begin(), kept.base());
}

/// Visits every mention of a register, in the order of the printed text.
template <typename Visit>
void forEachReg(Block& block, const Visit& visit) {
  for (Reg& reg : block.arguments) visit(reg);
  for (Instruction& instruction : block.instructions) {
    for (Reg& reg : instruction.results) visit(reg);
    for (Reg& reg : instruction.operands) visit(reg);
    for (Block& inner : instruction.blocks) forEachReg(inner, visit);
  }
  for (Reg& reg : block.yields) visit(reg);
}

void prependUsed(Block& body, std::vector<Instruction>& constants, size_t registerCount) {
  std::vector<Instruction*> unplaced(registerCount, nullptr);
  for (Instruction& constant : constants) unplaced[constant.results[0].id] = &constant;
  std::vector<Instruction> ordered;
  forEachReg(body, [&](Reg reg) {
    Instruction* constant = std::exchange(unplaced[reg.id], nullptr);
    if (constant != nullptr) ordered.push_back(std::move(*constant));
  });
  body.instructions.insert(body.instructions.begin(), std::make_move_iterator(ordered.begin()),
                           std::make_move_iterator(ordered.end()));
}

void renumber(Block& body, size_t registerCount) {
  std::vector<int> ids(registerCount, -1);
  int next = 0;
  forEachReg(body, [&](Reg& reg) {
    if (ids[reg.id] < 0) ids[reg.id] = next++;
    reg.id = ids[reg.id];
  });
}

}  // namespace

void cleanUp(Block& body, std::vector<Instruction> constants, size_t registerCount) {
  std::vector<bool> used(registerCount, false);
  dropUnused(body, used);
  prependUsed(body, constants, registerCount);
  renumber(body, registerCount);
}

}  // namespace ferrule::kernel

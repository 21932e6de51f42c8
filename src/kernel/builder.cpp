#include "kernel/builder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "kernel/ir_cleanup.h"
#include "kernel/ir_fold.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

constexpr Type kIndex = {DType::I64};
constexpr Type kCondition = {DType::Bool};

std::vector<Type> typesOf(const Regs& regs) {
  std::vector<Type> types;
  types.reserve(regs.size());
  for (const Reg& reg : regs) types.push_back(reg.type);
  return types;
}

void expectType(Reg reg, Type type, std::string_view role) {
  FERRULE_CHECK(reg, role, " is missing");
  FERRULE_CHECK(reg.type == type, role, " must be ", type, ", not ", reg.type);
}

/// One Bool for all lanes of `masked`, or one for each.
void expectMask(Reg mask, Type masked) {
  if (mask.type != kCondition) expectType(mask, {DType::Bool, masked.lanes}, "a mask");
}

Instruction make(Opcode opcode, Regs operands, std::vector<int64_t> immediates = {}) {
  Instruction instruction;
  instruction.opcode = opcode;
  instruction.operands = std::move(operands);
  instruction.immediates = std::move(immediates);
  return instruction;
}

Instruction make(ScalarOp op, Regs operands) {
  Instruction instruction = make(Opcode::Apply, std::move(operands));
  instruction.op = op;
  return instruction;
}

/// Equal for two pure instructions exactly if they compute the same.
std::string keyOf(const Instruction& instruction, Type type) {
  std::string key;
  const auto append = [&](auto value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  append(instruction.opcode);
  append(instruction.op);
  append(type.dtype);
  append(type.pointer);
  append(static_cast<uint16_t>(type.lanes));
  if (instruction.opcode == Opcode::Constant) std::visit(append, instruction.literal);
  for (const Reg& operand : instruction.operands) append(operand.id);
  for (const int64_t immediate : instruction.immediates) append(immediate);
  return key;
}

}  // namespace

bool isInstruction(ScalarOp op, DType dtype) {
  return op > ScalarOp::Bitcast && op < ScalarOp::Exp && (op != ScalarOp::Rem || !isFloat(dtype));
}

struct Builder::State {
  struct Definition {
    size_t scope;
    std::optional<Scalar> literal;
  };
  struct OpenBlock {
    size_t scope;
    Block block;
  };

  std::string name;
  std::vector<Definition> definitions;  ///< by register
  std::vector<bool> scopeIsOpen;
  std::vector<OpenBlock> open;         ///< innermost last
  std::vector<Instruction> constants;  ///< in scope everywhere
  std::unordered_map<std::string, Reg> computed;

  bool inScope(Reg reg) const {
    return reg && std::cmp_less(reg.id, definitions.size()) &&
           scopeIsOpen[definitions[reg.id].scope];
  }

  void checkInScope(const Regs& regs) const {
    for (const Reg& reg : regs) {
      FERRULE_CHECK(inScope(reg), name, " uses %", reg.id, ", which is not in scope");
    }
  }

  std::optional<Scalar> literal(Reg reg) const {
    return inScope(reg) ? definitions[reg.id].literal : std::nullopt;
  }

  Reg define(Type type) {
    FERRULE_CHECK(!open.empty(), "the builder has finished");
    FERRULE_CHECK(type.lanes >= 1 && type.lanes <= UINT16_MAX, "a type has ", type.lanes, " lanes");
    definitions.push_back({open.back().scope, std::nullopt});
    return {static_cast<int>(definitions.size()) - 1, type};
  }

  Regs emit(Instruction instruction, const std::vector<Type>& results = {}) {
    checkInScope(instruction.operands);
    for (const Type& type : results) instruction.results.push_back(define(type));
    return open.back().block.instructions.emplace_back(std::move(instruction)).results;
  }

  Reg emitPure(Instruction instruction, Type type) {
    Reg& result = computed[keyOf(instruction, type)];
    if (!inScope(result)) result = emit(std::move(instruction), {type})[0];
    return result;
  }

  /// Starts a block, and returns its arguments.
  Regs enter(const std::vector<Type>& arguments = {}) {
    open.push_back({scopeIsOpen.size(), {}});
    scopeIsOpen.push_back(true);
    for (const Type& type : arguments) open.back().block.arguments.push_back(define(type));
    return open.back().block.arguments;
  }

  Block leave(Regs yields) {
    checkInScope(yields);
    scopeIsOpen[open.back().scope] = false;
    Block block = std::move(open.back().block);
    open.pop_back();
    block.yields = std::move(yields);
    return block;
  }
};

Builder::Builder(std::string name, const std::vector<Type>& parameters)
    : state_(std::make_unique<State>()) {
  state_->name = std::move(name);
  state_->enter(parameters);
}

Builder::~Builder() = default;

Reg Builder::parameter(int position) const {
  return state_->open.at(0).block.arguments.at(position);
}

Function Builder::finish() {
  FERRULE_CHECK(state_->open.size() == 1, state_->name, " is finished twice or within a region");
  Function function = {state_->name, state_->leave({})};
  cleanUp(function.body, std::move(state_->constants), state_->definitions.size());
  return function;
}

Reg Builder::constant(Scalar value, Type type) {
  FERRULE_CHECK(!type.pointer, "a constant cannot be a pointer");
  Instruction instruction = make(Opcode::Constant, {});
  instruction.literal = convert(value, type.dtype);
  Reg& result = state_->computed[keyOf(instruction, type)];
  if (!result) {
    result = state_->define(type);
    state_->definitions.back() = {0, instruction.literal};
    instruction.results = {result};
    state_->constants.push_back(std::move(instruction));
  }
  return result;
}

Reg Builder::integer(int64_t value) { return constant(value, kIndex); }

std::optional<int64_t> Builder::known(Reg value) const {
  const std::optional<Scalar> literal = state_->literal(value);
  if (!literal || isFloat(value.type.dtype)) return std::nullopt;
  return std::get<int64_t>(*literal);
}

Reg Builder::apply(ScalarOp op, Regs operands) {
  FERRULE_CHECK(std::ssize(operands) == arity(op), op, " has ", operands.size(), " operands");
  state_->checkInScope(operands);
  const bool isSelect = op == ScalarOp::Select;
  Type type = operands.back().type;
  FERRULE_CHECK(isInstruction(op, type.dtype), "cannot apply ", op);
  FERRULE_CHECK(isSelect || (!type.pointer && accepts(op, type.dtype)), op, " cannot take ", type);
  for (const Reg& operand : operands) type.lanes = std::max(type.lanes, operand.type.lanes);
  for (size_t i = isSelect ? 1 : 0; i < operands.size(); ++i) {
    operands[i] = splat(operands[i], type.lanes);
    expectType(operands[i], type, name(op));
  }

  if (isSelect) {
    const Reg condition = operands[0];
    expectMask(condition, type);
    if (const auto value = known(condition)) return operands[*value != 0 ? 1 : 2];
    if (operands[1].id == operands[2].id) return operands[1];
  } else if (op == ScalarOp::Neg && known(operands[0])) {
    return sub(constant(int64_t{0}, type), operands[0]);
  } else if (op == ScalarOp::Not && known(operands[0])) {
    return apply(ScalarOp::Xor, {operands[0], constant(int64_t{-1}, type)});
  } else if (operands.size() == 2 && !isFloat(type.dtype)) {
    if (const Reg folded = foldIntegers(*this, op, operands[0], operands[1])) return folded;
  }
  if (isComparison(op)) type.dtype = DType::Bool;
  return state_->emitPure(make(op, std::move(operands)), type);
}

Reg Builder::cast(Reg value, DType dtype) {
  FERRULE_CHECK(!value.type.pointer, "a pointer cannot be cast");
  const DType from = value.type.dtype;
  if (from == dtype) return value;
  const Type type = {dtype, value.type.lanes};
  // A half literal is not rounded yet, and the processor decides what a float out of range becomes.
  const std::optional<Scalar> literal = state_->literal(value);
  if (literal && !isHalf(from) && (!isFloat(from) || isFloat(dtype))) {
    return constant(*literal, type);
  }
  return state_->emitPure(make(ScalarOp::Cast, {value}), type);
}

Reg Builder::bitcast(Reg value, DType dtype) {
  const DType from = value.type.dtype;
  FERRULE_CHECK(!value.type.pointer && byteSize(from) == byteSize(dtype), "cannot bitcast ",
                value.type, " to ", dtype);
  if (from == dtype || from == DType::Bool || dtype == DType::Bool) return cast(value, dtype);
  return state_->emitPure(make(Opcode::Bitcast, {value}), {dtype, value.type.lanes});
}

Reg Builder::splat(Reg value, int lanes) {
  if (value.type.lanes == lanes) return value;
  FERRULE_CHECK(value.type.lanes == 1 && !value.type.pointer, "cannot splat ", value.type, " to ",
                lanes, " lanes");
  const Type type = {value.type.dtype, lanes};
  if (const auto literal = state_->literal(value)) return constant(*literal, type);
  return state_->emitPure(make(Opcode::Splat, {value}), type);
}

Reg Builder::iota(Type type) {
  FERRULE_CHECK(!type.pointer, "an iota cannot be a pointer");
  if (type.lanes == 1) return constant(int64_t{0}, type);
  if (!isInteger(type.dtype)) return cast(iota({DType::I32, type.lanes}), type.dtype);
  return state_->emitPure(make(Opcode::Iota, {}), type);
}

Reg Builder::extract(Reg vector, int lane) {
  FERRULE_CHECK(lane >= 0 && lane < vector.type.lanes, vector.type, " has no lane ", lane);
  if (vector.type.lanes == 1) return vector;
  const Type type = {vector.type.dtype};
  if (const auto literal = state_->literal(vector)) return constant(*literal, type);
  return state_->emitPure(make(Opcode::Extract, {vector}, {lane}), type);
}

Reg Builder::pack(const Regs& scalars) {
  FERRULE_CHECK(!scalars.empty(), "nothing to pack");
  const Type type = {scalars[0].type.dtype, static_cast<int>(scalars.size())};
  for (const Reg& scalar : scalars) expectType(scalar, {type.dtype}, "a packed lane");
  if (std::ranges::all_of(scalars, [&](Reg scalar) { return scalar.id == scalars[0].id; })) {
    return splat(scalars[0], type.lanes);
  }
  return state_->emitPure(make(Opcode::Pack, scalars), type);
}

Reg Builder::shuffle(Reg a, Reg b, const std::vector<int64_t>& lanes) {
  expectType(b, a.type, "a shuffle's second vector");
  const int width = a.type.lanes;
  for (const int64_t lane : lanes) {
    FERRULE_CHECK(lane >= 0 && lane < 2 * int64_t{width}, "two ", a.type, " have no lane ", lane);
  }
  if (width > 1 && lanes.size() > 1) {
    return state_->emitPure(make(Opcode::Shuffle, {a, b}, lanes),
                            {a.type.dtype, static_cast<int>(lanes.size())});
  }
  Regs scalars;
  for (const int64_t lane : lanes) {
    scalars.push_back(extract(lane < width ? a : b, static_cast<int>(lane % width)));
  }
  return pack(scalars);
}

Reg Builder::reduce(ScalarOp op, Reg vector, int lanes) {
  FERRULE_CHECK(std::has_single_bit(static_cast<unsigned>(vector.type.lanes)), "cannot reduce ",
                vector.type, " by halves");
  while (vector.type.lanes > lanes) {
    std::vector<int64_t> low(vector.type.lanes / 2);
    std::vector<int64_t> high(low.size());
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), std::ssize(low));
    vector = apply(op, {shuffle(vector, vector, low), shuffle(vector, vector, high)});
  }
  return vector;
}

Reg Builder::dot(Reg sums, Regs words, DType left) {
  const bool bytes = left == DType::U8 || left == DType::I8;
  const int lanes = sums.type.lanes;
  const bool counted = words.size() == 2 || (bytes && words.size() == 4);
  FERRULE_CHECK((bytes || left == DType::BF16) && counted && lanes > 1, "a bad dot product of ",
                left);
  expectType(sums, {bytes ? DType::I32 : DType::F32, lanes}, "a dot product's sums");
  for (Reg& word : words) {
    word = splat(word, lanes);
    expectType(word, {DType::I32, lanes}, "a dot product's words");
  }
  words.insert(words.begin(), sums);
  return state_->emitPure(make(Opcode::Dot, std::move(words), {static_cast<int64_t>(left)}),
                          sums.type);
}

Reg Builder::firstLanes(Reg count, int lanes) {
  expectType(count, kIndex, "a count of lanes");
  if (const auto value = known(count); value && (*value <= 0 || *value >= lanes)) {
    return constant(int64_t{*value > 0}, {DType::Bool, lanes});
  }
  return less(iota({DType::I32, lanes}), cast(count, DType::I32));
}

Reg Builder::offset(Reg pointer, Reg elements, int64_t elementBytes) {
  expectType(pointer, Type::address(), "an offset's base");
  expectType(elements, kIndex, "an offset");
  if (known(elements) || elementBytes == 0) {
    elements = mul(elements, integer(std::exchange(elementBytes, 1)));
    if (known(elements) == 0) return pointer;
  }
  return state_->emitPure(make(Opcode::Offset, {pointer, elements}, {elementBytes}),
                          Type::address());
}

Reg Builder::load(Type type, Reg pointer, Reg mask) {
  expectType(pointer, Type::address(), "a load's address");
  if (!mask) return state_->emit(make(Opcode::Load, {pointer}, {0}), {type})[0];
  expectMask(mask, type);
  if (mask.type.lanes == 1 || known(mask)) {
    return choose(
        extract(mask, 0), [&] { return Regs{load(type, pointer)}; },
        [&] { return Regs{constant(int64_t{0}, type)}; })[0];
  }
  return state_->emit(make(Opcode::Load, {pointer, mask}, {0}), {type})[0];
}

Reg Builder::loadInvariant(Type type, Reg pointer) {
  expectType(pointer, Type::address(), "a load's address");
  return state_->emitPure(make(Opcode::Load, {pointer}, {1}), type);
}

void Builder::store(Reg value, Reg pointer, Reg mask) {
  expectType(pointer, Type::address(), "a store's address");
  if (mask) expectMask(mask, value.type);
  if (!mask) {
    state_->emit(make(Opcode::Store, {value, pointer}));
  } else if (mask.type.lanes == 1 || known(mask)) {
    when(extract(mask, 0), [&] { store(value, pointer); });
  } else {
    state_->emit(make(Opcode::Store, {value, pointer, mask}));
  }
}

Reg Builder::loadAligned(Type type, Reg pointer) {
  expectType(pointer, Type::address(), "a load's address");
  return state_->emit(make(Opcode::Load, {pointer}, {0, 1}), {type})[0];
}

void Builder::storeAligned(Reg value, Reg pointer) {
  expectType(pointer, Type::address(), "a store's address");
  state_->emit(make(Opcode::Store, {value, pointer}, {1}));
}

void Builder::stream(Reg value, Reg pointer) {
  expectType(pointer, Type::address(), "a store's address");
  state_->emit(make(Opcode::Stream, {value, pointer}));
}

void Builder::fenceStreams() { state_->emit(make(Opcode::Stream, {})); }

void Builder::prefetch(Reg pointer, int level) {
  expectType(pointer, Type::address(), "a prefetched address");
  FERRULE_CHECK(level == 1 || level == 2, "cannot prefetch to level ", level);
  state_->emit(make(Opcode::Prefetch, {pointer}, {level}));
}

Regs Builder::loop(Reg begin, Reg end, Reg step, const Regs& initial,
                   const std::function<Regs(Reg, const Regs&)>& body) {
  for (const Reg bound : {begin, end, step}) expectType(bound, kIndex, "a loop's bound");
  const std::vector<Type> types = typesOf(initial);
  const auto iterate = [&](Reg index, const Regs& carried) {
    Regs next = body(index, carried);
    FERRULE_CHECK(typesOf(next) == types, "a loop carries (", join(types), ") but yields (",
                  join(typesOf(next)), ")");
    return next;
  };
  const std::optional<int64_t> stride = known(step);
  FERRULE_CHECK(stride.value_or(1) > 0, "a loop's step must be positive");
  if (known(less(begin, end)) == 0) return initial;
  if (const auto extent = known(sub(end, begin)); extent > 0 && extent <= stride.value_or(1)) {
    return iterate(begin, initial);
  }

  Instruction instruction = make(Opcode::Loop, {begin, end, step});
  instruction.operands.insert(instruction.operands.end(), initial.begin(), initial.end());
  std::vector<Type> argumentTypes = types;
  argumentTypes.insert(argumentTypes.begin(), kIndex);
  const Regs arguments = state_->enter(argumentTypes);
  instruction.blocks.push_back(
      state_->leave(iterate(arguments[0], Regs(arguments.begin() + 1, arguments.end()))));
  return state_->emit(std::move(instruction), types);
}

void Builder::loop(Reg begin, Reg end, Reg step, const std::function<void(Reg)>& body) {
  loop(begin, end, step, {}, [&](Reg index, const Regs&) {
    body(index);
    return Regs{};
  });
}

Regs Builder::loopWhile(const Regs& initial, const std::function<Reg(const Regs&)>& test,
                        const std::function<Regs(const Regs&)>& body) {
  const std::vector<Type> types = typesOf(initial);
  Instruction instruction = make(Opcode::While, initial);
  const Reg condition = test(state_->enter(types));
  expectType(condition, kCondition, "a loop's condition");
  instruction.blocks.push_back(state_->leave({condition}));
  const Regs next = body(state_->enter(types));
  FERRULE_CHECK(typesOf(next) == types, "a loop carries (", join(types), ") but yields (",
                join(typesOf(next)), ")");
  instruction.blocks.push_back(state_->leave(next));
  return state_->emit(std::move(instruction), types);
}

Reg Builder::search(Reg begin, Reg end, const std::function<Reg(Reg)>& test) {
  const Reg one = integer(1);
  const auto isOpen = [&](const Regs& range) { return less(range[0], range[1]); };
  return loopWhile({begin, end}, isOpen, [&](const Regs& range) {
    const Reg middle = add(range[0], apply(ScalarOp::ShiftRight, {sub(range[1], range[0]), one}));
    const Reg passes = test(middle);
    return Regs{select(passes, range[0], add(middle, one)), select(passes, middle, range[1])};
  })[0];
}

Regs Builder::choose(Reg condition, const std::function<Regs()>& then,
                     const std::function<Regs()>& otherwise) {
  expectType(condition, kCondition, "a branch's condition");
  if (const auto value = known(condition)) return *value != 0 ? then() : otherwise();
  Instruction instruction = make(Opcode::Branch, {condition});
  for (const auto* side : {&then, &otherwise}) {
    state_->enter();
    instruction.blocks.push_back(state_->leave((*side)()));
  }
  const std::vector<Type> types = typesOf(instruction.blocks[0].yields);
  const std::vector<Type> otherTypes = typesOf(instruction.blocks[1].yields);
  FERRULE_CHECK(types == otherTypes, "a branch yields (", join(types), ") or (", join(otherTypes),
                ")");
  return state_->emit(std::move(instruction), types);
}

void Builder::when(Reg condition, const std::function<void()>& then,
                   const std::function<void()>& otherwise) {
  const auto yieldingNothing = [](const std::function<void()>& side) {
    return [&side] {
      if (side) side();
      return Regs{};
    };
  };
  choose(condition, yieldingNothing(then), yieldingNothing(otherwise));
}

void Builder::call(std::string callee, Regs arguments) {
  Instruction instruction = make(Opcode::Call, std::move(arguments));
  instruction.callee = std::move(callee);
  state_->emit(std::move(instruction));
}

Reg Builder::callPointer(Reg function, Regs arguments, Type result) {
  expectType(function, Type::address(), "a called function");
  arguments.insert(arguments.begin(), function);
  return state_->emitPure(make(Opcode::CallPointer, std::move(arguments)), result);
}

Reg Builder::builtin(ScalarOp op, Regs operands) {
  const Type type = {operands.at(0).type.dtype};
  for (const Reg& operand : operands) expectType(operand, type, name(op));
  return state_->emitPure(make(op, std::move(operands)), type);
}

void Builder::barrier(bool global) { state_->emit(make(Opcode::Barrier, {}, {global ? 1 : 0})); }

void Builder::leaveIf(Reg condition) {
  expectType(condition, kCondition, "a condition for leaving");
  if (known(condition) != 0) state_->emit(make(Opcode::Leave, {condition}));
}

void Builder::report(Reg pointer, int64_t code) {
  expectType(pointer, Type::address(), "a report's address");
  state_->emit(make(Opcode::Report, {pointer}, {code}));
}

}  // namespace ferrule::kernel

// The writer's registers and memory. Its loops are in writer_loops.cpp, and its groups of
// GPU threads in writer_gpu.cpp.
#include "kernel/schedules/writer.h"

#include <bit>
#include <cstddef>

#include "runtime/kernel_abi.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kWord = 8;
constexpr int64_t kCacheLine = 64;

}  // namespace

Writer::Writer(const Environment& environment, const Kernel& kernel)
    : environment(environment),
      plan(environment.plan),
      kernel(kernel),
      code("kernel", environment.target.gpu
                         ? gpuParameters(environment, kernel)
                         : std::vector{Type::address(), Type::address(), Type{}}) {
  launch_.buffers = buffersUsed(plan, kernel);
  gpu() != nullptr ? readGpuParameters() : readCpuParameters();
}

void Writer::readCpuParameters() {
  for (const int buffer : launch_.buffers) {
    const Reg slot = code.offset(code.parameter(0), code.integer(std::ssize(places_)), kWord);
    places_[buffer].pointer = code.loadInvariant(Type::address(), slot);
  }
  const Reg symbols = field(offsetof(ferrule_kernel_context, symbols), Type::address());
  for (int id = 0; id <= environment.symbols; ++id) {
    symbols_.push_back(code.loadInvariant(Type{}, code.offset(symbols, code.integer(id), kWord)));
  }
  scratch_ = field(offsetof(ferrule_kernel_context, scratch), Type::address());
}

Launch Writer::finish() {
  for (const auto& [buffer, condition] : streams_)
    code.when(condition, [&] { code.fenceStreams(); });
  Function function = code.finish();
  if (gpu() != nullptr) function = finishForGpu(std::move(function));
  launch_.function = environment.library.add(std::move(function));
  return launch_;
}

int64_t Writer::choose(std::string_view knob, std::vector<int64_t> values) const {
  if (kernel.prepares) return values.front();
  return environment.choices.choose(siteOf(plan, kernel), knob, std::move(values),
                                    environment.step);
}

Reg Writer::field(size_t offset, Type type) {
  const Reg position = code.integer(static_cast<int64_t>(offset));
  return code.loadInvariant(type, code.offset(context(), position, 1));
}

Expr Writer::bind(Reg value, const Expr& extent) {
  if (const auto literal = code.known(value)) return *literal;
  Expr variable = names.fresh(extent);
  if (!variable.constant()) bindings_[idOf(variable)] = value;
  return variable;
}

Expr Writer::let(const Expr& value, const Expr& extent) {
  return value.constant() || extent == 1 ? value : bind(scalar(value), extent);
}

Reg Writer::quotient(const Atom& division, Reg a, Reg b) {
  const auto divisor = static_cast<uint64_t>(division.b.constant().value_or(0));
  if (std::has_single_bit(divisor)) {
    return code.apply(ScalarOp::ShiftRight, {a, code.integer(std::countr_zero(divisor))});
  }
  if (provablyLessEqual(0, division.a)) {
    // GPUs take several times as long to divide 64 bits.
    const bool narrows = gpu() != nullptr && provablyLessEqual(division.a, INT32_MAX) &&
                         provablyLessEqual(division.b, INT32_MAX);
    const DType dtype = narrows ? DType::I32 : DType::I64;
    return code.cast(code.div(code.cast(a, dtype), code.cast(b, dtype)), DType::I64);
  }
  const Reg lowered = code.add(code.sub(a, b), code.integer(1));
  return code.div(code.select(code.less(a, code.integer(0)), lowered, a), b);
}

Reg Writer::atomInLane(const Atom& atom, int lane) {
  if (atom.kind == Atom::Kind::Symbol) return symbols_.at(atom.id);
  if (atom.kind == Atom::Kind::Variable) {
    const auto found = bindings_.find(atom.id);
    FERRULE_CHECK(found != bindings_.end(), "variable ", atom.id, " is not bound");
    const Reg value = found->second;
    if (value.type.lanes > 1) return code.extract(value, lane);
    if (atom.id != lanes_.variable || lane == 0) return value;
    // Lanes past the end repeat the last real one.
    const Reg step = code.integer(lane);
    const Reg one = code.integer(1);
    return code.add(value, lanes_.active ? code.min(step, code.sub(lanes_.active, one)) : step);
  }
  const Reg a = inLane(atom.a, lane);
  const Reg b = inLane(atom.b, lane);
  if (atom.kind == Atom::Kind::Div) return quotient(atom, a, b);
  return atom.kind == Atom::Kind::Min ? code.min(a, b) : code.max(a, b);
}

Reg Writer::inLane(const Expr& expr, int lane) {
  // Outer variables have lower ids. Adding them first leaves partial sums that loops can hoist.
  std::multimap<int, Reg> terms;
  for (const Monomial& term : expr.terms()) {
    Reg value = code.integer(term.coefficient);
    for (const auto& atom : term.factors) value = code.mul(value, atomInLane(*atom, lane));
    int newest = 0;
    Expr::sum({term}, 0).forEachAtom([&](const Atom& atom) { newest = std::max(newest, atom.id); });
    terms.emplace(newest, value);
  }
  Reg total = code.integer(0);
  for (const auto& [newest, value] : terms) total = code.add(total, value);
  return code.add(total, code.integer(expr.offset()));
}

bool Writer::isBound(const Expr& expr) const {
  bool bound = true;
  expr.forEachAtom([&](const Atom& atom) {
    bound &= atom.kind != Atom::Kind::Variable || bindings_.contains(atom.id);
  });
  return bound;
}

Reg Writer::scalar(const Expr& expr) { return inLane(expr, 0); }

std::optional<Expr> Writer::laneStride(const Expr& expr) const {
  if (lanes_.count == 1) return Expr(0);
  bool fromData = false;
  expr.forEachAtom([&](const Atom& atom) {
    fromData |= atom.kind == Atom::Kind::Variable && bindings_.at(atom.id).type.lanes > 1;
  });
  return fromData ? std::nullopt : expr.stride(lanes_.variable);
}

Reg Writer::vector(const Expr& expr) {
  if (const std::optional<Expr> stride = laneStride(expr)) {
    if (*stride == 0) return scalar(expr);
    return code.add(scalar(expr), code.mul(code.iota({DType::I64, lanes_.count}), scalar(*stride)));
  }
  Regs values;
  for (int lane = 0; lane < lanes_.count; ++lane) values.push_back(inLane(expr, lane));
  return code.pack(values);
}

Reg Writer::allNonNegative(const std::vector<Expr>& exprs) {
  Reg bits = code.integer(0);
  for (const Expr& expr : exprs) {
    if (!provablyLessEqual(0, expr)) bits = code.apply(ScalarOp::Or, {bits, scalar(expr)});
  }
  return code.apply(ScalarOp::LessEqual, {code.integer(0), bits});
}

Reg Writer::scratch(const Expr& elements, int64_t elementBytes) {
  const Reg pointer = code.offset(scratch_, scalar(launch_.scratchBytes), 1);
  launch_.scratchBytes = launch_.scratchBytes + roundUp(elements * elementBytes, kCacheLine);
  return pointer;
}

Reg Writer::advance(Reg pointer, const Expr& elements, DType dtype) {
  return code.offset(pointer, scalar(elements), byteSize(dtype));
}

void Writer::relocate(int buffer, Reg pointer, const Expr& first) {
  places_[buffer] = {pointer, first};
}

Reg Writer::address(const Storage& storage, const std::vector<Expr>& index) {
  const Place& place = places_.at(storage.buffer);
  return advance(place.pointer, storage.at(index) - place.first,
                 plan.buffers[storage.buffer].dtype);
}

Reg Writer::load(const Storage& storage, const std::vector<Expr>& index) {
  const DType dtype = plan.buffers[storage.buffer].dtype;
  const Place& place = places_.at(storage.buffer);
  const Expr offset = storage.at(index) - place.first;
  const std::optional<Expr> stride = laneStride(offset);
  const Reg first = advance(place.pointer, offset, dtype);
  if (stride == Expr(0)) return code.load({dtype}, first);
  if (stride == Expr(1)) {
    if (loadHooks_.contains(storage.buffer)) loadHooks_.at(storage.buffer)(offset);
    if (isAligned(storage.buffer, offset)) return code.loadAligned({dtype, lanes_.count}, first);
    return code.load({dtype, lanes_.count}, first, lanes_.mask);
  }
  Regs values;
  for (int lane = 0; lane < lanes_.count; ++lane) {
    const Reg pointer = stride && !lanes_.mask
                            ? advance(first, *stride * lane, dtype)
                            : code.offset(place.pointer, inLane(offset, lane), byteSize(dtype));
    values.push_back(code.load({dtype}, pointer));
  }
  return code.pack(values);
}

void Writer::store(const Storage& storage, const std::vector<Expr>& index, Reg value) {
  const DType dtype = plan.buffers[storage.buffer].dtype;
  const Place& place = places_.at(storage.buffer);
  const Expr offset = storage.at(index) - place.first;
  value = code.splat(value, lanes_.count);
  if (lanes_.count == 1 || laneStride(offset) == Expr(1)) {
    const Reg pointer = advance(place.pointer, offset, dtype);
    if (isAligned(storage.buffer, offset)) return code.storeAligned(value, pointer);
    const auto plainly = [&] { code.store(value, pointer, lanes_.mask); };
    const bool wholeLines = !lanes_.mask && lanes_.count * byteSize(dtype) % kCacheLine == 0;
    if (!wholeLines || !streams_.contains(storage.buffer)) return plainly();
    code.when(streams_.at(storage.buffer), [&] { code.stream(value, pointer); }, plainly);
    return;
  }
  for (int lane = 0; lane < lanes_.count; ++lane) {
    const Reg real =
        code.less(code.integer(lane), lanes_.active ? lanes_.active : code.integer(lanes_.count));
    code.when(real, [&] {
      const Reg pointer = code.offset(place.pointer, inLane(offset, lane), byteSize(dtype));
      code.store(code.extract(value, lane), pointer);
    });
  }
}

void Writer::require(Reg condition, const std::string& message) {
  Reg failed = code.apply(ScalarOp::Not, {condition});
  if (failed.type.lanes > 1) {
    if (lanes_.mask) failed = code.apply(ScalarOp::And, {failed, lanes_.mask});
    failed = code.reduce(ScalarOp::Max, failed);
  }
  code.when(failed, [&] {
    if (status_) return code.report(status_, environment.library.errorCode(message));
    const Reg error =
        code.offset(context(), code.integer(offsetof(ferrule_kernel_context, error)), 1);
    code.store(code.integer(environment.library.errorCode(message)), error);
  });
}

}  // namespace ferrule::kernel

#include "kernel/schedules/elements.h"

#include <algorithm>
#include <bit>

#include "kernel/math.h"
#include "kernel/plan/accesses.h"
#include "support/error.h"

namespace ferrule::kernel {

Reg Elements::get(Value value, const std::vector<Expr>& index) {
  if (anchor_ && value == writer_.kernel.anchor) return anchor_;
  const auto key = std::pair(value->id, index);
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  const Reg result = writer_.plan.isStored(value)
                         ? writer_.load(writer_.plan.storageOf(value), index)
                         : compute(value, index);
  known_.emplace(key, result);
  return result;
}

Reg Elements::compute(Value value, const std::vector<Expr>& index) {
  const std::vector<Value>& operands = value->operands;
  if (const auto* literal = value->as<prim::Constant>()) {
    return code_.constant(literal->value, {value->dtype()});
  }
  if (const auto* position = value->as<prim::Index>()) {
    return writer_.vector(atIndex({position->value}, index).front());
  }
  if (const auto* view = value->as<prim::View>())
    return get(operands[0], atIndex(view->index, index));
  if (const auto* check = value->as<prim::Check>()) {
    writer_.require(get(operands[1], index), check->message);
    return get(operands[0], index);
  }
  if (value->is<prim::Undefined>()) return code_.constant(0, {value->dtype()});
  if (value->is<prim::Map>()) return apply(*value, index);
  if (value->is<prim::Copy>()) return get(operands[0], index);
  if (value->is<prim::Gather>()) return get(operands[0], indirectIndex(value, index));
  FERRULE_CHECK(value->is<prim::Reduce>(), value->primitive, " has no element-wise form");
  return reduceElement(writer_, *value, index);
}

Reg Elements::apply(const Node& map, const std::vector<Expr>& index) {
  Regs operands;
  int lanes = 1;
  for (const Value operand : map.operands) {
    operands.push_back(get(operand, index));
    lanes = std::max(lanes, operands.back().type.lanes);
  }
  const ScalarOp op = map.as<prim::Map>()->op;
  if (op == ScalarOp::Cast) return code_.cast(operands[0], map.dtype());
  if (op == ScalarOp::Bitcast) return code_.bitcast(operands[0], map.dtype());
  for (Reg& operand : operands) operand = code_.splat(operand, lanes);
  return applyMath(code_, writer_.context(), op, operands);
}

std::vector<Expr> Elements::indirectIndex(Value access, const std::vector<Expr>& index) {
  const Value source = access->operands.front();
  auto indices = access->operands.end() - source->rank();
  std::vector<Expr> picked;
  for (const Expr& extent : source->sizes()) {
    const Value positions = *indices++;
    if (const std::optional<Expr> known = staticIndex(positions, index, extent)) {
      picked.push_back(*known);
      continue;
    }
    const Reg bounded = code_.min(get(positions, index), writer_.scalar(extent - 1));
    picked.push_back(writer_.bind(code_.max(bounded, code_.integer(0)), extent));
  }
  return picked;
}

Reg Elements::evaluate(const Stage& stage, const std::vector<Expr>& index) {
  const bool computed = stage.defines && stage.value != writer_.kernel.anchor;
  return computed ? compute(stage.value, index) : get(stage.value, index);
}

void Elements::write(const Stage& stage, const std::vector<Expr>& index) {
  writer_.store(stage.destination, index, evaluate(stage, index));
}

void Elements::finishAnchor(const std::vector<Expr>& index, Reg result) {
  anchor_ = result;
  write(writer_.kernel.stages.front(), atIndex(writer_.kernel.epilogueIndex, index));
}

void finishRow(Writer& writer, Reg sums, const Span& columns,
               const std::function<std::vector<Expr>(const Expr& column)>& index, Reg factor) {
  const DType dtype = writer.kernel.anchor->dtype();
  const int lanes = std::min(chooseLanes(writer, columns.extent, 2), panelLanes(dtype));
  writer.vectorLoop(columns, lanes, [&](const Expr& column) {
    const Reg place = writer.advance(sums, column - columns.begin, dtype);
    const Reg sum = writer.code.load({dtype, writer.lanes().count}, place);
    Elements(writer).finishAnchor(index(column), factor ? writer.code.mul(sum, factor) : sum);
  });
}

void prefetchRow(Writer& writer, const Span& columns,
                 const std::function<std::vector<Expr>(const Expr& column)>& index) {
  const Value anchor = writer.kernel.anchor;
  const Stage& stage = writer.kernel.stages.front();
  const int lanes = panelLanes(anchor->dtype());
  writer.loop(Span::whole(ceilDiv(columns.length, lanes)), [&](const Expr& line) {
    const Expr column = writer.let(columns.begin + line * lanes, columns.extent);
    const std::vector<Expr> element = atIndex(writer.kernel.epilogueIndex, index(column));
    writer.code.prefetch(writer.address(stage.destination, element), 1);
    if (stage.value == anchor) return;
    const Accesses accesses(writer.plan, writer.names, stage.value, element, stage.defines);
    for (const Accesses::Read& read : accesses.reads) {
      const bool large = product(read.value->sizes()).hint() >= product(anchor->sizes()).hint();
      if (read.value != anchor && large && writer.isBound(read.offset)) {
        writer.code.prefetch(writer.address(writer.plan.storageOf(read.value), read.index), 1);
      }
    }
  });
}

Reg allocateZeros(Writer& writer, DType dtype, int64_t length) {
  const int lanes = panelLanes(dtype);
  const Reg zeros = writer.scratch(length, byteSize(dtype));
  writer.loop(Span::whole(ceilDiv(length, lanes)), [&](const Expr& line) {
    writer.code.store(writer.code.constant(0, {dtype, lanes}),
                      writer.advance(zeros, line * lanes, dtype));
  });
  return zeros;
}

int chooseLanes(const Writer& writer, const Expr& extent, int vectors) {
  constexpr int kWidestGpuVector = 16;
  const Gpu* gpu = writer.gpu();
  const int native = gpu != nullptr ? gpu->lanes : writer.nativeLanes(DType::F32);
  if (gpu != nullptr) vectors = native == 1 ? 1 : std::min(vectors, kWidestGpuVector / native);
  const int64_t typical = extent.hint();
  if (!extent.constant())
    return typical >= int64_t{4} * native * vectors ? native * vectors : native;
  if (typical < native) return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(typical)));
  int lanes = native * vectors;
  while (lanes > native && typical % lanes != 0 && typical < int64_t{8} * lanes) lanes /= 2;
  return lanes;
}

}  // namespace ferrule::kernel

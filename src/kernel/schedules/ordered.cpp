// Kernels whose elements have to be visited in order: scatters and scans.
#include "graph/analysis.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kCostPerElement = 4;

/// Calls the body, perhaps on several threads, with the index of each row along the last axis.
void forEachRow(Writer& writer, const Shape& sizes, bool parallel,
                const std::function<void(std::vector<Expr>)>& body) {
  const Shape outer(sizes.begin(), sizes.end() - (sizes.empty() ? 0 : 1));
  const Expr work = parallel ? product(sizes) * kCostPerElement : 0;
  writer.parallel(product(outer), work, [&](const Expr& row) { body(unflatten(row, outer)); });
}

/// Whether the updates of one row go to different places, whatever the data.
bool rowHasNoRepeats(Value scatter) {
  const int last = scatter->operands[1]->rank() - 1;
  for (int axis = 0; axis < scatter->rank(); ++axis) {
    const std::optional<Expr> index = asIndex(scatter->operands[axis + 2]);
    if (index && index->stride(last) == Expr(1)) return true;
  }
  return false;
}

}  // namespace

void scheduleScatter(Writer& writer) {
  const Value scatter = writer.kernel.anchor;
  const prim::Scatter& how = *scatter->as<prim::Scatter>();
  const Stage& stage = writer.kernel.stages.front();
  const Shape& sizes = stage.value->sizes();
  const Expr length = sizes.empty() ? 1 : sizes.back();
  const int lanes = how.unique || rowHasNoRepeats(scatter) ? chooseLanes(writer, length, 1) : 1;
  forEachRow(writer, sizes, how.unique, [&](const std::vector<Expr>& row) {
    writer.vectorLoop(Span::whole(length), lanes, [&](const Expr& position) {
      std::vector<Expr> index = row;
      if (!sizes.empty()) index.push_back(position);
      Elements elements(writer);
      Reg value = elements.get(stage.value, index);
      const std::vector<Expr> target = elements.indirectIndex(scatter, index);
      if (how.combine) {
        value = writer.code.apply(*how.combine, {writer.load(stage.destination, target), value});
      }
      writer.store(stage.destination, target, value);
    });
  });
}

void scheduleScan(Writer& writer) {
  const Value scan = writer.kernel.anchor;
  const ScalarOp op = scan->as<prim::Scan>()->op;
  Builder& code = writer.code;
  // Eager carries a running F32 sum or product in F64.
  const DType wide = isFloat(scan->dtype()) ? DType::F64 : scan->dtype();
  forEachRow(writer, scan->sizes(), true, [&](const std::vector<Expr>& row) {
    const Reg start = code.constant(identity(op, wide), {wide});
    writer.loop(Span::whole(scan->size(-1)), {start}, [&](const Expr& position, const Regs& total) {
      std::vector<Expr> index = row;
      index.push_back(position);
      Elements elements(writer);
      const Reg next =
          code.apply(op, {total[0], code.cast(elements.get(scan->operands[0], index), wide)});
      elements.finishAnchor(index, code.cast(next, scan->dtype()));
      return Regs{next};
    });
  });
}

}  // namespace ferrule::kernel

// Scatters, scans and sorts. None uses atomics, so each gives the same result in every run.
#include <algorithm>

#include "graph/analysis.h"
#include "kernel/gpu/schedules.h"
#include "kernel/gpu/team.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel::gpu {
namespace {

/// Whether updates that differ along this axis go to different places, whatever the data.
bool keepsApart(Value scatter, int axis) {
  if (scatter->as<prim::Scatter>()->unique) return true;
  return std::ranges::any_of(axisRange(0, scatter->rank()), [&](int target) {
    const std::optional<Expr> index = asIndex(scatter->operands[target + 2]);
    return index && index->stride(axis) == Expr(1) &&
           !index->substitute({{axis, 0}}).hasVariables();
  });
}

/// Kahan's step, on a total and the amount by which rounding has made it too large.
Regs addCompensated(Builder& code, const Regs& total, Reg term) {
  const Reg corrected = code.sub(term, total[1]);
  const Reg next = code.add(total[0], corrected);
  const Reg excess = code.sub(code.sub(next, total[0]), corrected);
  const Reg zero = code.constant(0, term.type);
  const Reg isFinite = code.equal(code.sub(excess, excess), zero);
  return {next, code.select(isFinite, excess, zero)};
}

/// A team for each row along the anchor's last axis.
struct Rows {
  Rows(Writer& writer, int64_t breadth)
      : outer(writer.kernel.anchor->sizes().begin(), writer.kernel.anchor->sizes().end() - 1),
        team(writer, product(outer), Team::sizeFor(writer, breadth)) {}

  std::vector<Expr> at(const Expr& position) const {
    std::vector<Expr> index = unflatten(team.task(), outer);
    index.push_back(position);
    return index;
  }

  Shape outer;
  Team team;
};

}  // namespace

void scheduleScatter(Writer& writer) {
  const Value scatter = writer.kernel.anchor;
  const Stage& stage = writer.kernel.stages.front();
  const std::vector<Expr> variables = writer.names.fresh(stage.value->sizes());
  std::vector<Expr> parallel;
  std::vector<Expr> serial;
  for (int axis = 0; axis < stage.value->rank(); ++axis) {
    if (variables[axis].constant()) continue;
    (keepsApart(scatter, axis) ? parallel : serial).push_back(variables[axis]);
  }
  const Expr task = writer.task(product(extentsOf(parallel)));
  const auto update = [&](const std::vector<Expr>& index, const Regs&) {
    Elements elements(writer);
    Reg value = elements.get(stage.value, index);
    const std::vector<Expr> target = elements.indirectIndex(scatter, index);
    if (const auto combine = scatter->as<prim::Scatter>()->combine) {
      value = writer.code.apply(*combine, {writer.load(stage.destination, target), value});
    }
    writer.store(stage.destination, target, value);
    return Regs{};
  };
  writer.nest(serial, atStep(variables, parallel, task), {}, update);
}

// Each member takes one part of the row. It goes through it twice: for its total, and then from the
// total of the parts before it.
void scheduleScan(Writer& writer) {
  constexpr int64_t kShortestPart = 8;
  const Value scan = writer.kernel.anchor;
  const ScalarOp op = scan->as<prim::Scan>()->op;
  const DType wide = scan->dtype() == DType::F32 ? writer.wideFloat() : scan->dtype();
  Builder& code = writer.code;
  // A part's product could overflow where the running product does not.
  const bool splits = op != ScalarOp::Mul || !isFloat(wide);
  Rows rows(writer, splits ? generousHint(scan->size(-1), 256) / kShortestPart : 1);
  const Span part = writer.part(rows.team.member(), rows.team.size(), scan->size(-1));
  const bool compensates = op == ScalarOp::Add && wide == DType::F32;
  const auto run = [&](Reg start, bool writes) {
    const Regs initial = compensates ? Regs{start, code.constant(0, {wide})} : Regs{start};
    return writer.loop(part, initial, [&](const Expr& position, const Regs& total) {
      Elements elements(writer);
      const Reg term = code.cast(elements.get(scan->operands[0], rows.at(position)), wide);
      Regs next =
          compensates ? addCompensated(code, total, term) : Regs{code.apply(op, {total[0], term})};
      if (writes) elements.finishAnchor(rows.at(position), code.cast(next[0], scan->dtype()));
      return next;
    })[0];
  };
  const Reg none = code.constant(identity(op, wide), {wide});
  run(rows.team.size() > 1 ? rows.team.foldEarlier(op, run(none, false)) : none, true);
}

// A merge sort in which each element finds its own place, by bisecting the neighbouring run.
void scheduleSort(Writer& writer) {
  const Value sort = writer.kernel.anchor;
  const DType dtype = sort->operands[0]->dtype();
  const bool descending = sort->as<prim::Sort>()->descending;
  const Expr& length = sort->size(-1);
  Builder& code = writer.code;
  Rows rows(writer, generousHint(length, 256));
  const Reg keys = writer.scratch(length, byteSize(dtype));
  const Regs start = {code.integer(1), writer.scratch(length, byteSize(DType::I64)),
                      writer.scratch(length, byteSize(DType::I64))};
  const auto slot = [&](Reg list, Reg i) { return code.offset(list, i, byteSize(DType::I64)); };
  rows.team.share(length, [&](const Expr& i) {
    code.store(Elements(writer).get(sort->operands[0], rows.at(i)), writer.advance(keys, i, dtype));
    code.store(writer.scalar(i), slot(start[1], writer.scalar(i)));
  });
  rows.team.meet();

  const Reg end = writer.scalar(length);
  const auto move = [&](Reg width, Reg from, Reg to, Reg i) {
    const auto keyAt = [&](Reg place) {
      const Reg position = code.load(Type{}, slot(from, place));
      return code.load({dtype}, code.offset(keys, position, byteSize(dtype)));
    };
    const Reg own = code.apply(ScalarOp::And, {i, code.sub(code.integer(0), width)});
    const Reg other = code.apply(ScalarOp::Xor, {own, width});
    const Reg isLeft = code.less(own, other);
    const Reg key = keyAt(i);
    const Reg first = code.min(other, end);
    const Reg after = code.search(first, code.min(code.add(other, width), end), [&](Reg place) {
      const Reg rival = keyAt(place);
      const Reg yields = code.apply(ScalarOp::Not, {precedes(code, rival, key, descending)});
      return code.select(isLeft, yields, precedes(code, key, rival, descending));
    });
    const Reg ahead = code.add(code.sub(i, own), code.sub(after, first));
    code.store(code.load(Type{}, slot(from, i)), slot(to, code.add(code.min(own, other), ahead)));
  };
  const auto isOpen = [&](const Regs& state) { return code.less(state[0], end); };
  const Reg sorted = code.loopWhile(start, isOpen, [&](const Regs& state) {
    rows.team.share(length,
                    [&](const Expr& i) { move(state[0], state[1], state[2], writer.scalar(i)); });
    rows.team.meet();
    return Regs{code.add(state[0], state[0]), state[2], state[1]};
  })[1];
  rows.team.share(length, [&](const Expr& i) {
    Elements(writer).finishAnchor(rows.at(i), code.load(Type{}, slot(sorted, writer.scalar(i))));
  });
}

}  // namespace ferrule::kernel::gpu

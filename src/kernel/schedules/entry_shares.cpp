#include "kernel/schedules/entry_shares.h"

#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

/// Starting and finishing a row costs about as much as this many entries.
constexpr int64_t kRowWeight = 4;

/// At least the number of bits in `count`, read off its exponent as a double.
Reg bitWidth(Builder& code, Reg count) {
  const Reg bits = code.bitcast(code.cast(count, DType::F64), DType::I64);
  return code.sub(code.apply(ScalarOp::ShiftRight, {bits, code.integer(52)}), code.integer(1022));
}

/// The last row before which the weight is at most `target`. Even among positions that do not
/// rise, a greater target never gives an earlier row.
Reg searchRow(Writer& writer, Value positions, Reg target) {
  Builder& code = writer.code;
  const Reg rows = writer.scalar(positions->size(0) - 1);
  const Reg steps = bitWidth(code, rows);
  const Reg one = code.integer(1);
  const auto halve = [&](Reg step, const Regs& low) {
    const Reg stride = code.apply(ScalarOp::ShiftLeft, {one, code.sub(code.sub(steps, one), step)});
    const Reg probe = code.min(code.add(low[0], stride), rows);
    const Reg weight =
        code.add(indexAt(writer, positions, probe), code.mul(probe, code.integer(kRowWeight)));
    return Regs{code.select(code.less(target, weight), low[0], probe)};
  };
  return code.loop(code.integer(0), steps, one, {code.integer(0)}, halve).front();
}

}  // namespace

Reg indexAt(Writer& writer, Value vector, Reg index) {
  const Reg element = Elements(writer).get(vector, {writer.bind(index, vector->size(0))});
  return writer.code.cast(element, DType::I64);
}

Range shareRows(Writer& writer, Value positions, const Expr& entries, const Expr& workPerEntry) {
  Builder& code = writer.code;
  const Expr rows = positions->size(0) - 1;
  const Expr weight = entries + rows * kRowWeight;
  const Expr tasks = min(max(rows, 1), writer.tasksFor(weight * workPerEntry));
  const Expr task = writer.task(tasks);
  const auto boundary = [&](const Expr& number, const Expr& edge, const Expr& rowAtEdge) {
    const auto search = [&] {
      const Reg target = code.div(writer.scalar(number * weight), writer.scalar(tasks));
      return Regs{searchRow(writer, positions, target)};
    };
    const Reg atEdge = code.equal(writer.scalar(number), writer.scalar(edge));
    return code.choose(atEdge, [&] { return Regs{writer.scalar(rowAtEdge)}; }, search).front();
  };
  return {boundary(task, 0, 0), boundary(task + 1, tasks, rows)};
}

}  // namespace ferrule::kernel

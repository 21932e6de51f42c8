#include "kernel/schedules/entry_shares.h"

#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

/// Starting and finishing a row costs about as much as this many entries.
constexpr int64_t kRowWeight = 4;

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
      // Even among positions that do not rise, a greater target never gives an earlier row.
      return Regs{code.search(code.integer(0), writer.scalar(rows), [&](Reg row) {
        const Reg ahead = code.mul(row, code.integer(kRowWeight));
        return code.less(target, code.add(indexAt(writer, positions, row), ahead));
      })};
    };
    const Reg atEdge = code.equal(writer.scalar(number), writer.scalar(edge));
    return code.choose(atEdge, [&] { return Regs{writer.scalar(rowAtEdge)}; }, search).front();
  };
  return {boundary(task, 0, 0), boundary(task + 1, tasks, rows)};
}

}  // namespace ferrule::kernel

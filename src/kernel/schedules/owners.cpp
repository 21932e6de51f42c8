// The row of each entry. A row is written in whole runs, whose excess the next rows overwrite, so
// that its length rarely decides a branch.
#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_batches.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {

void scheduleOwners(Writer& writer) {
  constexpr int kRun = 32;
  Builder& code = writer.code;
  const Node& node = *writer.kernel.anchor;
  const CompressedRows matrix{node.operands[0], node.size(0), node.as<prim::Owners>()->name};
  const auto fill = [&](Reg row, Range entries, int count) {
    code.loop(entries.begin, entries.end, code.integer(count), [&](Reg first) {
      writer.onVector(writer.bind(first, matrix.entries), matrix.entries, count,
                      [&](const Expr& entry) { Elements(writer).finishAnchor({entry}, row); });
    });
  };
  forEachBatch(writer, matrix, 2, [&](const Batch& batch) {
    forEachRow(writer, matrix, batch, {}, [&](Reg row, Range entries, const Regs&) {
      const Reg room = code.less(code.add(entries.end, code.integer(kRun - 2)), batch.entries.end);
      code.when(room, [&] { fill(row, entries, kRun); }, [&] { fill(row, entries, 1); });
      return Regs{};
    });
  });
}

}  // namespace ferrule::kernel

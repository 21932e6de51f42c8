// Walks a task's rows of a compressed matrix in batches. Each batch is validated first, with
// vectors, which also brings it into the cache; the loops within it then need no checks.
#pragma once

#include <string>

#include "kernel/schedules/entry_shares.h"

namespace ferrule::kernel {

struct CompressedRows {
  Value positions;
  Expr entries;
  std::string name;
  Value coordinates = nullptr;  ///< null if they are not read
  Expr columns = 0;

  Expr rows() const { return positions->size(0) - 1; }
  /// The typical number of entries in a row.
  double meanLength() const;
  /// The most rows in a batch.
  int64_t batchRows() const;
  /// An entry's coordinate, as an index.
  Expr columnOf(Writer& writer, Reg entry) const {
    return writer.bind(indexAt(writer, coordinates, entry), columns);
  }
};

struct Batch {
  Range rows;
  Range entries;
};

/// Sets the tasks, and runs the body on each batch until one is malformed, which fails the call.
void forEachBatch(Writer& writer, const CompressedRows& matrix, const Expr& workPerEntry,
                  const std::function<void(const Batch&)>& body);

/// Runs the step on each row of the batch, with that row's entries.
Regs forEachRow(Writer& writer, const CompressedRows& matrix, const Batch& batch,
                const Regs& initial, const std::function<Regs(Reg, Range, const Regs&)>& step);

/// Covers the range with runs of `count` positions, the last of which may overlap the one before.
/// A shorter range is covered with runs of 1.
Regs inRuns(Builder& code, Range range, int count, const Regs& initial,
            const std::function<Regs(Reg first, int count, const Regs&)>& step);

/// The bitwise or, over the range, of what `bits` gives for each run: a vector of the dtype.
Reg orOfRuns(Writer& writer, Range range, DType dtype, int count,
             const std::function<Reg(Reg first, int count)>& bits);

/// The vector of the elements of `value` whose first index is `first` or follows it. The other
/// indices are 0.
Reg readRun(Writer& writer, Value value, Reg first, int count);

}  // namespace ferrule::kernel

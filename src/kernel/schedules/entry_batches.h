// Walks a task's rows of a compressed matrix in batches. Each batch is validated first, with
// vectors, which also brings it into the cache; the loops within it then need no checks.
#pragma once

#include <string>

#include "kernel/schedules/entry_shares.h"

namespace ferrule::kernel {

/// The most rows in a batch.
constexpr int64_t kBatchRows = 64;

struct CompressedRows {
  Value positions;
  Expr entries;
  std::string name;
  Value coordinates = nullptr;  ///< null if they are not read
  Expr columns = 0;

  Expr rows() const { return positions->size(0) - 1; }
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

/// Runs the step on runs of `count` positions, a power of two, and then on each position that is
/// left.
Regs inRuns(Builder& code, Range range, int count, const Regs& initial,
            const std::function<Regs(Reg first, int count, const Regs&)>& step);

/// The vector of the elements of `value` whose first index is `first` or follows it. The other
/// indices are 0.
Reg readRun(Writer& writer, Value value, Reg first, int count);

/// Where a dense operand's element lies. An operand without elements is nowhere, and never read.
Reg addressOf(Writer& writer, Value dense, const std::vector<Expr>& index);

/// Asks for the part of `dense` that an entry some way after `entry` names: `length` elements from
/// each of `starts`, whose first indices are ignored.
void prefetchAhead(Writer& writer, const CompressedRows& matrix, Reg entry, Value dense,
                   const std::vector<std::vector<Expr>>& starts, int64_t length);

}  // namespace ferrule::kernel

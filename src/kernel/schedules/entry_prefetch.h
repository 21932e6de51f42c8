// Sparse products wait for memory more than they compute. These ask for it early.
#pragma once

#include "kernel/schedules/entry_batches.h"

namespace ferrule::kernel {

/// Where a dense operand's element lies. An operand without elements is nowhere, and never read.
Reg addressOf(Writer& writer, Value dense, const std::vector<Expr>& index);

/// Asks for what `readRun` will read about a batch after the run from `first`.
void prefetchRun(Writer& writer, Value value, Reg first, int count);

/// Asks for the rows of a dense operand that later entries name, unless the batch's coordinates lie
/// so close together that those rows are probably in the cache.
class Lookahead {
 public:
  Lookahead(Writer& writer, const CompressedRows& matrix, const Batch& batch, Value dense);

  /// `length` elements from each of `starts`, whose first indices are ignored.
  void prefetch(Reg entry, const std::vector<std::vector<Expr>>& starts, int64_t length) const;

 private:
  Writer& writer_;
  const CompressedRows& matrix_;
  Value dense_;
  int64_t linesAhead_ = 0;
  Reg scattered_;
};

}  // namespace ferrule::kernel

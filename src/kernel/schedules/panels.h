// Packs a block of a matrix into panels while the kernel runs, for operands that change between
// calls.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// A matrix inside a tensor.
struct Matrix {
  Value value;
  std::vector<Expr> batch;  ///< the index along all but the tensor's last two axes
  bool transposed = false;  ///< the tensor's last axis is the depth, not the columns
};

/// This task's memory for a block of at most `depth` by `columns`.
class Panels {
 public:
  Panels(Writer& writer, DType dtype, const Expr& depth, const Expr& columns);

  /// Both spans begin at a multiple of `panelLanes`.
  void pack(const Matrix& matrix, const Span& depth, const Span& columns);

  Reg memory() const { return memory_; }
  const Expr& stride() const { return stride_; }

 private:
  Reg place(const Expr& depth, const Expr& column);
  int contiguousRun(const Expr& offset, const Expr& column);
  void copyVector(const Matrix& matrix, const Expr& depth, const Expr& column, Reg to);
  void packByRuns(const Matrix& matrix, const Span& depth, const Span& columns, int run);
  void packByPanels(const Matrix& matrix, const Span& depth, const Span& columns);
  void packByRows(const Matrix& matrix, const Span& depth, const Span& columns);
  void packByColumns(const Matrix& matrix, const Span& depth, const Span& columns);

  Writer& writer_;
  DType dtype_;
  int lanes_;
  Expr stride_;
  Reg memory_;
};

/// Turns a square of as many vectors as each has lanes.
Regs transpose(Builder& code, Regs rows);

}  // namespace ferrule::kernel

// Computes one element of a value, in each lane, from the stored values that it depends on. This is
// where fusion happens: every schedule reads its operands and writes its results through it.
#pragma once

#include <map>
#include <vector>

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// Remembers what it has computed, so one object serves one loop body.
class Elements {
 public:
  explicit Elements(Writer& writer) : writer_(writer), code_(writer.code) {}

  /// Loads the value if it is stored. The result is a scalar if it is the same in all lanes.
  Reg get(Value value, const std::vector<Expr>& index);
  /// The position that element `index` of a Gather or Scatter addresses in its first operand.
  std::vector<Expr> indirectIndex(Value access, const std::vector<Expr>& index);

  /// One element of a stage, unwritten.
  Reg evaluate(const Stage& stage, const std::vector<Expr>& index);
  /// Writes one element of a stage.
  void write(const Stage& stage, const std::vector<Expr>& index);
  /// Runs the kernel's epilogue on element `index` of its anchor, which is `result`.
  void finishAnchor(const std::vector<Expr>& index, Reg result);

 private:
  Reg compute(Value value, const std::vector<Expr>& index);
  Reg apply(const Node& map, const std::vector<Expr>& index);

  Writer& writer_;
  Builder& code_;
  Reg anchor_;
  std::map<std::pair<int, std::vector<Expr>>, Reg> known_;
};

/// The widest vector, of at most `vectors` native ones, that suits a loop of this extent.
int chooseLanes(const Writer& writer, const Expr& extent, int vectors);

/// Runs the epilogue over a span of one row of the anchor, whose values are in memory from `sums`
/// on. The span is made of whole panels, or ends with the row. They are multiplied by `factor`, if
/// set.
void finishRow(Writer& writer, Reg sums, const Span& columns,
               const std::function<std::vector<Expr>(const Expr& column)>& index, Reg factor = {});

/// Asks for the memory that `finishRow` will write, and for what it will read that is as large.
void prefetchRow(Writer& writer, const Span& columns,
                 const std::function<std::vector<Expr>(const Expr& column)>& index);

/// This task's run of at least `length` zeros.
Reg allocateZeros(Writer& writer, DType dtype, int64_t length);

/// One element of a Reduce. Unless the lanes are taken, they run along the folded axes.
Reg reduceElement(Writer& writer, const Node& node, const std::vector<Expr>& index);

}  // namespace ferrule::kernel

// What computing one element of a value reads, found by following its operands down to memory.
#pragma once

#include <set>
#include <vector>

#include "kernel/plan/domain.h"
#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// The index of a Gather or Scatter along one axis, if it does not depend on data.
std::optional<Expr> staticIndex(Value indices, const std::vector<Expr>& index, const Expr& extent);

class Accesses {
 public:
  struct Read {
    Value value;
    std::vector<Expr> index;
    Expr offset;
  };

  /// With `defines`, the value is computed even though it is stored. The axes that a reduction
  /// folds, and indices that come from data, are fresh variables.
  Accesses(const Plan& plan, Variables& names, Value value, const std::vector<Expr>& index,
           bool defines);

  /// The offset that covers the most elements, and so should set the order of the loops.
  Expr mainOffset() const;
  /// `first`, the offsets of all reads, and the positions that are used as values.
  std::vector<Expr> offsets(const Expr& first) const;

  bool reduces() const { return !folded_.empty(); }
  /// Whether the main read is densest along an axis that is folded away.
  bool reducesAlongMemory() const;
  /// Typically, the terms of the longest reduction; 1 if there is none.
  int64_t terms() const { return terms_; }
  /// Roughly, the operations per element.
  Expr cost() const { return cost_; }

  std::vector<Read> reads;

 private:
  void visit(Value value, const std::vector<Expr>& index, const Expr& repeats, bool defines);

  const Plan& plan_;
  Variables& names_;
  std::vector<Expr> positions_;
  std::vector<Expr> folded_;
  Expr cost_ = 1;
  int64_t terms_ = 1;
  std::set<std::pair<int, std::vector<Expr>>> seen_;
};

}  // namespace ferrule::kernel

// A stage seen as a number of rows: equal, consecutive pieces of its destination.
#pragma once

#include <optional>
#include <vector>

#include "kernel/plan/domain.h"
#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// The elements of one row.
struct Row {
  std::vector<Expr> variables;
  std::vector<Expr> index;
  Expr size;
};

/// The counts of rows that the stage's outer axes give, largest first.
Shape rowCounts(const Stage& stage);

/// Row number `row` of `rows`, if that is one of the stage's counts and its destination is dense.
std::optional<Row> rowOf(const Stage& stage, const Expr& row, const Expr& rows, Variables& names);

}  // namespace ferrule::kernel

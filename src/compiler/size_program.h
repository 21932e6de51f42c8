// Turns expressions into the straight-line program that the runtime computes sizes with.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "graph/expr.h"
#include "runtime/program.h"

namespace ferrule {

class SizeProgram {
 public:
  using Kind = runtime::SizeOp::Kind;

  explicit SizeProgram(std::vector<runtime::SizeOp>& ops) : ops_(ops) {}

  runtime::SizeRef of(const Expr& expr);
  std::vector<runtime::SizeRef> of(const Shape& exprs);
  /// Appends the instruction unless an equal one exists.
  runtime::SizeRef emit(Kind kind, int64_t a, int64_t b = 0);

 private:
  runtime::SizeRef of(const Atom& atom);

  std::vector<runtime::SizeOp>& ops_;
  std::map<std::tuple<Kind, int64_t, int64_t>, runtime::SizeRef> known_;
};

}  // namespace ferrule

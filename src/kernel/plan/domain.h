// Loop nests as sets of index variables, and the rewrites that make their addresses simple.
#pragma once

#include <vector>

#include "graph/expr.h"

namespace ferrule::kernel {

/// Hands out variables that differ from each other and from every axis variable.
class Variables {
 public:
  Expr fresh(const Expr& extent) { return Expr::variable(next_++, extent); }
  std::vector<Expr> fresh(const Shape& extents);

 private:
  int next_ = 1000;
};

int idOf(const Expr& variable);
const Expr& extentOf(const Expr& variable);
/// The expressions with `value` in place of the variable.
std::vector<Expr> with(std::vector<Expr> exprs, const Expr& variable, const Expr& value);

/// The expressions at step number `step` of the nested loops over these variables.
std::vector<Expr> atStep(std::vector<Expr> exprs, const std::vector<Expr>& loops, const Expr& step);
Shape extentsOf(const std::vector<Expr>& variables);

/// By how much the offset typically changes when the variable grows by one, without the sign.
int64_t typicalStep(const Expr& offset, const Expr& variable);

/// The positions of `variables`, from the one along which `guide` moves most to the one along
/// which it moves least. Those along which it does not move keep their places.
std::vector<int> orderByStep(const std::vector<Expr>& variables, const Expr& guide);

/// Visits each element of a tensor once.
struct Domain {
  /// `index` may hold outer variables and constants besides the domain's own `variables`.
  Domain(const std::vector<Expr>& variables, std::vector<Expr> index, std::vector<Expr> offsets);

  /// Splits each variable that an offset divides, so that the division goes away.
  void splitDivisions(Variables& names);
  /// Also orders the loops by the first offset, and joins neighbours that every offset treats as
  /// one.
  void simplify(Variables& names);

  std::vector<Expr> loops;    ///< outermost first; none has extent 1
  std::vector<Expr> index;    ///< the element
  std::vector<Expr> offsets;  ///< what the loop body addresses or counts with

 private:
  void replace(const std::map<int, Expr>& values);
  bool splitOne(Variables& names);
  bool joinable(const Expr& outer, const Expr& inner) const;
};

}  // namespace ferrule::kernel

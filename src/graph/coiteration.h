// The general sparse path: lists the points at which sparse tensors have entries, so that gathers
// and scatters can do the rest.
//
// The operands of a `prim::Coiterate` are each tensor's positions and coordinates in turn. The
// outermost loop is cut into `pieceCount` pieces, and the result is one of these:
//
// - With `counts`, I64 [pieces]: the number of visits in each piece.
// - Otherwise I64 [loops + tensors, visits]: the coordinates and then the entries of each visit.
//   One more operand holds the running sum of the counts.
// - For a single tensor, whose visits are its entries, I64 [dense levels, entries].
#pragma once

#include <functional>
#include <vector>

#include "graph/builder.h"

namespace ferrule {

struct Walked {
  /// Any dense levels, one compressed level, and any singleton levels, without blocks. The `axis`
  /// of a level is its loop, and rises from level to level.
  Layout layout;
  Value positions;                 ///< I32 or I64 [product of the dense levels' extents + 1]
  std::vector<Value> coordinates;  ///< I32 or I64 [entries], for each level that is not dense
};

struct Visits {
  Expr count;
  std::vector<Value> coordinates;  ///< I64 [count], by loop
  /// I64 [count], by tensor: the number of its entry, or -1 if it has none there.
  std::vector<Value> entries;
};

/// Visits, in the order of the loops, each point at which all the tensors have an entry. With
/// `unites` any of them will do, and each must have every loop. A single tensor is visited in the
/// order of its storage; several must be ordered. Malformed arrays give meaningless visits, but
/// are never overrun. `measure`, if given, turns the number of visits into a size.
Visits coiterate(GraphBuilder& builder, const std::vector<Walked>& tensors, const Shape& extents,
                 bool unites, const std::function<Expr(Value)>& measure = {});

/// The tensors that a Coiterate walks.
std::vector<Walked> walkedBy(const Node& node);

/// The number of dense levels ahead of the compressed one.
int leadingDenseLevels(const Layout& layout);

/// Depends only on sizes, and is at least 1.
Expr pieceCount(const std::vector<Walked>& tensors, const Shape& extents);

}  // namespace ferrule

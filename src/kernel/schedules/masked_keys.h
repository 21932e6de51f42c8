// Finds the keys that attention may skip, since its mask hides them from a whole strip of queries.
//
// A hidden key still spreads a NaN or an infinity in PyTorch, so keys are skipped only where the
// queries, keys and values are small enough that every product is finite.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// For one block of keys of one head. The kernel's anchor is an Attention with a mask.
class MaskedKeys {
 public:
  MaskedKeys(Writer& writer, std::vector<Expr> head, Span keys);

  /// How many of the block's first keys these rows must look at.
  Reg needed(const Span& rows);

 private:
  std::vector<Expr> at(const Expr& row, const Expr& column) const;
  Reg hidesGroup(const Span& rows, const Expr& group);
  Reg isTame(int operand, const Span& rows);
  Reg blockIsTame();

  Writer& writer_;
  Builder& code_;
  Value node_;
  std::vector<Expr> head_;
  Span keys_;
  int lanes_;    ///< the keys of a group
  Reg verdict_;  ///< memory for `blockIsTame`, which holds -1 until that is known
};

}  // namespace ferrule::kernel

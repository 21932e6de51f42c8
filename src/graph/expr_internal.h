// What the files that implement Expr share.
#pragma once

#include "graph/expr.h"
#include "support/error.h"

namespace ferrule {

class SizeOverflow : public InvalidInput {
 public:
  SizeOverflow() : InvalidInput("a size is too large for 64 bits, or too intricate") {}
};

inline bool isLeaf(const Atom& atom) {
  return atom.kind == Atom::Kind::Symbol || atom.kind == Atom::Kind::Variable;
}

std::strong_ordering compare(const Atom& a, const Atom& b);
/// Rounds down; 0 if `b` is 0.
int64_t floorQuotient(int64_t a, int64_t b);
/// The terms, then the offset as a term without factors unless it is 0.
std::vector<Monomial> termsWithOffset(const Expr& expr);

}  // namespace ferrule

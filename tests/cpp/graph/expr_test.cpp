#include "graph/expr.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "support/error.h"

namespace ferrule {
namespace {

Expr batch() { return Expr::symbol(0, 1, Expr::kUnbounded, 2); }
Expr length() { return Expr::symbol(1, 2, 512, 16); }

TEST(Expr, EqualPolynomialsAreEqual) {
  EXPECT_EQ((batch() + 1) * (batch() - 1), batch() * batch() - 1);
  EXPECT_EQ(batch() * length() - length() * batch(), 0);
  EXPECT_EQ(concat(3 - length() * 2 * batch()), "-2*s0*s1 + 3");
}

TEST(Expr, AReshapeCancelsAgainstDenseStrides) {
  const Shape sizes = {batch(), length() - 1, 12, 64};
  const Expr flat = Expr::variable(0, product(sizes));
  EXPECT_EQ(dot(unflatten(flat, sizes), denseStrides(sizes)), flat);
  const std::vector<Expr> index = axisVariables(sizes);
  EXPECT_EQ(unflatten(dot(index, denseStrides(sizes)), sizes), index);
}

TEST(Expr, DivisionUsesRanges) {
  const Expr head = Expr::variable(0, 12);
  const Expr lane = Expr::variable(1, 64);
  EXPECT_EQ(floorDiv(head * 64 + lane, 128), floorDiv(head, 2));
  EXPECT_EQ(floorDiv(floorDiv(lane, 4), 2), floorDiv(lane, 8));
  EXPECT_EQ(mod(head * 64 + lane, 64), lane);
  EXPECT_EQ(floorDiv(-7, 2), -4);
}

TEST(Expr, ProvesWhatHoldsAndNothingElse) {
  const Expr row = Expr::variable(0, batch() * length());
  EXPECT_TRUE(provablyLessEqual(mod(row, length()) + 1, length()));
  EXPECT_TRUE(provablyLessEqual(floorDiv(row, length()) + 1, batch()));
  EXPECT_TRUE(provablyLessEqual(length(), 512));
  EXPECT_FALSE(provablyLessEqual(length(), 511));
  EXPECT_FALSE(provablyLessEqual(batch(), length()));
  EXPECT_EQ(min(batch(), Expr::kUnbounded), batch());
}

TEST(Expr, OverflowIsAnError) {
  EXPECT_THROW(Expr(int64_t{1} << 40) * (int64_t{1} << 40), InvalidInput);
}

/// An expression beside its plain values at a number of points.
struct Sampled {
  static constexpr int kPoints = 40;
  Expr expr;
  std::array<int64_t, kPoints> values{};
};

class RandomExprs {
 public:
  explicit RandomExprs(unsigned seed) : random_(seed) {
    leaves_[0].expr = Expr::symbol(0, 1, 9, 3);
    leaves_[1].expr = Expr::variable(1, leaves_[0].expr * 2);
    leaves_[2].expr = Expr::variable(2, 6);
    for (int i = 0; i < Sampled::kPoints; ++i) {
      leaves_[0].values.at(i) = pick(1, 9);
      leaves_[1].values.at(i) = pick(0, 2 * leaves_[0].values.at(i) - 1);
      leaves_[2].values.at(i) = pick(0, 5);
    }
  }

  Sampled make(int depth) {
    if (depth == 0) return pick(0, 3) == 0 ? literal(pick(-6, 12)) : leaves_.at(pick(0, 2));
    const int64_t kind = pick(0, 6);
    const Sampled a = make(depth - 1);
    const Sampled b = kind < 2 ? divisor() : make(static_cast<int>(pick(0, depth - 1)));
    Sampled result{std::array{floorDiv, mod, +[](const Expr& x, const Expr& y) { return x + y; },
                              +[](const Expr& x, const Expr& y) { return x - y; },
                              +[](const Expr& x, const Expr& y) { return x * y; }, min, max}
                       .at(kind)(a.expr, b.expr)};
    for (int i = 0; i < Sampled::kPoints; ++i) {
      const int64_t x = a.values.at(i);
      const int64_t y = b.values.at(i);
      const int64_t rest = kind < 2 ? (x % y + y) % y : 0;
      result.values.at(i) = std::array{kind < 2 ? (x - rest) / y : 0,
                                       rest,
                                       x + y,
                                       x - y,
                                       x * y,
                                       std::min(x, y),
                                       std::max(x, y)}
                                .at(kind);
    }
    return result;
  }

  int64_t evaluate(const Expr& expr, int point) const {
    return expr.evaluate([&](const Atom& atom) { return leaves_.at(atom.id).values.at(point); });
  }

 private:
  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  static Sampled literal(int64_t value) {
    Sampled result{value};
    result.values.fill(value);
    return result;
  }

  Sampled divisor() {
    const int64_t scale = pick(0, 2);
    const int64_t shift = pick(scale == 0 ? 1 : 0, scale == 0 ? 12 : 2);
    Sampled result{leaves_[0].expr * scale + shift, leaves_[0].values};
    for (int64_t& value : result.values) value = value * scale + shift;
    return result;
  }

  std::mt19937 random_;
  std::array<Sampled, 3> leaves_;
};

TEST(Expr, SimplificationAndProofsAgreeWithPlainArithmetic) {
  int proved = 0;
  for (unsigned seed = 0; seed < 4000; ++seed) {
    RandomExprs exprs(seed);
    const Sampled a = exprs.make(3);
    const Sampled b = exprs.make(2);
    const bool ordered = provablyLessEqual(a.expr, b.expr);
    proved += ordered ? 1 : 0;
    for (int point = 0; point < Sampled::kPoints; ++point) {
      ASSERT_EQ(exprs.evaluate(a.expr, point), a.values.at(point)) << a.expr << ", seed " << seed;
      ASSERT_TRUE(!ordered || a.values.at(point) <= b.values.at(point))
          << a.expr << " <= " << b.expr;
    }
  }
  EXPECT_GT(proved, 400);
}

}  // namespace
}  // namespace ferrule

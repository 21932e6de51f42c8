// Polynomials for smooth functions, fitted at import to the function's definition. The degree
// follows the dtype, so F32 pays for no more digits than it keeps.
#pragma once

#include <functional>
#include <limits>
#include <numbers>
#include <vector>

#include "ops/table.h"

namespace ferrule::ops {

/// Wider than F64, so that the errors of a definition and of its fit do not show.
using Precise = long double;

inline constexpr double kPi = std::numbers::pi;
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// `coefficients[0] + coefficients[1] * x + ...`
Tensor polynomial(const Tensor& x, const std::vector<Precise>& coefficients);

/// `function(x)` for `x` from `low` to `high`, within a few roundings of the function's largest
/// value there. The function is never called at the ends.
Tensor approximate(const Tensor& x, double low, double high,
                   const std::function<Precise(Precise)>& function);

/// A function of the argument `self`, or `x` as some operators call it.
Lowering ofOneOperand(std::function<Tensor(const Tensor&)> function);

// The families that `addSpecialFunctions` is made of.
void addBesselFunctions(OperatorTable& table);
void addErrorFunctions(OperatorTable& table);
void addGammaFunctions(OperatorTable& table);
void addOrthogonalPolynomials(OperatorTable& table);

}  // namespace ferrule::ops

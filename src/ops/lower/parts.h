// The parts of a tensor that slice, select, diagonal and as_strided name. The view operators read
// such a part and their `*_scatter` twins write it, so both take it from here.
#pragma once

#include <vector>

#include "ops/call.h"

namespace ferrule::ops {

/// Gives the position in `whole` of each element of a part of `sizes`, in `axisVariables(sizes)`.
using PartLocator = std::vector<Expr> (*)(Call& call, const Tensor& whole, const Shape& sizes);

std::vector<Expr> locateSlice(Call& call, const Tensor& whole, const Shape& sizes);
std::vector<Expr> locateSelection(Call& call, const Tensor& whole, const Shape& sizes);
std::vector<Expr> locateDiagonal(Call& call, const Tensor& whole, const Shape& sizes);
/// The one position in `whole`, flattened.
Expr locateStrided(Call& call, const Tensor& whole, const Shape& sizes);

}  // namespace ferrule::ops

// A sparse tensor as lowerings see it: dense arrays, and what is known about their order.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ops/tensor.h"

namespace ferrule::ops {

/// How the leading axes, which have indices, are stored. The axes after them are dense.
struct Format {
  std::vector<int> order;  ///< the axis of each level
  int denseLevels = 0;     ///< the levels before the compressed one
  Shape block = {};        ///< along the last two of these axes, if it is blocked
  bool operator==(const Format&) const = default;

  int rank() const { return static_cast<int>(order.size()); }
};

struct Sparse {
  Format format;
  Shape grid;  ///< the extent of each axis that has indices, in blocks
  /// [product of the dense levels' extents + 1]. It counts through all matrices of a batch.
  Tensor positions;
  std::vector<Tensor> coordinates;  ///< [entries], for each level that is not dense
  Tensor values;                    ///< [entries, block..., dense axes...]
  bool sorted = true;
  bool distinct = true;
  /// Names a tensor whose indices are the user's, and so are only claimed to follow the rules.
  std::optional<std::string> origin = {};

  const Expr& count() const { return values.size(0); }
  Shape levelExtents() const;
  /// The number of runs of entries that `positions` delimits.
  Expr rows() const { return positions.size(0) - 1; }
  /// Along one axis, which must not be that of a dense level.
  const Tensor& coordinate(int axis) const;
  std::string name() const { return origin.value_or("an intermediate result"); }
};

/// Turns an I64 of rank 0 into a size.
using Measurer = std::function<Expr(const Tensor& count)>;
/// Makes a new size, for which `hint` is typical.
Measurer anyCount(const Expr& hint);

/// A tensor without dense levels, from its I64 coordinates by axis. It claims no order.
Sparse listOf(const Shape& grid, const std::vector<Tensor>& coordinates, const Tensor& values);

/// The row-major number of each point. With no axes it is 0 at each of `like`'s rows.
Tensor linearIndex(const Tensor& like, const std::vector<Tensor>& coordinates,
                   const Shape& extents);

/// The same elements, whose first size is spelled `count`. The two must be known to be equal.
Tensor withCount(const Tensor& x, const Expr& count);

/// Fails the call unless the positions and coordinates are in range, and a list is in its order.
void validate(const Sparse& x);

}  // namespace ferrule::ops

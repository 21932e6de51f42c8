#include "passes/quantize.h"

#include <limits>
#include <utility>

namespace ferrule::passes {
namespace {

using enum ScalarOp;
using ops::Tensor;

constexpr double kTiny = std::numeric_limits<float>::min();
/// One step of the 255 is spent on making 0 a level.
constexpr double kActivationSteps = UINT8_MAX - 1;
/// Rounding can add a half to each of the four weights in a sum.
constexpr double kWeightSteps = kMostByteSum - 2;
/// Adding this to a small float leaves it, rounded to an integer, in the low bits.
constexpr double kRounder = 3 << 22;
/// The least factor by which an input channel is scaled down.
constexpr double kLeastBalance = 1.0 / 1024;

Tensor bitcast(const Tensor& x, DType dtype) {
  return x.with(x.builder().add(prim::Map{Bitcast}, {x.value()}, {dtype, x.sizes()}));
}

/// 0 where `x` is finite, and otherwise NaN.
Tensor poison(const Tensor& x) { return x * 0; }

/// A matrix [K, N] that is about `levels * scale`.
struct Weights {
  Tensor levels;
  Tensor scale;  ///< [N]; NaN for a column that is not finite
  Tensor total;  ///< [N], of the levels
};

/// The depth is padded. Each column takes the finest scale that keeps the rule of graph/narrow.h.
Weights quantizeColumns(const Tensor& matrix) {
  const Tensor padded = padDepth(matrix, 0, DType::I8);
  const Shape sets = {floorDiv(padded.size(0), 4), padded.size(1)};
  const std::vector<Expr> at = axisVariables(sets);
  const Expr first = floorDiv(at[0], 2) * 8 + mod(at[0], 2) * 2;
  Tensor sum = padded.view(sets, {first, at[1]});
  Tensor magnitude = abs(sum);
  for (const int place : {1, 4, 5}) {
    const Tensor element = padded.view(sets, {first + place, at[1]});
    sum = sum + element;
    magnitude = magnitude + abs(element);
  }
  // This is twice the larger of the positive and the negative elements' sums.
  const Tensor largest = (magnitude + abs(sum)).reduce(Max, {0});
  const Tensor scale = maximum(largest / (2 * kWeightSteps), kTiny) + poison(largest);
  const Tensor steps = ops::map(Round, {padded / scale});
  const Tensor levels = select(isNan(steps), 0, steps).cast(DType::I8);
  return {levels, scale, levels.cast(DType::I32).reduce(Add, {0})};
}

/// A matrix [K, N] as `rest * balance[k] * size[n] + centre[k] * share[n]`.
///
/// Trained models have input channels whose activations are huge, and whose weights are small or
/// the same for every output. Those would use up a row's 8 bits. So what the columns have in common
/// is multiplied in floats, and channels with small weights have their activations scaled down.
struct Conditioned {
  Tensor rest;
  Tensor balance;  ///< [K], at most 1
  Tensor size;     ///< [N]; NaN for a column that is not finite
  Tensor centre;   ///< [K]
  Tensor share;    ///< [N]: 1, but less for a column that the centre would drown
};

Conditioned condition(const Tensor& weight) {
  const Tensor magnitude = abs(weight).reduce(Add, {0});
  const Tensor finite = equal(poison(magnitude), 0);
  const Tensor matrix = select(finite, weight, 0);
  const Tensor norm = select(finite, magnitude, 0);
  const Tensor centre = matrix.mean({1});
  const Tensor share = minimum(norm / maximum(abs(centre).reduce(Add, {0, 1}), kTiny), 1);
  const Tensor size = maximum(norm, kTiny);
  const Tensor rest = (matrix - centre * share) / size;
  const Tensor spread = abs(rest).mean({1});
  const Tensor typical = maximum(spread.mean({0}), kTiny);
  const Tensor balance = maximum(minimum(spread / typical, 1), kLeastBalance);
  return {rest / balance, balance.flatten(), size + poison(magnitude), centre.flatten(), share};
}

/// The largest of 0 and each row's elements, or of their negatives. Floats above 0 order as their
/// bits do, and integers compare in one instruction. The caller sees to NaN.
Tensor reach(const Tensor& x, bool negative) {
  const Tensor bits = bitcast(negative ? -x : x, DType::I32).reduce(Max, {x.rank() - 1});
  return bitcast(maximum(bits, 0), DType::F32);
}

/// Activations that are about `(level - zero) * step`.
struct Grid {
  Tensor step;
  Tensor zero;
  DType bytes;

  /// The step is NaN unless `witness` is finite.
  static Grid spanning(const Tensor& below, const Tensor& above, const Tensor& witness,
                       DType bytes) {
    const Tensor low = below / kActivationSteps;
    const Tensor step = maximum(low + above / kActivationSteps, kTiny) + poison(witness);
    const Tensor zero = ops::map(Floor, {low / step * kActivationSteps + 1});
    return {step, (bytes == DType::U8 ? zero : zero + INT8_MIN).cast(DType::I32), bytes};
  }

  Tensor levels(const Tensor& x) const {
    const Tensor rounded = bitcast(multiplyAdd(x, 1 / step, kRounder), DType::I32);
    return (rounded + zero).cast(bytes);
  }

  Tensor values(const Tensor& sums, const Tensor& total, const Tensor& scale) const {
    return (sums - zero * total).cast(DType::F32) * scale;
  }
};

}  // namespace

Tensor padDepth(const Tensor& x, int axis, DType right) {
  Shape sizes = x.sizes();
  sizes[axis] = roundUp(sizes[axis], depthUnit(right)) - sizes[axis];
  if (sizes[axis] == 0) return x;
  return x.with(x.builder().concatenate({x.value(), x.full(0, sizes).value()}, axis));
}

Tensor quantizedMatmul(const Tensor& x, const Tensor& weight, DType bytes) {
  const Conditioned parts = condition(weight);
  const Weights right = quantizeColumns(parts.rest);
  const Tensor scale = right.scale * parts.size;
  const Tensor centre = parts.centre / parts.balance;

  const Tensor balanced = x * parts.balance;
  const Tensor common = (balanced * centre).reduceKeeping(Add, {1});
  const Tensor below = reach(balanced, true).unsqueeze(1);
  const Grid grid = Grid::spanning(below, reach(balanced, false).unsqueeze(1), common, bytes);
  const Tensor left = padDepth(grid.levels(balanced), 1, DType::I8);
  const Tensor sums = x.with(x.builder().add(prim::Matmul{}, {left.value(), right.levels.value()},
                                             {DType::I32, {x.size(0), weight.size(1)}}));
  return multiplyAdd(grid.values(sums, right.total, scale), grid.step, common * parts.share);
}

Tensor quantizedConvolution(prim::Convolution conv, const Tensor& x, const Tensor& weight,
                            const Shape& sizes, DType bytes) {
  const Expr& features = weight.size(-1);
  const Weights right =
      quantizeColumns(weight.reshape({floorDiv(product(weight.sizes()), features), features}));

  // Lines of pixels are folded first, which gives the threads something to share.
  const Tensor lines =
      x.reshape({x.size(0), x.size(1), product({x.sizes().begin() + 2, x.sizes().end()})});
  const auto ofImages = [&](bool negative) {
    const Tensor ofLines = maximum((negative ? -lines : lines).reduce(Max, {2}), 0);
    return x.with(x.builder().copy(ofLines.value())).reduce(Max, {1}).along(0, x.rank());
  };
  const Tensor below = ofImages(true);
  const Tensor above = ofImages(false);
  const Grid grid = Grid::spanning(below, above, maximum(below, above), bytes);

  // The level of 0 is not the byte 0, so the padding has to be written out.
  Shape padded = x.sizes();
  std::vector<Expr> inside = axisVariables(padded);
  for (size_t axis = 0; axis < conv.taps.size(); ++axis) {
    const Expr end =
        (sizes[axis + 1] - 1) * conv.stride[axis] + (conv.taps[axis] - 1) * conv.dilation[axis] + 1;
    padded[axis + 1] = max(padded[axis + 1] + conv.padding[axis], end);
    inside[axis + 1] = inside[axis + 1] + std::exchange(conv.padding[axis], 0);
  }
  const Tensor left = grid.zero.cast(bytes).broadcast(padded).insert(grid.levels(x), inside);
  const Value levels = right.levels.reshape(weight.sizes()).value();
  const Tensor sums = x.with(x.builder().add(conv, {left.value(), levels}, {DType::I32, sizes}));
  return grid.values(sums, right.total, right.scale) * grid.step;
}

}  // namespace ferrule::passes

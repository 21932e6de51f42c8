// Upsampling, one axis at a time. Source positions are computed in eager's precision, since
// rounding decides which element is nearest.
#include <bit>
#include <cmath>
#include <numbers>

#include "ops/lower/cubic.h"
#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// One axis to resample.
struct Resize {
  int axis;
  Expr from;
  Expr to;
  double factor;  ///< the user's scale factor, or 0 if the sizes decide
  bool alignCorners;
  Shape result;  ///< once every axis is resampled
};

using Filter = Tensor (*)(const Tensor& x, const Resize& resize);

/// The distance in the input between two neighbours of the result.
Tensor pitch(const Tensor& x, const Resize& resize, DType dtype) {
  const auto number = [&](const Expr& size) { return x.index(size, {}).cast(dtype); };
  if (resize.alignCorners) return number(resize.from - 1) / number(max(resize.to - 1, 1));
  if (resize.factor > 0) return x.with(x.builder().constant(1 / resize.factor, dtype, {}));
  return number(resize.from) / number(resize.to);
}

Tensor steps(const Tensor& x, const Resize& resize, DType dtype) {
  return x.index(Expr::variable(0, resize.to), {resize.to}).cast(dtype);
}

/// Whether eager disregards the factor: on a small image, where an axis keeps or doubles its size.
Tensor disregardsFactor(const Tensor& x, const Resize& resize) {
  const Tensor growth = x.index(resize.to - resize.from, {});
  return lessEqual(x.index(resize.result[2] + resize.result[3], {}), 128) &
         (equal(growth, 0) | equal(growth, x.index(resize.from, {})));
}

Tensor nearestAt(const Tensor& x, const Resize& resize, double offset) {
  const auto ratio = exactDiv(resize.to, resize.from).value_or(0).constant().value_or(0);
  const bool byRatio = resize.factor <= 0 || resize.factor == static_cast<double>(ratio);
  if (byRatio && std::has_single_bit(static_cast<uint64_t>(ratio))) {
    // Nothing rounds when dividing by a power of two.
    Shape sizes = x.sizes();
    sizes[resize.axis] = resize.to;
    std::vector<Expr> index = axisVariables(sizes);
    index[resize.axis] = floorDiv(index[resize.axis], ratio);
    return x.view(sizes, index);
  }
  const DType dtype = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  Tensor distance = pitch(x, resize, dtype);
  if (offset == 0 && x.rank() == 4) {
    Resize bySizes = resize;
    bySizes.factor = 0;
    distance = select(disregardsFactor(x, resize), pitch(x, bySizes, dtype), distance);
  }
  const Tensor position = (steps(x, resize, dtype) + offset) * distance;
  return take(x, resize.axis, position.cast(DType::F32).cast(DType::I64));
}

/// Where each element of the result lies in the input.
Tensor sourcePosition(const Tensor& x, const Resize& resize) {
  if (!isFloat(x.dtype())) refuse("interpolation of ", x.dtype(), " is not supported");
  const Tensor step = steps(x, resize, x.dtype());
  const Tensor distance = pitch(x, resize, x.dtype());
  return resize.alignCorners ? step * distance : multiplyAdd(step + 0.5, distance, -0.5);
}

/// The element at or before each position, and how far past it the position lies.
std::pair<Tensor, Tensor> splitPosition(const Tensor& position, const Resize& resize) {
  const Tensor index =
      minimum(floor(position).cast(DType::I64), position.index(resize.from - 1, {}));
  return {index, minimum(position - index.cast(position.dtype()), 1)};
}

Tensor linear(const Tensor& x, const Resize& resize) {
  // Eager copies an axis that keeps its size, whatever the factor.
  const Tensor same = equal(x.index(resize.from - resize.to, {}), 0);
  const Tensor position =
      select(same, steps(x, resize, x.dtype()), maximum(sourcePosition(x, resize), 0));
  const auto [index, fraction] = splitPosition(position, resize);
  const Tensor weight = fraction.along(resize.axis, x.rank());
  return multiplyAdd(take(x, resize.axis, select(same, index, index + 1)), weight,
                     take(x, resize.axis, index) * (1 - weight));
}

Tensor cubic(const Tensor& x, const Resize& resize) {
  const auto [index, fraction] = splitPosition(sourcePosition(x, resize), resize);
  const Tensor t = fraction.along(resize.axis, x.rank());
  Tensor total = take(x, resize.axis, index - 1) * cubicWeight(t + 1, kSharpCubic);
  total = multiplyAdd(take(x, resize.axis, index), cubicWeight(t, kSharpCubic), total);
  total = multiplyAdd(take(x, resize.axis, index + 1), cubicWeight(1 - t, kSharpCubic), total);
  return multiplyAdd(take(x, resize.axis, index + 2), cubicWeight(2 - t, kSharpCubic), total);
}

Tensor triangleWeight(const Tensor& distance) { return maximum(1 - distance, 0); }

Tensor softCubicWeight(const Tensor& distance) {
  return select(less(distance, 2), cubicWeight(distance, -0.5), 0);
}

Tensor lanczosWeight(const Tensor& distance) {
  const auto sinc = [](const Tensor& t) {
    const Tensor angle = t * std::numbers::pi;
    return select(equal(t, 0), 1, map(ScalarOp::Sin, {angle}) / angle);
  };
  return select(less(distance, 3), sinc(distance) * sinc(distance / 3), 0);
}

/// A whole number that the pitch does not exceed.
Expr pitchBound(const Resize& resize) {
  if (resize.alignCorners) return floorDiv(resize.from - 1, max(resize.to - 1, 1)) + 1;
  if (resize.factor > 0) return static_cast<int64_t>(std::ceil(1 / resize.factor));
  return max(floorDiv(resize.from + resize.to - 1, resize.to), 1);
}

/// A weighted mean under a window that widens with the pitch. `Weight` is 0 from `kRadius` on.
template <int kRadius, Tensor (*Weight)(const Tensor& distance)>
Tensor antialiased(const Tensor& x, const Resize& resize) {
  if (!isFloat(x.dtype())) refuse("interpolation of ", x.dtype(), " is not supported");
  if (resize.from == resize.to) return x;
  const Tensor distance = pitch(x, resize, x.dtype());
  const Tensor stretch = maximum(distance, 1);
  const Tensor own = steps(x, resize, x.dtype()).unsqueeze(1);
  const Tensor centre = (own + 0.5) * distance;
  const auto edge = [&](int side) { return (centre + stretch * side + 0.5).cast(DType::I64); };
  // Eager copies an axis that keeps its size, whatever the factor.
  const Tensor same = equal(x.index(resize.from - resize.to, {}), 0);
  const Tensor first = select(same, own.cast(DType::I64), maximum(edge(-kRadius), 0));
  const Tensor end = select(same, first + 1, minimum(edge(kRadius), x.index(resize.from, {})));
  const Expr taps = 2 * kRadius * pitchBound(resize) + 1;
  const Tensor index = first + x.index(Expr::variable(0, taps), {taps});
  const Tensor inside = less(index, end);
  const Tensor curve = Weight(abs((index.cast(x.dtype()) - centre + 0.5) / stretch));
  const Tensor raw = select(inside, select(same, 1, curve), 0);
  const Tensor total = raw.reduceKeeping(ScalarOp::Add, {1});
  Shape aligned = index.sizes();
  aligned.resize(x.rank() + 1 - resize.axis, 1);
  const Tensor weights = (raw / select(equal(total, 0), 1, total)).reshape(aligned);
  return select(inside.reshape(aligned), take(x, resize.axis, index) * weights, 0)
      .reduce(ScalarOp::Add, {resize.axis + 1});
}

std::vector<double> scaleFactors(Call& call, int spatial) {
  if (call.has("scale_factors")) return call.numbers("scale_factors");
  std::vector<double> factors;
  for (const Call::Name name : {"scales", "scales_d", "scales_h", "scales_w"}) {
    if (call.declares(name)) factors.push_back(call.has(name) ? call.number(name) : 0);
  }
  factors.resize(spatial, 0);
  return factors;
}

void addFilter(OperatorTable& table, const std::string& name, Filter filter) {
  table.add(concat(name, " ", name, ".vec"), [filter](Call& call) {
    call.ignore({"output_size"});
    Tensor x = call.operand(call.declares("input") ? "input" : "self");
    call.require(x.rank() > 2 && x.rank() == call.rank(), "the input has no spatial axes");
    call.requireElements(x, x.rank() - 1);
    for (int axis = 2; axis < x.rank(); ++axis) {
      call.requireLessEqual(1, call.sizes()[axis], "the result is empty");
    }
    const std::vector<double> factors = scaleFactors(call, x.rank() - 2);
    const bool alignCorners = call.has("align_corners") && call.flag("align_corners");
    for (int axis = x.rank() - 1; axis >= 2; --axis) {
      x = filter(x, {axis, x.size(axis), call.sizes()[axis], factors.at(axis - 2), alignCorners,
                     call.sizes()});
    }
    return x;
  });
}

}  // namespace

void addResampling(OperatorTable& table) {
  for (const int n : {1, 2, 3}) {
    addFilter(table, concat("upsample_nearest", n, "d"),
              [](const Tensor& x, const Resize& resize) { return nearestAt(x, resize, 0); });
    addFilter(table, concat("_upsample_nearest_exact", n, "d"),
              [](const Tensor& x, const Resize& resize) { return nearestAt(x, resize, 0.5); });
  }
  for (const char* name : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}) {
    addFilter(table, name, linear);
  }
  addFilter(table, "upsample_bicubic2d", cubic);
  addFilter(table, "_upsample_bilinear2d_aa", antialiased<1, triangleWeight>);
  addFilter(table, "_upsample_bicubic2d_aa", antialiased<2, softCubicWeight>);
  addFilter(table, "_upsample_lanczos2d_aa", antialiased<3, lanczosWeight>);
}

}  // namespace ferrule::ops

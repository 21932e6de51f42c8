// Reads an image at positions that are computed from a tensor of floats.
#include "ops/lower/cubic.h"
#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

using enum ScalarOp;

enum class Interpolation : uint8_t { Linear, Nearest, Cubic };
enum class Padding : uint8_t { Zeros, Border, Reflection };

/// One spatial axis of the image that a grid samples.
struct Axis {
  Tensor size;  ///< as a float of rank 0
  Padding padding;
  bool alignCorners;
  /// Eager has one kernel for images and one for volumes, which round and treat NaN differently.
  bool ofVolume;
};

/// A whole position along one axis, as a float, and its share of the result.
struct Tap {
  Tensor position;
  Tensor weight;
};

/// From [-1, 1] to pixels.
Tensor inPixels(const Tensor& coordinate, const Axis& axis) {
  if (axis.alignCorners) return (coordinate + 1) * ((axis.size - 1) / 2);
  if (axis.ofVolume) return (coordinate + 1) * (axis.size / 2) - 0.5;
  return multiplyAdd(coordinate + 1, axis.size / 2, -0.5);
}

Tensor reflected(const Tensor& position, const Axis& axis) {
  const double edge = axis.alignCorners ? 0 : -0.5;
  const Tensor period = (axis.alignCorners ? axis.size - 1 : axis.size) * 2;
  const Tensor distance = abs(position - edge);
  const Tensor rest = multiplyAdd(-floor(distance / period), period, distance);
  return minimum(rest, period - rest) + edge;
}

Tensor padded(Tensor position, const Axis& axis) {
  if (axis.padding == Padding::Zeros) return position;
  if (axis.padding == Padding::Reflection) position = reflected(position, axis);
  const Tensor last = axis.size - 1;
  return select(isNan(position), axis.ofVolume ? last : last.full(0.0, {}),
                minimum(maximum(position, 0), last));
}

std::vector<Tap> tapsAlong(const Tensor& coordinate, const Axis& axis, Interpolation how) {
  const Tensor exact = inPixels(coordinate, axis);
  const Tensor position = how == Interpolation::Cubic ? exact : padded(exact, axis);
  if (how == Interpolation::Nearest) return {{map(Round, {position}), position.full(1.0, {})}};
  const Tensor before = floor(position);
  const Tensor t = position - before;
  if (how == Interpolation::Linear) return {{before, 1 - t}, {before + 1, t}};
  std::vector<Tap> taps;
  for (const int step : {-1, 0, 1, 2}) {
    taps.push_back({padded(before + step, axis), cubicWeight(abs(t - step), kSharpCubic)});
  }
  return taps;
}

/// Sums over the taps of each axis that `chosen` does not cover yet. `within` is whether the chosen
/// positions are in the image.
Tensor blend(const Tensor& image, const std::vector<Axis>& axes,
             const std::vector<std::vector<Tap>>& taps, const Positions& chosen,
             const Tensor& within) {
  const size_t next = chosen.axes.size() - 2;
  if (next == axes.size()) return select(within, read(image, chosen), 0);
  const Axis& axis = axes[next];
  Tensor total = image.full(0.0, {});
  for (const auto& [position, weight] : taps[next]) {
    const Tensor inside = lessEqual(0, position) & less(position, axis.size);
    Positions further = chosen;
    further.axes.push_back(position.cast(DType::I64).broadcast(chosen.sizes).value());
    const Tensor share = blend(image, axes, taps, further, within & inside) * weight;
    total = total + (axis.ofVolume ? select(inside, share, 0) : share);
  }
  return total;
}

Tensor sampleGrid(Call& call) {
  if (!isFloat(call.dtype())) refuse(call.dtype(), " input is not supported");
  const Tensor image = call.operand("input");
  const Tensor grid = call.operand("grid");
  const int spatial = image.rank() - 2;
  const int64_t how = call.integer("interpolation_mode");
  const int64_t padding = call.integer("padding_mode");
  call.require(how >= 0 && how <= 2 && padding >= 0 && padding <= 2, "unknown mode");
  std::vector<Axis> axes;
  std::vector<std::vector<Tap>> taps;
  for (int axis = 0; axis < spatial; ++axis) {
    axes.push_back({image.count({axis + 2}), static_cast<Padding>(padding),
                    call.flag("align_corners"), spatial == 3});
    // A grid lists the width first. The axis of length 1 that is left stands for the channels.
    const Tensor coordinate = grid.slice(-1, spatial - 1 - axis, 1).moveAxis(spatial + 1, 1);
    taps.push_back(tapsAlong(coordinate, axes.back(), static_cast<Interpolation>(how)));
  }
  const Tensor result = image.full(0.0, call.sizes());
  return blend(image, axes, taps,
               {call.sizes(), {result.positions(0).value(), result.positions(1).value()}},
               image.cast(DType::Bool).full(1.0, {}));
}

/// Where each of `count` windows starts along an axis that leaves them `room` to move. `sample` has
/// the rank of the result, and `axis` is one of its axes of length 1.
Tensor windowStarts(Call& call, const Tensor& sample, int axis, const Expr& room) {
  const Expr& count = call.sizes().at(axis);
  const Tensor number = sample.index(Expr::variable(0, count), {count}).along(axis, sample.rank());
  const Tensor last = sample.index(room, {});
  const Tensor pitch =
      last.cast(sample.dtype()) / sample.index(max(count - 1, 1), {}).cast(sample.dtype());
  const Tensor start = ((number.cast(sample.dtype()) + sample) * pitch).cast(DType::I64) -
                       (sample * pitch).cast(DType::I64);
  return checkedIndex(call, select(equal(number, sample.index(count - 1, {})), last, start),
                      room + 1);
}

Lowering fractionalPool(int spatial) {
  return [spatial](Call& call) -> Results {
    call.ignore({"output_size"});
    if (isHalf(call.dtype())) refuse(call.dtype(), " input is not supported");
    const Tensor x = call.tensor("self");
    const int first = x.rank() - spatial;
    const std::vector<int64_t> window = call.perAxis("kernel_size", spatial, 1);
    Shape sizes = call.sizes();
    sizes.insert(sizes.end(), window.begin(), window.end());
    const Tensor windows = x.full(0.0, sizes);
    Shape planes(x.sizes().begin(), x.sizes().begin() + first);
    const Tensor samples = call.tensor("random_samples").slice(0, 0, first == 2 ? x.size(0) : 1);
    planes.resize(sizes.size(), 1);
    Positions positions{sizes, {}};
    for (int axis = 0; axis < first; ++axis) {
      positions.axes.push_back(windows.positions(axis).value());
    }
    Tensor flat = x.index(0, {});
    for (int i = 0; i < spatial; ++i) {
      // The samples of an image list the width first; those of a volume list it last.
      const Tensor sample = samples.slice(2, spatial == 2 ? 1 - i : i, 1).reshape(planes);
      const Tensor at = windowStarts(call, sample, first + i, x.size(first + i) - window[i]) +
                        windows.positions(x.rank() + i);
      positions.axes.push_back(at.value());
      flat = flat * x.index(x.size(first + i), {}) + at;
    }
    const std::vector<int> folded = axisRange(x.rank(), x.rank() + spatial);
    const Tensor values = read(x, positions);
    const Tensor largest = values.reduceKeeping(Max, folded);
    // Eager names the first of equal numbers, and the last NaN.
    const Tensor score = select(isNan(values), flat, -flat);
    const Tensor lowest = x.index(-product(x.sizes()), {});
    const Tensor best = select(equal(values, largest) | isNan(values), score, lowest);
    return {largest.reshape(call.sizes()), abs(best.reduce(Max, folded))};
  };
}

}  // namespace

void addSampling(OperatorTable& table) {
  table.add("grid_sampler_2d grid_sampler_3d", sampleGrid);
  table.add("fractional_max_pool2d", fractionalPool(2));
  table.add("fractional_max_pool3d", fractionalPool(3));
}

}  // namespace ferrule::ops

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

/// A position in pixels, and its derivative by what it was computed from.
struct Place {
  Tensor position;
  Tensor slope;
};

/// A whole position along one axis, as a float, and its share of the result.
struct Tap {
  Tensor position;
  Tensor weight;
  Tensor slope;  ///< of the weight, by the grid's coordinate
};

/// From [-1, 1] to pixels.
Place inPixels(const Tensor& coordinate, const Axis& axis) {
  const Tensor scale = (axis.alignCorners ? axis.size - 1 : axis.size) / 2;
  if (axis.alignCorners) return {(coordinate + 1) * scale, scale};
  if (axis.ofVolume) return {(coordinate + 1) * scale - 0.5, scale};
  return {multiplyAdd(coordinate + 1, scale, -0.5), scale};
}

Place reflected(const Place& place, const Axis& axis) {
  const double edge = axis.alignCorners ? 0 : -0.5;
  const Tensor period = (axis.alignCorners ? axis.size - 1 : axis.size) * 2;
  const Tensor distance = abs(place.position - edge);
  const Tensor rest = multiplyAdd(-floor(distance / period), period, distance);
  const Tensor turned = notEqual(less(place.position, edge), less(period - rest, rest));
  return {minimum(rest, period - rest) + edge, select(turned, -place.slope, place.slope)};
}

Place padded(const Place& place, const Axis& axis) {
  if (axis.padding == Padding::Zeros) return place;
  const auto [position, slope] =
      axis.padding == Padding::Reflection ? reflected(place, axis) : place;
  const Tensor last = axis.size - 1;
  return {select(isNan(position), axis.ofVolume ? last : last.full(0.0, {}),
                 minimum(maximum(position, 0), last)),
          select(less(0, position) & less(position, last), slope, 0)};
}

std::vector<Tap> tapsAlong(const Tensor& coordinate, const Axis& axis, Interpolation how) {
  const Place exact = inPixels(coordinate, axis);
  const auto [position, slope] = how == Interpolation::Cubic ? exact : padded(exact, axis);
  if (how == Interpolation::Nearest) {
    return {{map(Round, {position}), position.full(1.0, {}), position.full(0.0, {})}};
  }
  const Tensor before = floor(position);
  const Tensor t = position - before;
  if (how == Interpolation::Linear) return {{before, 1 - t, -slope}, {before + 1, t, slope}};
  std::vector<Tap> taps;
  for (const int step : {-1, 0, 1, 2}) {
    const Tensor distance = abs(t - step);
    taps.push_back({padded({before + step, slope}, axis).position,
                    cubicWeight(distance, kSharpCubic),
                    cubicWeightDerivative(distance, kSharpCubic) * (step > 0 ? -slope : slope)});
  }
  return taps;
}

/// The pixels that each sample is made of: every combination of one tap per axis.
class Sampler {
 public:
  /// `sizes` are those of the samples.
  Sampler(Call& call, const Shape& sizes) : image_(call.tensor("input").widen()), sizes_(sizes) {
    if (!isFloat(image_.dtype())) refuse(image_.dtype(), " input is not supported");
    const Tensor grid = call.tensor("grid", call.tensor("input").dtype()).widen();
    const int spatial = image_.rank() - 2;
    const int64_t how = call.integer("interpolation_mode");
    const int64_t padding = call.integer("padding_mode");
    call.require(how >= 0 && how <= 2 && padding >= 0 && padding <= 2, "unknown mode");
    for (int axis = 0; axis < spatial; ++axis) {
      axes_.push_back({image_.count({axis + 2}), static_cast<Padding>(padding),
                       call.flag("align_corners"), spatial == 3});
      // A grid lists the width first. The axis of length 1 that is left stands for the channels.
      const Tensor coordinate = grid.slice(-1, spatial - 1 - axis, 1).moveAxis(spatial + 1, 1);
      taps_.push_back(tapsAlong(coordinate, axes_.back(), static_cast<Interpolation>(how)));
    }
  }

  Tensor samples() const { return blend(anyPixel(), std::nullopt); }

  Tensor imageGradient(const Tensor& gradient) const {
    return spread(anyPixel(), gradient, image_.full(0.0, image_.sizes()));
  }

  Tensor gridGradient(const Tensor& gradient) const {
    std::vector<Value> parts;
    for (size_t axis = axes_.size(); axis-- > 0;) {
      const Tensor part = (blend(anyPixel(), axis) * gradient).reduce(Add, {1});
      parts.push_back(part.unsqueeze(part.rank()).value());
    }
    return image_.with(image_.builder().concatenate(parts, -1));
  }

 private:
  /// A choice of taps along the first few axes.
  struct Pixel {
    Positions positions;
    Tensor within;  ///< the image

    size_t nextAxis() const { return positions.axes.size() - 2; }
  };

  Pixel anyPixel() const {
    const Tensor all = image_.full(0.0, sizes_);
    return {{sizes_, {all.positions(0).value(), all.positions(1).value()}},
            image_.cast(DType::Bool).full(1.0, {})};
  }

  static Tensor isInside(const Tap& tap, const Axis& axis) {
    return lessEqual(0, tap.position) & less(tap.position, axis.size);
  }

  Pixel narrowed(Pixel pixel, const Tap& tap) const {
    pixel.within = pixel.within & isInside(tap, axes_[pixel.nextAxis()]);
    pixel.positions.axes.push_back(tap.position.cast(DType::I64).broadcast(sizes_).value());
    return pixel;
  }

  /// Sums over the taps of the remaining axes, or gives the sum's derivative along one of them.
  Tensor blend(const Pixel& pixel, std::optional<size_t> derived) const {
    const size_t next = pixel.nextAxis();
    if (next == axes_.size()) return select(pixel.within, read(image_, pixel.positions), 0);
    const Axis& axis = axes_[next];
    Tensor total = image_.full(0.0, {});
    for (const Tap& tap : taps_[next]) {
      const Tensor share =
          blend(narrowed(pixel, tap), derived) * (next == derived ? tap.slope : tap.weight);
      total = total + (axis.ofVolume ? select(isInside(tap, axis), share, 0) : share);
    }
    return total;
  }

  /// The transpose of `blend`: adds each remaining tap's part of `share` to its place in `total`.
  Tensor spread(const Pixel& pixel, const Tensor& share, Tensor total) const {
    if (pixel.nextAxis() == axes_.size()) {
      return write(total, pixel.positions, select(pixel.within, share, 0), Add);
    }
    for (const Tap& tap : taps_[pixel.nextAxis()]) {
      total = spread(narrowed(pixel, tap), share * tap.weight, total);
    }
    return total;
  }

  Tensor image_;
  Shape sizes_;
  std::vector<Axis> axes_;
  std::vector<std::vector<Tap>> taps_;
};

Results sampleGradients(Call& call) {
  call.ignore({"output_mask"});
  const Tensor gradient = call.tensor("grad_output").widen();
  const Sampler sampler(call, gradient.sizes());
  const bool nearest =
      call.integer("interpolation_mode") == static_cast<int64_t>(Interpolation::Nearest);
  return {sampler.imageGradient(gradient), nearest ? gradient.full(0.0, call.tensor("grid").sizes())
                                                   : sampler.gridGradient(gradient)};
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
  table.add("grid_sampler_2d grid_sampler_3d",
            [](Call& call) { return Sampler(call, call.sizes()).samples(); });
  table.add("grid_sampler_2d_backward grid_sampler_3d_backward", sampleGradients);
  table.add("fractional_max_pool2d", fractionalPool(2));
  table.add("fractional_max_pool3d", fractionalPool(3));
}

}  // namespace ferrule::ops

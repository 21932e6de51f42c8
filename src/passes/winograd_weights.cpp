#include "passes/winograd_weights.h"

#include <limits>

namespace ferrule::passes {
namespace {

/// With fewer channels, the transforms cost what the products save.
constexpr int64_t kFewestChannels = 32;
/// More would leave no room in the cache for a strip of tiles.
constexpr int64_t kMostChannels = 2048;
/// The weights are nearly twice as large, and with fewer tiles reading them takes the time.
constexpr int64_t kFewestTiles = 32;
constexpr int64_t kFewestTilesToTransform = 128;

/// Three taps become four: the first, half their sum, half their alternating sum, and the last.
Value transformAxis(GraphBuilder& builder, Value taps, int axis) {
  using enum ScalarOp;
  Shape sizes = taps->sizes();
  sizes[axis] = 4;
  const auto tap = [&](int64_t number) {
    return builder.broadcast(builder.slice(taps, axis, number, 1), sizes);
  };
  const Value position = builder.index(axisVariables(sizes)[axis], sizes);
  const auto at = [&](int64_t number, Value here, Value elsewhere) {
    const Value isHere =
        builder.map(Equal, {position, builder.constant(number, DType::I64, sizes)});
    return builder.map(Select, {isHere, here, elsewhere});
  };
  const Value first = tap(0);
  const Value middle = tap(1);
  const Value last = tap(2);
  const Value ends = builder.map(Add, {first, last});
  const Value sum = builder.map(Add, {ends, middle});
  const Value either = at(1, sum, builder.map(Sub, {ends, middle}));
  const Value half = builder.map(Mul, {either, builder.constant(0.5, taps->dtype(), sizes)});
  return at(0, first, at(3, last, half));
}

/// By output channel: NaN if its filter has a tap of zeros, which makes the kernel convolve
/// directly, and otherwise 0. What such a filter hides must not reach the result, even as rounding.
Value maskSignal(GraphBuilder& builder, Value weight) {
  using enum ScalarOp;
  const Value taps = builder.reduce(Max, builder.map(Abs, {weight}), {3});
  const Value least = builder.reduce(Min, taps, {0, 1, 2});
  const auto constant = [&](double value) {
    return builder.constant(value, weight->dtype(), least->sizes());
  };
  const Value isAlive = builder.map(Less, {least, builder.reduce(Max, taps, {0, 1, 2})});
  const Value masked = builder.map(And, {isAlive, builder.map(Equal, {least, constant(0)})});
  return builder.map(Select,
                     {masked, constant(std::numeric_limits<double>::quiet_NaN()), constant(0)});
}

}  // namespace

bool suitsWinograd(const Node& convolution, bool frozen) {
  const auto& conv = *convolution.as<prim::Convolution>();
  const Value weight = convolution.operands[1];
  const std::vector<int64_t> ones = {1, 1};
  if (conv.taps != std::vector<int64_t>{3, 3} || conv.stride != ones || conv.dilation != ones ||
      weight->dtype() != DType::F32 || weight->size(0) != 1) {
    return false;
  }
  const int64_t channels = weight->size(-2).constant().value_or(0);
  const int64_t features = weight->size(-1).constant().value_or(0);
  const bool agree =
      convolution.operands[0]->size(-1) == channels && convolution.size(-1) == features;
  const Expr tiles =
      convolution.size(0) * floorDiv(convolution.size(1), 2) * floorDiv(convolution.size(2), 2);
  return agree && std::min(channels, features) >= kFewestChannels && channels <= kMostChannels &&
         tiles.hint() >= (frozen ? kFewestTiles : kFewestTilesToTransform);
}

Value winogradWeights(GraphBuilder& builder, Value weight) {
  const Value transformed = transformAxis(builder, transformAxis(builder, weight, 1), 2);
  const Value signal = builder.broadcast(maskSignal(builder, weight), transformed->sizes());
  return builder.reshape(builder.map(ScalarOp::Add, {transformed, signal}),
                         {16, weight->size(-2), weight->size(-1)});
}

}  // namespace ferrule::passes

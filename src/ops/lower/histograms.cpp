#include "ops/lower/histograms.h"

#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"

namespace ferrule::ops {
namespace {

using enum ScalarOp;

struct Range {
  Tensor low;
  Tensor high;
};

/// The elements as one row per point, with a column per dimension.
Tensor points(Call& call, const Expr& dimensions) {
  const Tensor x = call.tensor("self");
  if (!isFloat(x.dtype()) || isHalf(x.dtype())) {
    refuse("a histogram of ", x.dtype(), " is not supported; convert it to float32");
  }
  return x.reshape({floorDiv(product(x.sizes()), dimensions), dimensions});
}

Tensor coordinate(const Tensor& points, int64_t dimension) {
  return points.slice(1, dimension, 1).flatten();
}

Range constantRange(const Tensor& x, double low, double high) {
  const Tensor wide = x.cast(DType::F64);
  return {wide.full(low, {}), wide.full(high, {})};
}

Range rangeOf(const Tensor& x, const Range& ifEmpty) {
  const Tensor empty = equal(x.index(x.size(0), {}), 0);
  return {select(empty, ifEmpty.low, x.reduce(Min, {0}).cast(DType::F64)),
          select(empty, ifEmpty.high, x.reduce(Max, {0}).cast(DType::F64))};
}

/// Checks a range in F64, and widens it by `margin` if it is a single point.
Range usable(Call& call, const Range& range, double margin, DType dtype) {
  const Tensor extra = equal(range.low, range.high).cast(DType::F64) * margin;
  const Tensor valid =
      lessEqual(range.low, range.high) & ~isInfinite(range.low) & ~isInfinite(range.high);
  call.assertAtRunTime(valid, "the range of a histogram must be finite and in order");
  return {(range.low - extra).cast(dtype), (range.high + extra).cast(dtype)};
}

/// Totals the weights by bin, leaving out the points that are not `inside`.
Tensor tally(const Tensor& bin, const Tensor& inside, const Tensor& weights, const Expr& bins) {
  const Tensor none = weights.cast(DType::F64).full(0.0, {bins + 1});
  const Tensor place = select(inside, bin, bin.index(bins, {}));
  return write(none, locateSlices(none, 0, place), weights, Add).slice(0, 0, bins);
}

Tensor histc(Call& call) {
  call.ignore({"bins"});
  const Tensor x = points(call, 1).flatten();
  const bool fromData = call.number("min") == call.number("max");
  const Range given = constantRange(x, call.number("min"), call.number("max"));
  const auto [low, high] = usable(call, fromData ? rangeOf(x, given) : given, 1, x.dtype());
  const Expr& bins = call.sizes().at(0);
  const Tensor count = x.index(bins, {});
  const Tensor bin = ((x - low) * count.cast(x.dtype()) / (high - low)).cast(DType::I64);
  return tally(minimum(bin, count - 1), lessEqual(low, x) & lessEqual(x, high), x.full(1.0, {}),
               bins)
      .cast(x.dtype());
}

/// As `linspace`, which counts each half from its own end.
Tensor evenEdges(const Range& range, const Expr& bins) {
  const Tensor& low = range.low;
  const Tensor i = low.index(Expr::variable(0, bins + 1), {bins + 1});
  const Tensor count = low.index(bins, {});
  const Tensor step = (range.high - low) / count.cast(low.dtype());
  const Tensor early = less(i, low.index(floorDiv(bins + 1, 2), {}));
  return multiplyAdd(select(early, i, i - count).cast(low.dtype()), step,
                     select(early, low, range.high));
}

/// The edges for a number of bins in each dimension.
std::vector<Tensor> countedEdges(Call& call) {
  const Shape bins = call.sizeList("bins");
  const Tensor all = points(call, std::ssize(bins));
  std::vector<Tensor> edges;
  for (int dimension = 0; dimension < std::ssize(bins); ++dimension) {
    const Tensor x = coordinate(all, dimension);
    Range range = rangeOf(x, constantRange(x, 0, 1));
    if (call.has("range")) {
      const std::vector<double> ends = call.numbers("range");
      range = constantRange(x, ends.at(size_t{2} * dimension), ends.at(size_t{2} * dimension + 1));
    }
    edges.push_back(evenEdges(usable(call, range, 0.5, x.dtype()), bins[dimension]));
  }
  return edges;
}

Tensor densities(const Tensor& totals, const std::vector<Tensor>& edges) {
  Tensor result = totals / totals.reduce(Add, axisRange(0, totals.rank()));
  for (int axis = 0; axis < totals.rank(); ++axis) {
    const Expr& bins = totals.size(axis);
    const Tensor widths = edges[axis].slice(0, 1, bins) - edges[axis].slice(0, 0, bins);
    result = result / widths.cast(DType::F64).along(axis, totals.rank());
  }
  return result;
}

Tensor histogram(Call& call, const std::vector<Tensor>& edges) {
  call.require(call.rank() == std::ssize(edges), "the result needs an axis for each set of edges");
  const Tensor all = points(call, std::ssize(edges));
  Tensor bin = all.index(0, {all.size(0)});
  Tensor inside = equal(bin, 0);
  for (int dimension = 0; dimension < std::ssize(edges); ++dimension) {
    const Tensor x = coordinate(all, dimension);
    const Tensor& edge = edges[dimension];
    const Expr bins = edge.size(0) - 1;
    inside = inside & lessEqual(edge.slice(0, 0, 1), x) & lessEqual(x, edge.slice(0, bins, 1));
    const Tensor count = x.index(bins, {});
    bin = bin * count + minimum(searchSorted(call, edge, x, /*right=*/true), count) - 1;
  }
  const Tensor weights = call.has("weight") ? call.tensor("weight").flatten() : all.full(1.0, {});
  const Tensor totals = tally(bin, inside, weights, product(call.sizes())).reshape(call.sizes());
  return (call.flag("density") ? densities(totals, edges) : totals).cast(call.dtype());
}

Results withEdges(Call& call, const std::vector<Tensor>& edges) {
  return {histogram(call, edges), edges.at(0)};
}

}  // namespace

void addHistograms(OperatorTable& table) {
  table.add("histc", histc);
  table.add("histogram.bin_ct", [](Call& call) { return withEdges(call, countedEdges(call)); });
  table.add("histogram.bins_tensor",
            [](Call& call) { return withEdges(call, call.tensors("bins")); });
  table.add("_histogramdd_bin_edges", [](Call& call) {
    call.ignore({"weight", "density"});
    return countedEdges(call);
  });
  table.add("_histogramdd_from_bin_cts",
            [](Call& call) { return histogram(call, countedEdges(call)); });
  table.add("_histogramdd_from_bin_tensors",
            [](Call& call) { return histogram(call, call.tensors("bins")); });
}

}  // namespace ferrule::ops

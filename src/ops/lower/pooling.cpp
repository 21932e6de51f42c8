// Pools: reductions over a view that has one more axis for each axis of the window.
#include <algorithm>
#include <limits>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// The windows along one axis, in terms of the variables of the result's axes.
struct Span {
  Expr start;
  Expr taps;
  int64_t dilation;
  Expr limit;    ///< taps at or after it, or before 0, are outside the window
  Expr divisor;  ///< this axis's share of an average's divisor
};

using SpanReader = std::vector<Span> (*)(Call& call, const Tensor& x, const Shape& pooled,
                                         int spatial);

std::vector<Span> slidingSpans(Call& call, const Tensor& x, const Shape& pooled, int spatial) {
  call.ignore({"ceil_mode"});  // it only decides the result's sizes
  call.requireElements(x, spatial + 1);
  Shape kernel = call.sizeList("kernel_size");
  if (kernel.size() == 1) kernel = Shape(spatial, kernel.front());
  Shape stride = call.sizeList("stride");
  if (stride.size() == 1) stride = Shape(spatial, stride.front());
  if (stride.empty()) stride = kernel;
  const auto padding = call.perAxis("padding", spatial, 0);
  const auto dilation = call.has("dilation") ? call.perAxis("dilation", spatial, 1)
                                             : std::vector<int64_t>(spatial, 1);
  const bool countPadding = call.has("count_include_pad") && call.flag("count_include_pad");
  const std::vector<Expr> at = axisVariables(pooled);
  std::vector<Span> spans;
  for (int entry = 0; entry < spatial; ++entry) {
    const int axis = x.rank() - spatial + entry;
    const Expr& size = x.size(axis);
    const Expr start = at[axis] * stride.at(entry) - padding[entry];
    const int64_t margin = countPadding ? padding[entry] : 0;
    const Expr divisor = min(start + kernel.at(entry), size + margin) - max(start, -margin);
    spans.push_back({start, kernel[entry], dilation[entry], size, divisor});
  }
  return spans;
}

std::vector<Span> adaptiveSpans(Call& call, const Tensor& x, const Shape& pooled, int spatial) {
  call.ignore({"output_size"});
  // Eager pools to one element with `mean`, which gives NaN for no elements.
  if (product({pooled.end() - spatial, pooled.end()}) != 1) call.requireElements(x, spatial);
  const std::vector<Expr> at = axisVariables(pooled);
  std::vector<Span> spans;
  for (int axis = x.rank() - spatial; axis < x.rank(); ++axis) {
    const Expr& size = x.size(axis);
    const Expr& count = pooled[axis];
    if (const auto taps = exactDiv(size, count)) {
      spans.push_back({at[axis] * *taps, *taps, 1, size, *taps});
      continue;
    }
    const Expr start = floorDiv(at[axis] * size, count);
    const Expr end = ceilDiv((at[axis] + 1) * size, count);
    spans.push_back({start, ceilDiv(size, count) + 1, 1, end, end - start});
  }
  return spans;
}

/// Every window's elements. A tap outside its window repeats the nearest one inside the input.
class Windows {
 public:
  Windows(Call& call, SpanReader readSpans, const Shape& pooled, int spatial)
      : x_(call.operand("self")), pooled_(pooled), sizes_(pooled) {
    call.require(x_.rank() >= spatial && x_.rank() == std::ssize(pooled) && !x_.isEmpty(),
                 "the input has no window to pool");
    spans_ = readSpans(call, x_, pooled, spatial);
    for (const Span& span : spans_) sizes_.push_back(span.taps);
    const std::vector<Expr> at = axisVariables(sizes_);
    index_.assign(at.begin(), at.begin() + x_.rank() - spatial);
    for (int entry = 0; entry < spatial; ++entry) {
      const Span& span = spans_[entry];
      const Expr position = span.start + at[x_.rank() + entry] * span.dilation;
      index_.push_back(clamp(position, 0, span.limit - 1));
      for (const Expr& margin : {position, span.limit - 1 - position}) {
        if (!provablyLessEqual(0, margin)) margins_.push_back(margin);
      }
    }
  }

  Tensor elements() const { return x_.view(sizes_, index_); }

  /// Each element's row-major position in its plane of the input.
  Tensor positions() const {
    Expr position = 0;
    for (int axis = x_.rank() - static_cast<int>(spans_.size()); axis < x_.rank(); ++axis) {
      position = position * x_.size(axis) + index_[axis];
    }
    return x_.index(position, sizes_);
  }

  /// Repeats one value per window for each of its taps.
  Tensor perTap(const Tensor& values) const {
    Shape aligned = pooled_;
    aligned.resize(sizes_.size(), 1);
    return values.reshape(aligned).broadcast(sizes_);
  }

  /// What the sum of each window is divided by to give its average.
  Tensor divisor(Call& call) const {
    if (call.has("divisor_override")) return call.coefficient("divisor_override");
    Expr count = 1;
    for (const Span& span : spans_) count = count * span.divisor;
    return x_.index(count, pooled_).cast(x_.dtype());
  }

  /// Folds each window of `values`, leaving out the taps outside it.
  Tensor fold(ScalarOp op, const Tensor& values) const {
    return masked(op, values).reduce(op, axisRange(x_.rank(), values.rank()));
  }

  /// Adds each tap's value to the element of the input that it stands on, starting from zeros.
  Tensor spread(const Tensor& values) const {
    Positions positions{sizes_, {}};
    for (const Expr& position : index_)
      positions.axes.push_back(x_.index(position, sizes_).value());
    return write(x_.full(0.0, x_.sizes()), positions, masked(ScalarOp::Add, values), ScalarOp::Add);
  }

 private:
  Tensor masked(ScalarOp op, const Tensor& values) const {
    // Without dilation the repeated element is in the window, so it cannot change an extreme.
    const auto dilated = [](const Span& span) { return span.dilation > 1; };
    if (margins_.empty() || (op != ScalarOp::Add && std::ranges::none_of(spans_, dilated)))
      return values;
    Expr margin = margins_.front();
    for (const Expr& other : margins_) margin = min(margin, other);
    return select(lessEqual(0, x_.index(margin, sizes_)), values,
                  values.full(identity(op, values.dtype()), {}));
  }

  Tensor x_;
  Shape pooled_;
  Shape sizes_;  ///< the pooled sizes, then the taps
  std::vector<Span> spans_;
  std::vector<Expr> index_;
  std::vector<Expr> margins_;  ///< a tap is inside its window if none is negative
};

Lowering maxPool(SpanReader readSpans, int spatial) {
  return [=](Call& call) -> Results {
    const Windows windows(call, readSpans, call.sizes(), spatial);
    call.requireElements(call.tensor("self"), spatial + 1);
    const Tensor elements = windows.elements();
    const Tensor peak = windows.fold(ScalarOp::Max, elements);
    if (!call.isUsed(1)) return peak;
    // Eager reports the last NaN, or else the first of the largest elements.

    const Tensor positions = windows.positions();
    const Tensor beyond = positions.full(identity(ScalarOp::Min, DType::I64), {});
    const Tensor hits = select(equal(elements, windows.perTap(peak)), positions, beyond);
    const Tensor lastNan = windows.fold(ScalarOp::Max, select(isNan(elements), positions, 0));
    return {peak, select(isNan(peak), lastNan, windows.fold(ScalarOp::Min, hits))};
  };
}

Lowering averagePool(SpanReader readSpans, int spatial) {
  return [=](Call& call) {
    const Tensor x = call.operand("self");
    call.require(x.rank() >= spatial && x.rank() == call.rank(), "wrong rank");
    if (x.isEmpty()) {
      readSpans(call, x, call.sizes(), spatial);  // which rejects all but the mean of nothing
      return x.full(std::numeric_limits<double>::quiet_NaN(), call.sizes());
    }
    const Windows windows(call, readSpans, call.sizes(), spatial);
    return windows.fold(ScalarOp::Add, windows.elements()) / windows.divisor(call);
  };
}

Lowering averagePoolGradient(SpanReader readSpans, int spatial) {
  return [=](Call& call) {
    const Tensor gradient = call.operand("grad_output");
    const Windows windows(call, readSpans, gradient.sizes(), spatial);
    return windows.spread(windows.perTap(gradient / windows.divisor(call)));
  };
}

Lowering maxPoolGradient(int spatial) {
  return [spatial](Call& call) {
    // The indices say all that the windows do.
    call.ignore({"self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"});
    call.require(call.rank() == spatial + 1 || call.rank() == spatial + 2, "wrong rank");
    const int channels = call.rank() - spatial - 1;
    // [batch, pixels, channels], since channels are innermost in memory after a convolution.
    const auto byPixel = [&](const Tensor& x) {
      call.require(x.rank() == call.rank(), "the ranks differ");
      const Expr pixels = product({x.sizes().end() - spatial, x.sizes().end()});
      const Expr batch = channels == 0 ? 1 : x.size(0);
      return x.reshape({batch, x.size(channels), pixels}).moveAxis(1, 2);
    };
    const Tensor gradient = byPixel(call.operand("grad_output"));
    const Tensor zeros = byPixel(gradient.full(0.0, call.sizes()));
    const Tensor index = checkedIndex(call, byPixel(call.tensor("indices")), zeros.size(1));
    return write(zeros, locateElements(zeros, 1, index), gradient, ScalarOp::Add)
        .moveAxis(2, 1)
        .reshape(call.sizes());
  };
}

}  // namespace

void addPools(OperatorTable& table) {
  for (const int n : {1, 2, 3}) {
    table.add(concat("max_pool", n, "d max_pool", n, "d_with_indices"), maxPool(slidingSpans, n));
    table.add(concat("avg_pool", n, "d"), averagePool(slidingSpans, n));
    table.add(concat("adaptive_max_pool", n, "d"), maxPool(adaptiveSpans, n));
    table.add(concat("adaptive_avg_pool", n, "d"), averagePool(adaptiveSpans, n));
  }
  for (const int n : {2, 3}) {
    table.add(concat("_adaptive_avg_pool", n, "d"), averagePool(adaptiveSpans, n));
    table.add(concat("_adaptive_avg_pool", n, "d_backward"), averagePoolGradient(adaptiveSpans, n));
    table.add(concat("avg_pool", n, "d_backward"), averagePoolGradient(slidingSpans, n));
    table.add(concat("max_pool", n, "d_with_indices_backward"), maxPoolGradient(n));
    table.add(concat("adaptive_max_pool", n, "d_backward"), maxPoolGradient(n));
  }
}

}  // namespace ferrule::ops

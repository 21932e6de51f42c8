// Writes at positions that tensors hold.
#include <algorithm>
#include <map>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// `x[:, mask] = values` needs no count of the chosen positions if all get the same values.
Tensor putByMask(Call& call, const Tensor& x, int first, const Tensor& mask) {
  const int after = x.rank() - first - mask.rank();
  call.require(after >= 0, "too many indices");
  Tensor values = call.tensor("values", x.dtype()).trim(first + 1 + after);
  if (values.rank() > after) {
    Shape sizes = values.sizes();
    const auto chosen = sizes.end() - after - 1;
    if (*chosen != 1) refuse("the number of values assigned through a mask depends on data");
    sizes.insert(sizes.erase(chosen), mask.rank(), 1);
    values = values.reshape(sizes);
  }
  if (call.flag("accumulate")) values = (x.widen() + values.widen()).cast(x.dtype());
  Shape aligned = mask.sizes();
  aligned.resize(mask.rank() + after, 1);
  return select(mask.cast(DType::Bool).reshape(aligned), values, x);
}

std::optional<ScalarOp> accumulation(Call& call) {
  return call.flag("accumulate") ? std::optional(ScalarOp::Add) : std::nullopt;
}

Tensor indexPut(Call& call) {
  const Tensor x = call.tensor("self");
  const auto indices = call.optionalTensors("indices");
  const auto given = [](const std::optional<Tensor>& index) { return index.has_value(); };
  if (std::ranges::count_if(indices, given) == 1) {
    for (int axis = 0; axis < std::ssize(indices); ++axis) {
      if (const auto& mask = indices[axis]; mask && isMask(mask))
        return putByMask(call, x, axis, *mask);
    }
  }
  const Positions positions = locateIndices(call, x);
  const Tensor values =
      call.tensor("values", x.dtype()).trim(static_cast<int>(positions.sizes.size()));
  return write(x, positions, values, accumulation(call));
}

Tensor putFlat(Call& call) {
  const Tensor x = call.tensor("self").flatten();
  const Tensor index = wrappedIndex(call, call.tensor("index").flatten(), x.size(0));
  return write(x, locateSlices(x, 0, index), call.tensor("source").flatten(), accumulation(call))
      .reshape(call.sizes());
}

/// The operation that the `reduce` argument names. A mean starts as a sum.
ScalarOp namedReduction(Call& call) {
  static const std::map<std::string, ScalarOp> kReductions = {
      {"sum", ScalarOp::Add},  {"add", ScalarOp::Add},      {"mean", ScalarOp::Add},
      {"prod", ScalarOp::Mul}, {"multiply", ScalarOp::Mul}, {"amax", ScalarOp::Max},
      {"max", ScalarOp::Max},  {"amin", ScalarOp::Min},     {"min", ScalarOp::Min}};
  const auto found = kReductions.find(call.text("reduce"));
  if (found == kReductions.end()) refuse("reduce=", call.text("reduce"), " is not supported");
  return found->second;
}

/// Combines updates into `x` as the `reduce` and `include_self` arguments say, if there are any.
Tensor writeReducing(Call& call, Tensor x, const Positions& positions, const Tensor& updates,
                     std::optional<ScalarOp> otherwise) {
  if (!call.has("reduce")) return write(x, positions, updates, otherwise);
  const ScalarOp op = onDType(namedReduction(call), x.dtype());
  const bool includeSelf = !call.has("include_self") || call.flag("include_self");
  x = x.widen();
  if (!includeSelf) x = write(x, positions, x.full(identity(op, x.dtype()), {}), std::nullopt);
  const Tensor total = write(x, positions, updates, op);
  if (call.text("reduce") != "mean") return total;
  if (x.dtype() == DType::Bool) refuse("the mean of bool values is not supported");
  const Tensor start = x.full(includeSelf ? 1.0 : 0.0, x.sizes());
  const Tensor hits = write(start, positions, x.full(1.0, {}), ScalarOp::Add);
  const Tensor count = select(equal(hits, 0), 1, hits);
  if (isFloat(x.dtype())) return total / count;
  return total / count - less(map(ScalarOp::Rem, {total, count}), 0).cast(x.dtype());
}

Lowering scatter(std::optional<ScalarOp> combine) {
  return [combine](Call& call) {
    const Tensor x = call.tensor("self").atLeast1d();
    if (call.tensor("index").isEmpty()) {
      call.ignore({"dim", "src", "value", "reduce", "include_self"});
      return x.reshape(call.sizes());
    }
    const int moving = call.axis("dim", x.rank());
    const Tensor index = checkedIndex(call, call.tensor("index").atLeast1d(), x.size(moving));
    const Positions positions = locateElements(x, moving, index);
    Tensor updates = call.tensor(call.declares("src") ? "src" : "value", x.dtype());
    // The source may be larger than the index.
    for (int axis = 0; axis < updates.rank(); ++axis) {
      call.requireLessEqual(positions.sizes.at(axis), updates.size(axis), "index out of range");
      updates = updates.slice(axis, 0, positions.sizes[axis]);
    }
    return writeReducing(call, x, positions, updates, combine).reshape(call.sizes());
  };
}

Lowering writeSlices(std::optional<ScalarOp> combine) {
  return [combine](Call& call) {
    const Tensor x = call.tensor("self").atLeast1d();
    const int axis = call.axis("dim", x.rank());
    const Tensor index = checkedIndex(call, call.tensor("index").atLeast1d(), x.size(axis));
    const Positions positions = locateSlices(x, axis, index);
    Tensor updates = call.tensor("source", x.dtype());
    if (call.has("alpha") && call.asNumber("alpha") != 1.0) {
      updates = updates.widen() * call.operand("alpha");
    }
    return writeReducing(call, x, positions, updates, combine).reshape(call.sizes());
  };
}

/// The chosen positions take the source's elements in order.
Tensor maskedScatter(Call& call) {
  const Shape flat = {product(call.sizes())};
  const Tensor x = call.tensor("self").broadcast(call.sizes()).reshape(flat);
  const Tensor mask = call.tensor("mask", DType::Bool).broadcast(call.sizes()).reshape(flat);
  const Tensor source = call.tensor("source");
  const Expr available = product(source.sizes());
  const Tensor taken = mask.cast(DType::I64).scan(ScalarOp::Add, 0);
  const Tensor values = read(source.reshape({available}), {flat, {(taken - 1).value()}});
  return select(mask, values, x)
      .check(lessEqual(taken, x.index(available, {})), call.failure("index out of range"))
      .reshape(call.sizes());
}

void assertEverywhere(Call& call, const Tensor& condition, std::string_view problem) {
  call.assertAtRunTime(condition.reduce(ScalarOp::Min, axisRange(0, condition.rank())), problem);
}

/// Where each segment starts along `axis`, and then where the last one ends.
Tensor segmentBounds(Call& call, int axis, const Expr& size) {
  if (call.has("offsets")) return call.tensor("offsets", DType::I64);
  const Tensor lengths = call.tensor("lengths", DType::I64);
  Shape one = lengths.sizes();
  one.at(axis) = 1;
  if (!call.flag("unsafe")) {
    const Tensor complete = equal(lengths.reduce(ScalarOp::Add, {axis}), lengths.index(size, {}));
    assertEverywhere(call, complete, "the lengths do not add up to the size of the data");
  }
  const Tensor ends = lengths.scan(ScalarOp::Add, axis);
  return ends.with(call.builder().concatenate({ends.full(0.0, one).value(), ends.value()}, axis));
}

Tensor reduceSegments(Call& call) {
  call.ignore({"unsafe"});  // it only permits leaving out checks
  const Tensor data = call.operand("data");
  const int axis = call.axis("axis", data.rank());
  const Expr& size = data.size(axis);
  const Expr& count = call.sizes().at(axis);
  const Tensor bounds = checkedIndex(call, segmentBounds(call, axis, size), size + 1);
  const Tensor lengths = bounds.slice(axis, 1, count) - bounds.slice(axis, 0, count);
  assertEverywhere(call, lessEqual(0, lengths), "a segment has a negative length");
  const auto resized = [&](Shape sizes, const Expr& length) {
    sizes.at(axis) = length;
    return sizes;
  };
  const auto aligned = [&](const Tensor& x) {
    Shape sizes = x.sizes();
    sizes.resize(data.rank(), 1);
    return x.reshape(sizes);
  };
  // Elements before the first segment and after the last go to a spare place at either end.
  const Tensor none = bounds.full(0.0, resized(bounds.sizes(), size + 1));
  const Tensor marks =
      write(none, locateElements(none, axis, bounds), none.full(1.0, {}), ScalarOp::Add);
  const Tensor places = aligned(marks.scan(ScalarOp::Add, axis).slice(axis, 0, size));
  const ScalarOp op = namedReduction(call);
  const Tensor initial =
      call.has("initial") ? call.operand("initial") : data.full(identity(op, data.dtype()), {});
  const Tensor start = initial.broadcast(resized(data.sizes(), count + 2));
  const Positions positions = locateElements(start, axis, places.broadcast(data.sizes()));
  const Tensor total = write(start, positions, data, op).slice(axis, 1, count);
  if (call.text("reduce") != "mean") return total;
  return total / aligned(call.has("initial") ? maximum(lengths, 1) : lengths).cast(data.dtype());
}

}  // namespace

void addScatters(OperatorTable& table) {
  table.add("index_put _unsafe_index_put", indexPut);
  table.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
            scatter(std::nullopt));
  table.add("put", putFlat);
  table.add("scatter_add", scatter(ScalarOp::Add));
  table.add("index_copy index_reduce", writeSlices(std::nullopt));
  table.add("index_add", writeSlices(ScalarOp::Add));
  table.add("segment_reduce", reduceSegments);
  table.add("masked_scatter", maskedScatter);
}

}  // namespace ferrule::ops

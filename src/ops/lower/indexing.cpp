// Reads and writes at positions that tensors hold.
#include <algorithm>

#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// For each element of a selection, its position along every axis of the indexed tensor.
struct Positions {
  Shape sizes;
  std::vector<Value> axes;
};

enum class Negative : uint8_t { Fails, CountsFromEnd };

Tensor checkedIndex(Call& call, const Tensor& index, const Expr& size, Negative negative) {
  call.require(isInteger(index.dtype()), "indices must be integers");
  if (size == Expr(0) && !index.isEmpty()) refuse("index out of range: the axis is empty");
  Tensor position = index.cast(DType::I64);
  const Tensor limit = index.index(size, {});
  if (negative == Negative::CountsFromEnd) {
    position = select(less(position, 0), position + limit, position);
  }
  return position.check(lessEqual(0, position) & less(position, limit),
                        call.failure("index out of range"));
}

/// Puts `index`, which is broadcast to `block`, at axis `first` of a tensor of `sizes`.
Tensor placed(const Tensor& index, const Shape& block, int first, const Shape& sizes) {
  const std::vector<Expr> at = axisVariables(sizes);
  return index.broadcast(block).view(sizes,
                                     {at.begin() + first, at.begin() + first + std::ssize(block)});
}

/// NumPy's advanced indexing, with checked indices or nothing for each leading axis of `x`. The
/// indices' common shape replaces their axes if those are adjacent, and comes first otherwise.
Positions locate(const Tensor& x, std::vector<std::optional<Tensor>> indices) {
  indices.resize(x.rank());
  Shape block;
  Shape sizes;
  std::vector<int> indexed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (const auto& index = indices[axis]) {
      block = broadcastSizes(block, index->sizes());
      indexed.push_back(axis);
    } else {
      sizes.push_back(x.size(axis));
    }
  }
  const bool adjacent = !indexed.empty() && indexed.back() - indexed.front() < std::ssize(indexed);
  const int first = adjacent ? indexed.front() : 0;
  sizes.insert(sizes.begin() + first, block.begin(), block.end());

  std::vector<Expr> others = axisVariables(sizes);
  others.erase(others.begin() + first, others.begin() + first + std::ssize(block));
  Positions positions{sizes, {}};
  auto next = others.begin();
  for (const auto& index : indices) {
    const Tensor axis = index ? placed(*index, block, first, sizes) : x.index(*next++, sizes);
    positions.axes.push_back(axis.value());
  }
  return positions;
}

/// Whole slices of `x` along one axis.
Positions locateSlices(Call& call, const Tensor& x, int axis, const Tensor& index) {
  std::vector<std::optional<Tensor>> indices(axis + 1);
  indices[axis] = checkedIndex(call, index, x.size(axis), Negative::Fails);
  return locate(x, std::move(indices));
}

/// As `gather` and `scatter`: each element moves along one axis only.
Positions locateElements(Call& call, const Tensor& x) {
  const int moving = call.axis("dim", x.rank());
  const Tensor index = call.tensor("index").atLeast1d();
  call.require(index.rank() == x.rank(), "the index and the input differ in rank");
  Positions positions{index.sizes(), {}};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Tensor along = axis == moving ? checkedIndex(call, index, x.size(axis), Negative::Fails)
                                        : index.positions(axis);
    positions.axes.push_back(along.value());
  }
  return positions;
}

bool isMask(const std::optional<Tensor>& index) {
  return index && (index->dtype() == DType::Bool || index->dtype() == DType::U8);
}

Positions locateAdvanced(Call& call, const Tensor& x) {
  auto indices = call.optionalTensors("indices");
  if (std::ranges::any_of(indices, isMask)) {
    refuse("indexing with a mask gives sizes that depend on data; use torch.where or masked_fill");
  }
  call.require(std::ssize(indices) <= x.rank(), "too many indices");
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    auto& index = indices[axis];
    if (index) index = checkedIndex(call, *index, x.size(axis), Negative::CountsFromEnd);
  }
  return locate(x, std::move(indices));
}

Tensor read(const Tensor& x, const Positions& positions) {
  return x.with(x.builder().gather(x.value(), positions.axes));
}

/// Later updates overwrite earlier ones, unless they are combined.
Tensor write(const Tensor& x, const Positions& positions, const Tensor& updates,
             std::optional<ScalarOp> combine) {
  const DType dtype = combine ? computeType(x.dtype()) : x.dtype();
  if (combine) combine = onDType(*combine, dtype);
  const Value values = updates.cast(dtype).broadcast(positions.sizes).value();
  const bool unique = product(positions.sizes) == Expr(1);
  return x.with(
      x.builder().scatter(x.cast(dtype).value(), values, positions.axes, {combine, unique}));
}

Tensor embedding(Call& call) {
  call.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});  // these shape only the gradient
  const Tensor weight = call.tensor("weight");
  return read(weight, locateSlices(call, weight, 0, call.tensor("indices")));
}

Tensor indexSelect(Call& call) {
  const Tensor x = call.tensor("self").atLeast1d();
  const Tensor index = call.tensor("index").atLeast1d();
  return read(x, locateSlices(call, x, call.axis("dim", x.rank()), index)).reshape(call.sizes());
}

Tensor gather(Call& call) {
  call.ignore({"sparse_grad"});
  const Tensor x = call.tensor("self").atLeast1d();
  return read(x, locateElements(call, x)).reshape(call.sizes());
}

Tensor index(Call& call) {
  const Tensor x = call.tensor("self");
  return read(x, locateAdvanced(call, x));
}

/// Drops leading axes of size 1, which an assignment allows, until at most `rank` are left.
Tensor trimmed(const Tensor& values, int rank) {
  if (values.rank() <= rank) return values;
  return values.reshape(Shape(values.sizes().end() - rank, values.sizes().end()));
}

/// `x[:, mask] = values` needs no count of the chosen positions if all get the same values.
Tensor putByMask(Call& call, const Tensor& x, int first, const Tensor& mask) {
  const int after = x.rank() - first - mask.rank();
  call.require(after >= 0, "too many indices");
  Tensor values = trimmed(call.tensor("values", x.dtype()), first + 1 + after);
  if (values.rank() > after) {
    Shape sizes = values.sizes();
    const auto chosen = sizes.end() - after - 1;
    if (*chosen != Expr(1)) refuse("the number of values assigned through a mask depends on data");
    sizes.insert(sizes.erase(chosen), mask.rank(), 1);
    values = values.reshape(sizes);
  }
  if (call.flag("accumulate")) values = (x.widen() + values.widen()).cast(x.dtype());
  return select(placed(mask.cast(DType::Bool), mask.sizes(), first, x.sizes()), values, x);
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
  const Positions positions = locateAdvanced(call, x);
  const Tensor values =
      trimmed(call.tensor("values", x.dtype()), static_cast<int>(positions.sizes.size()));
  return write(x, positions, values,
               call.flag("accumulate") ? std::optional(ScalarOp::Add) : std::nullopt);
}

/// Combines updates into `x` as the `reduce` and `include_self` arguments say.
Tensor writeReducing(Call& call, Tensor x, const Positions& positions, const Tensor& updates) {
  static const std::map<std::string, ScalarOp> kReductions = {
      {"sum", ScalarOp::Add},  {"add", ScalarOp::Add},      {"mean", ScalarOp::Add},
      {"prod", ScalarOp::Mul}, {"multiply", ScalarOp::Mul}, {"amax", ScalarOp::Max},
      {"amin", ScalarOp::Min}};
  const auto found = kReductions.find(call.text("reduce"));
  if (found == kReductions.end()) refuse("reduce=", call.text("reduce"), " is not supported");
  const ScalarOp op = onDType(found->second, x.dtype());
  const bool includeSelf = !call.has("include_self") || call.flag("include_self");
  x = x.widen();
  if (!includeSelf) x = write(x, positions, x.full(identity(op, x.dtype()), {}), std::nullopt);
  const Tensor total = write(x, positions, updates, op);
  if (found->first != "mean") return total;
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
    const Positions positions = locateElements(call, x);
    Tensor updates = call.tensor(call.declares("src") ? "src" : "value", x.dtype());
    // The source may be larger than the index.
    for (int axis = 0; axis < updates.rank(); ++axis) {
      call.requireLessEqual(positions.sizes.at(axis), updates.size(axis), "index out of range");
      updates = updates.slice(axis, 0, positions.sizes[axis]);
    }
    return (call.has("reduce") ? writeReducing(call, x, positions, updates)
                               : write(x, positions, updates, combine))
        .reshape(call.sizes());
  };
}

Lowering writeSlices(std::optional<ScalarOp> combine) {
  return [combine](Call& call) {
    const Tensor x = call.tensor("self").atLeast1d();
    const Positions positions =
        locateSlices(call, x, call.axis("dim", x.rank()), call.tensor("index").atLeast1d());
    Tensor updates = call.tensor("source", x.dtype());
    if (call.has("alpha") && call.asNumber("alpha") != 1.0) {
      updates = updates.widen() * call.operand("alpha");
    }
    return (call.has("reduce") ? writeReducing(call, x, positions, updates)
                               : write(x, positions, updates, combine))
        .reshape(call.sizes());
  };
}

/// The chosen positions take the source's elements in order.
Tensor maskedScatter(Call& call) {
  const Shape flat = {product(call.sizes())};
  const Tensor x = call.tensor("self").broadcast(call.sizes()).reshape(flat);
  const Tensor mask = call.tensor("mask", DType::Bool).broadcast(call.sizes()).reshape(flat);
  const Tensor source = call.tensor("source");
  const Expr available = product(source.sizes());
  const Tensor taken = x.with(x.builder().scan(ScalarOp::Add, mask.cast(DType::I64).value(), 0));
  const Tensor values =
      source.isEmpty() ? x : read(source.reshape({available}), {flat, {(taken - 1).value()}});
  return select(mask, values, x)
      .check(lessEqual(taken, x.index(available, {})), call.failure("index out of range"))
      .reshape(call.sizes());
}

}  // namespace

void addIndexing(OperatorTable& table) {
  table.add("embedding", embedding);
  table.add("index_select", indexSelect);
  table.add("gather", gather);
  table.add("index.Tensor _unsafe_index.Tensor", index);
  table.add("index_put _unsafe_index_put", indexPut);
  table.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
            scatter(std::nullopt));
  table.add("scatter_add", scatter(ScalarOp::Add));
  table.add("index_copy index_reduce", writeSlices(std::nullopt));
  table.add("index_add", writeSlices(ScalarOp::Add));
  table.add("masked_scatter", maskedScatter);
}

}  // namespace ferrule::ops

// Operators that only rearrange elements. Values have no strides, so a copy is a view too.
#include <algorithm>

#include "ops/lower/parts.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// Most prims call their operand `a`.
Tensor source(Call& call) { return call.tensor(call.declares("a") ? "a" : "self"); }

Tensor same(Call& call) {
  call.readTensorOptions();
  return source(call);
}

Tensor converted(Call& call) { return same(call).cast(call.dtype()); }

/// The declared result says all that the named arguments do.
Lowering reshape(std::vector<Call::Name> implied) {
  return [implied = std::move(implied)](Call& call) {
    for (const Call::Name name : implied) call.ignore({name});
    return source(call).reshape(call.sizes());
  };
}

Tensor expand(Call& call) {
  call.ignore({"size", "implicit"});
  return source(call).broadcast(call.sizes());
}

Tensor broadcastInDim(Call& call) {
  call.ignore({"shape"});
  const Tensor x = source(call);
  const std::vector<int> axes = call.axes("broadcast_dimensions", call.rank());
  call.require(std::ssize(axes) == x.rank() && std::ranges::is_sorted(axes), "wrong dimensions");
  Shape aligned(call.rank(), 1);
  for (int axis = 0; axis < x.rank(); ++axis) aligned[axes[axis]] = x.size(axis);
  return x.reshape(aligned).broadcast(call.sizes());
}

Lowering permute(Call::Name order) {
  return [order](Call& call) {
    const Tensor x = source(call);
    const std::vector<int> axes = call.axes(order, x.rank());
    call.require(std::ssize(axes) == x.rank(), "the order does not name every axis");
    return x.permute(axes);
  };
}

Tensor transpose(Call& call) {
  const Tensor x = source(call).atLeast1d();
  std::vector<int> order = axisRange(0, x.rank());
  std::swap(order[call.axis("dim0", x.rank())], order[call.axis("dim1", x.rank())]);
  return x.permute(order).reshape(call.sizes());
}

Tensor transposeMatrix(Call& call) {
  const Tensor x = source(call);
  return x.rank() < 2 ? x : x.permute({1, 0});
}

Lowering part(PartLocator locate) {
  return [locate](Call& call) {
    const Tensor x = source(call);
    return x.view(call.sizes(), locate(call, x, call.sizes()));
  };
}

Tensor asStrided(Call& call) {
  const Tensor x = source(call);
  const Expr position = locateStrided(call, x, call.sizes());
  return x.view(call.sizes(), unflatten(position, x.sizes()));
}

Results split(Call& call) {
  call.ignore({"split_size", "split_sizes"});
  const Tensor x = source(call);
  const int axis = call.axis("dim", x.rank());
  std::vector<Tensor> parts;
  Expr start = 0;
  for (size_t result = 0; result < call.resultCount(); ++result) {
    const Expr& length = call.sizes(result).at(axis);
    parts.push_back(x.slice(axis, start, length));
    start = start + length;
  }
  call.require(mayEqual(start, x.size(axis)), "the parts do not add up");
  return parts;
}

Results unbind(Call& call) {
  const Tensor x = source(call);
  const int axis = call.axis("dim", x.rank());
  const auto count = static_cast<int64_t>(call.resultCount());
  call.requireLessEqual(count, x.size(axis), "index out of range");
  std::vector<Tensor> parts;
  parts.reserve(count);
  for (int64_t position = 0; position < count; ++position) {
    parts.push_back(x.slice(axis, position, 1).reshape(call.sizes(position)));
  }
  return parts;
}

Tensor flip(Call& call) {
  const Tensor x = source(call);
  return x.flip(call.axes("dims", x.rank()));
}

Tensor repeat(Call& call) {
  call.ignore({"repeats"});
  const Tensor x = source(call);
  call.require(x.rank() <= call.rank() && !x.isEmpty(), "the result is no repetition");
  const std::vector<Expr> at = axisVariables(call.sizes());
  std::vector<Expr> index(at.end() - x.rank(), at.end());
  for (int axis = 0; axis < x.rank(); ++axis) index[axis] = mod(index[axis], x.size(axis));
  return x.view(call.sizes(), index);
}

Tensor roll(Call& call) {
  const Tensor x = source(call);
  const Shape shifts = call.sizeList("shifts");
  std::vector<int64_t> dims = call.integers("dims");
  const Tensor rolled = dims.empty() ? x.flatten() : x.atLeast1d();
  if (dims.empty()) dims = {0};
  call.require(shifts.size() == dims.size(), "shifts and dims differ in length");
  std::vector<Expr> index = axisVariables(rolled.sizes());
  for (size_t entry = 0; entry < dims.size(); ++entry) {
    const int axis = call.normalizeAxis(dims[entry], rolled.rank());
    const Expr& size = rolled.size(axis);
    index[axis] = mod(index[axis] + mod(-shifts[entry], size), size);
  }
  return rolled.view(rolled.sizes(), index).reshape(x.sizes());
}

Tensor unfold(Call& call) {
  call.ignore({"size"});
  const Tensor x = source(call);
  const int axis = call.axis("dimension", x.rank());
  const Expr step = call.size("step");
  if (x.rank() == 0) return x.reshape(call.sizes());
  call.require(call.rank() == x.rank() + 1, "the ranks differ");
  call.requireLessEqual(1, step, "step below 1");
  call.requireLessEqual((call.sizes()[axis] - 1) * step + call.sizes().back(), x.size(axis),
                        "index out of range");
  std::vector<Expr> index = axisVariables(call.sizes());
  index[axis] = index[axis] * step + index.back();
  index.pop_back();
  return x.view(call.sizes(), index);
}

DType integerAsWideAs(DType dtype) {
  if (byteSize(dtype) == 1) return DType::I8;
  if (byteSize(dtype) == 2) return DType::I16;
  return byteSize(dtype) == 4 ? DType::I32 : DType::I64;
}

Tensor bitcast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype || byteSize(dtype) == 1) return x.cast(dtype);
  return x.with(x.builder().add(prim::Map{ScalarOp::Bitcast}, {x.value()}, {dtype, x.sizes()}));
}

/// Splits each integer into narrower ones along the last axis, the lowest bits first.
Tensor splitBits(const Tensor& x, DType part, const Shape& sizes) {
  const int parts = byteSize(x.dtype()) / byteSize(part);
  std::vector<Expr> index = axisVariables(sizes);
  const Tensor shift = x.index(mod(index.back(), parts) * 8 * byteSize(part), sizes);
  index.back() = floorDiv(index.back(), parts);
  return map(ScalarOp::ShiftRight, {x.view(sizes, index), shift.cast(x.dtype())}).cast(part);
}

Tensor joinBits(const Tensor& x, DType whole, const Shape& sizes) {
  const int parts = byteSize(whole) / byteSize(x.dtype());
  const int width = 8 * byteSize(x.dtype());
  Tensor joined = x.cast(whole).full(int64_t{0}, sizes);
  const Tensor mask = joined.full((int64_t{1} << width) - 1, {});
  for (int part = 0; part < parts; ++part) {
    std::vector<Expr> index = axisVariables(sizes);
    index.back() = index.back() * parts + part;
    const Tensor bits = x.view(sizes, index).cast(whole) & mask;
    joined = joined | map(ScalarOp::ShiftLeft, {bits, part * width});
  }
  return joined;
}

/// The same bytes as another dtype. Every processor that Ferrule runs on is little-endian.
Tensor reinterpret(Call& call) {
  call.ignore({"dtype"});
  const Tensor x = source(call);
  const Tensor bits = bitcast(x, integerAsWideAs(x.dtype()));
  const DType to = integerAsWideAs(call.dtype());
  if (bits.dtype() == to) return bitcast(bits, call.dtype());
  call.require(x.rank() == call.rank() && x.rank() > 0, "there is no last axis to resize");
  call.requireLessEqual(call.sizes().back() * byteSize(to), x.size(-1) * byteSize(x.dtype()),
                        "index out of range");
  const auto regroup = byteSize(to) < byteSize(x.dtype()) ? splitBits : joinBits;
  return bitcast(regroup(bits, to, call.sizes()), call.dtype());
}

/// Capture has checked the sizes and strides, and they are assumed at every call.
Results assertMetadata(Call& call) {
  call.ignore({"size", "stride"});
  const DType dtype = source(call).dtype();
  call.require(!call.has("dtype") || call.text("dtype") == name(dtype), "the dtype differs");
  call.readTensorOptions();
  return std::vector<Tensor>();
}

}  // namespace

void addViews(OperatorTable& table) {
  table.add(
      "alias alias_copy detach detach_copy clone lift_fresh lift_fresh_copy prims.clone "
      "prims.view_of prims.device_put",
      same);
  table.add("_to_copy prims.convert_element_type", converted);
  table.add("view view_copy _unsafe_view", reshape({"size"}));
  table.add("view.dtype view_copy.dtype", reinterpret);
  table.add("reshape prims.reshape", reshape({"shape"}));
  table.add("_reshape_alias _reshape_alias_copy prims.copy_strided", reshape({"size", "stride"}));
  table.add(
      "squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims "
      "unsqueeze unsqueeze_copy prims.squeeze",
      reshape({"dim", "dimensions"}));
  table.add("prims.collapse prims.collapse_view", reshape({"start", "end"}));
  table.add("prims.split_dim", reshape({"dim", "outer_length"}));
  table.add("expand expand_copy", expand);
  table.add("prims.broadcast_in_dim", broadcastInDim);
  table.add("permute permute_copy", permute("dims"));
  table.add("prims.transpose", permute("permutation"));
  table.add("transpose.int transpose_copy.int", transpose);
  table.add("t t_copy", transposeMatrix);
  table.add("slice.Tensor slice_copy.Tensor", part(locateSlice));
  table.add("select.int select_copy.int", part(locateSelection));
  table.add("diagonal diagonal_copy", part(locateDiagonal));
  table.add("as_strided as_strided_copy", asStrided);
  table.add(
      "split.Tensor split_copy.Tensor unsafe_split.Tensor split_with_sizes "
      "split_with_sizes_copy unsafe_split_with_sizes",
      split);
  table.add("unbind.int unbind_copy.int", unbind);
  table.add("flip prims.rev", flip);
  table.add("repeat", repeat);
  table.add("roll", roll);
  table.add("unfold unfold_copy", unfold);
  table.add("_assert_tensor_metadata", assertMetadata);
}

}  // namespace ferrule::ops

// Goes down from the dense value for as long as its operands are as large as the whole matrix, and
// repeats their work on the entries alone. What it passes is left unused, and so is never computed.
#include "ops/sparse/sample.h"

#include <algorithm>
#include <map>

#include "ops/sparse/rearrange.h"

namespace ferrule::ops {
namespace {

/// Bounds the recursion. A value further down is computed whole.
constexpr int kDeepest = 1000;

bool uses(const std::vector<Expr>& index, int variable) {
  return std::ranges::any_of(index, [&](const Expr& expr) { return expr.uses(variable); });
}

class Sampler {
 public:
  Sampler(SparseTensors& known, const Sparse& x) : known_(known), x_(x) {}

  /// `index` is written in the axis variables of `domain`, which has the tensor's sizes and then
  /// those of the axes that are being folded. The result has these after the values' sizes.
  Tensor at(Value value, const Shape& domain, const std::vector<Expr>& index, int depth) {
    const auto key = std::tuple(value->id, domain, index);
    if (const auto found = made_.find(key); found != made_.end()) return found->second;
    return made_.emplace(key, compute(value, domain, index, depth)).first->second;
  }

 private:
  Tensor compute(Value value, const Shape& domain, const std::vector<Expr>& index, int depth) {
    const std::vector<Value>& operands = value->operands;
    GraphBuilder& builder = x_.values.builder();
    if (value->is<prim::Constant>()) {
      return x_.values.with(builder.add(value->primitive, {}, {value->dtype(), sizesOn(domain)}));
    }
    if (!spansMatrix(index) || depth > kDeepest) return gathered(value, domain, index);
    if (const auto* view = value->as<prim::View>()) {
      return at(operands[0], domain, atIndex(view->index, index), depth + 1);
    }
    if (value->is<prim::Map, prim::Check>()) {
      std::vector<Value> sampled;
      sampled.reserve(operands.size());
      for (const Value operand : operands) {
        sampled.push_back(at(operand, domain, index, depth + 1).value());
      }
      return x_.values.with(
          builder.add(value->primitive, sampled, {value->dtype(), sizesOn(domain)}));
    }
    if (const auto* reduce = value->as<prim::Reduce>()) {
      Shape wider = domain;
      std::vector<Expr> inner = index;
      for (int axis = value->rank(); axis < operands[0]->rank(); ++axis) {
        inner.push_back(extend(wider, operands[0]->size(axis)));
      }
      const Tensor terms = at(operands[0], wider, inner, depth + 1);
      return terms.reduce(reduce->op, axisRange(terms.rank() - reduce->axes, terms.rank()));
    }
    return value->is<prim::Matmul>() ? product(value, domain, index)
                                     : gathered(value, domain, index);
  }

  static Expr extend(Shape& domain, const Expr& size) {
    domain.push_back(size);
    return Expr::variable(static_cast<int>(domain.size()) - 1, size);
  }

  int rank() const { return x_.format.rank() + denseAxes(); }
  int denseAxes() const { return x_.values.rank() - 1 - static_cast<int>(x_.format.block.size()); }

  Shape sizesOn(const Shape& domain) const {
    Shape sizes = x_.values.sizes();
    sizes.insert(sizes.end(), domain.begin() + rank(), domain.end());
    return sizes;
  }

  bool spansMatrix(const std::vector<Expr>& index) const {
    const std::vector<int> axes =
        axisRange(std::max(x_.format.denseLevels - 1, 0), x_.format.rank());
    return std::ranges::count_if(axes, [&](int axis) { return uses(index, axis); }) > 1;
  }

  Tensor gathered(Value value, const Shape& domain, const std::vector<Expr>& index) const {
    const Tensor source = x_.values.with(value).view(domain, index);
    const Shape sizes = sizesOn(domain);
    const std::vector<Expr> at = axisVariables(sizes);
    const auto blockAxes = static_cast<int>(x_.format.block.size());
    const int firstBlocked = x_.format.rank() - blockAxes;
    std::vector<Value> places;
    for (int axis = 0; axis < source.rank(); ++axis) {
      Tensor place = source.index(0, sizes);
      if (axis >= x_.format.rank()) {
        place = source.index(at[1 + axis - firstBlocked], sizes);
      } else if (uses(index, axis)) {
        place = coordinate(axis).view(sizes, {at[0]});
        if (axis >= firstBlocked) {
          place = place * source.index(x_.format.block[axis - firstBlocked], {}) +
                  source.index(at[1 + axis - firstBlocked], sizes);
        }
      }
      places.push_back(place.value());
    }
    return source.with(source.builder().gather(source.value(), places));
  }

  Tensor coordinate(int axis) const {
    if (x_.format.denseLevels != 1 || axis != x_.format.order.front()) {
      return listed(x_).coordinate(axis);
    }
    const TensorType type{DType::I64, {x_.count()}};
    return x_.values.with(
        x_.values.builder().add(prim::Owners{x_.name()}, {x_.positions.value()}, type));
  }

  Tensor product(Value matmul, const Shape& domain, const std::vector<Expr>& index) {
    Shape wider = domain;
    const Expr k = extend(wider, matmul->operands[0]->size(-1));
    const int last = matmul->rank() - 1;
    const Tensor a = x_.values.with(matmul->operands[0]);
    const Tensor b = x_.values.with(matmul->operands[1]).moveAxis(last, last - 1);
    std::vector<Expr> inA = index;
    std::vector<Expr> inB = index;
    inB[last - 1] = index[last];
    inA[last] = inB[last] = k;
    if (x_.format.denseLevels > 0 && std::ssize(domain) == x_.format.rank()) {
      const int outer = x_.format.order.end()[-2];
      const int inner = x_.format.order.back();
      if (!uses(inA, inner) && !uses(inB, outer)) return rowByRow(a, inA, b, inB, wider);
      if (!uses(inB, inner) && !uses(inA, outer)) return rowByRow(b, inB, a, inA, wider);
    }
    const auto rows = [&](const Tensor& x, const std::vector<Expr>& at) {
      return gathered(x.builder().add(prim::Copy{true}, {x.value()}, x.value()->type), wider, at);
    };
    const Tensor terms = rows(a, inA) * rows(b, inB);
    return terms.reduce(ScalarOp::Add, {terms.rank() - 1});
  }

  /// [blocks of the whole batch, one block, depth] of a factor that varies along this axis.
  Tensor factor(const Tensor& x, const std::vector<Expr>& index, Shape domain, int axis) const {
    const int first = x_.format.rank() - 2;
    const Expr length = x_.format.block.empty() ? 1 : x_.format.block[axis - first];
    domain[axis == first ? first + 1 : first] = 1;
    const Expr blocks = ferrule::product({domain.begin(), domain.begin() + first}) * x_.grid[axis];
    return x.view(domain, index).reshape({blocks, length, domain.back()});
  }

  /// `a` varies along the dense level, and `b` along the compressed one.
  Tensor rowByRow(const Tensor& a, const std::vector<Expr>& inA, const Tensor& b,
                  const std::vector<Expr>& inB, const Shape& domain) {
    const int outer = x_.format.order.end()[-2];
    const int inner = x_.format.order.back();
    const Tensor left = factor(a, inA, domain, outer);
    const Tensor right = factor(b, inB, domain, inner);
    Tensor coordinates = x_.coordinates.front();
    if (x_.format.denseLevels == 1) {
      known_.validatedByKernel(x_);
    } else {
      Sparse list = listed(x_);
      Shape extents = list.levelExtents();
      extents.erase(extents.end() - 2);
      list.coordinates.erase(list.coordinates.end() - 2);
      coordinates = linearIndex(a, list.coordinates, extents);
    }
    const Tensor blocks = a.with(
        a.builder().add(prim::SampledMatmul{x_.name()},
                        {x_.positions.value(), coordinates.value(), left.value(), right.value()},
                        {a.dtype(), {x_.count(), left.size(1), right.size(1)}}));
    return (outer < inner ? blocks : blocks.permute({0, 2, 1})).reshape(x_.values.sizes());
  }

  SparseTensors& known_;
  const Sparse& x_;
  std::map<std::tuple<int, Shape, std::vector<Expr>>, Tensor> made_;
};

}  // namespace

Tensor sample(SparseTensors& known, const Sparse& x, const Tensor& dense) {
  return Sampler(known, x).at(dense.value(), dense.sizes(), axisVariables(dense.sizes()), 0);
}

}  // namespace ferrule::ops

// Products with compressed rows go to the tuned primitives. All else is a list of terms, one for
// each point at which the sparse operands meet, which are gathered, multiplied and scattered.
#include "ops/sparse/contract.h"

#include <algorithm>

#include "graph/analysis.h"
#include "graph/sparse_product.h"
#include "ops/lower/positions.h"
#include "ops/sparse/labelled.h"
#include "ops/sparse/rearrange.h"
#include "ops/sparse/walk.h"

namespace ferrule::ops {
namespace {

// Labels of this file's own: the terms, the places within a block, and each operand's entries.
constexpr char kTerm = '#';
constexpr char kFirstWithinBlock = '(';
constexpr char kFirstEntry = '0';
constexpr size_t kMostSparseOperands = 8;

/// Whether the indices are known with the weights, so that rearranging them costs a call nothing.
bool isFrozen(const Sparse& x) {
  const std::vector<Known> known = whenKnown(x.values.builder().graph());
  const auto early = [&](const Tensor& array) { return known[array.value()->id] != Known::AtCall; };
  return early(x.positions) && std::ranges::all_of(x.coordinates, early);
}

/// Whether a word for each row or column would take far more memory than the tensor does.
bool isMostlyEmpty(const Sparse& x) {
  constexpr int64_t kAffordable = 1 << 24;
  return std::ranges::any_of(x.grid, [&](const Expr& extent) {
    return extent.hint() > std::max(kAffordable, x.count().hint());
  });
}

/// The axes of `labels` that have one of `first`, and then the others, each in the given order.
std::vector<int> axesLedBy(const Sparse& x, const std::string& labels, const std::string& first) {
  std::vector<int> order = x.format.order;
  std::ranges::stable_partition(order, [&](int axis) { return has(first, labels[axis]); });
  return order;
}

class Contraction {
 public:
  /// With `keepsBlocks`, the block of a lone sparse operand is treated as two more dense axes.
  Contraction(SparseTensors& known, Equation equation, bool keepsBlocks)
      : known_(known), op_(equation.op), result_(equation.result) {
    for (size_t i = 0; i < equation.operands.size(); ++i) {
      const std::string& labels = equation.labels[i];
      if (const auto* x = std::get_if<Sparse>(&equation.operands[i])) {
        sparse_.push_back(*x);
        indexed_.push_back(labels.substr(0, x->format.rank()));
        inner_.push_back(labels.substr(x->format.rank()));
      } else {
        dense_.push_back({std::get<Tensor>(equation.operands[i]), labels});
      }
    }
    if (sparse_.empty() || sparse_.size() > kMostSparseOperands) {
      refuse("it takes from 1 to ", kMostSparseOperands, " sparse operands");
    }
    keepsBlocks = keepsBlocks && sparse_.size() == 1 && !repeats(indexed_[0] + inner_[0]);
    for (Sparse& x : sparse_) {
      if (!keepsBlocks && !x.format.block.empty()) x = unblocked(x);
      const bool linear = op_ == ScalarOp::Add;
      if (!linear && !x.distinct) x = ordered(x, x.format, anyCount(x.count()));
    }
    findExtents();
    resultSizes_ = extents_(result_);
    if (keepsBlocks) splitBlocks();
  }

  Tensor toDense() {
    if (multipliesMatrices()) {
      const Sparse product = multiplyMatrices(result_[0], DType::I64, anyCount(sparse_[0].count()));
      return contractToDense(known_, {{product}, {result_}, result_});
    }
    const std::optional<Tensor> tuned = rowByRow();
    return (tuned ? *tuned : scattered()).reshape(resultSizes_);
  }

  Sparse toSparse(const Format& wanted, DType indexType, const Measurer& measure) {
    if (wanted.rank() == 2 && multipliesMatrices()) {
      const Measurer counts = wanted.block.empty() ? measure : anyCount(sparse_[0].count());
      return multiplyMatrices(result_[wanted.order.front()], indexType, counts);
    }
    if (sparse_.size() == 1 && repeats(indexed_[0])) refuse("a sparse diagonal is not supported");
    const Labelled all = terms();
    const std::string indexed = result_.substr(0, wanted.rank());
    const std::string trailing = result_.substr(wanted.rank());
    if (!among(trailing, bound_).empty()) refuse("a sparse axis cannot become a dense one");
    const std::string points = kTerm + without(indexed, bound_);
    std::vector<Tensor> coordinates;
    for (const char label : indexed) coordinates.push_back(place(label, points).flatten());
    std::vector<std::string> groups = {points};
    for (const char label : trailing) groups.emplace_back(1, label);
    return listOf(extents_(indexed), coordinates, extents_.merge(all, groups));
  }

 private:
  void findExtents() {
    for (size_t i = 0; i < sparse_.size(); ++i) {
      const Sparse& x = sparse_[i];
      Shape sizes = x.grid;
      for (size_t j = 0; j < x.format.block.size(); ++j) {
        Expr& size = sizes[sizes.size() - x.format.block.size() + j];
        size = size * x.format.block[j];
      }
      sizes.insert(sizes.end(), x.values.sizes().end() - std::ssize(inner_[i]),
                   x.values.sizes().end());
      const std::string labels = indexed_[i] + inner_[i];
      for (size_t axis = 0; axis < labels.size(); ++axis) match(labels[axis], sizes.at(axis));
    }
    for (Labelled& x : dense_) {
      for (int axis = 0; axis < x.tensor.rank(); ++axis) match(x.labels[axis], x.tensor.size(axis));
      x.tensor = x.tensor.broadcast(extents_(x.labels));
    }
  }

  void match(char label, const Expr& size) {
    extents_.add(label, size);
    const Expr excess = size - extents_({label}).front();
    FERRULE_CHECK(excess.constant().value_or(0) == 0, "the sizes of ", label, " differ");
    builder().assume(min(excess, -excess), "mismatch of sizes in a sparse product");
  }

  void splitBlocks() {
    const Sparse& x = sparse_.front();
    const size_t first = x.grid.size() - x.format.block.size();
    for (size_t i = 0; i < x.format.block.size(); ++i) {
      const char label = indexed_[0][first + i];
      const auto within = static_cast<char>(kFirstWithinBlock + i);
      extents_.replace(label, x.grid[first + i]);
      extents_.add(within, x.format.block[i]);
      inner_[0].insert(i, 1, within);
      const auto split = [&](std::string& labels) {
        for (size_t at = 0; at < labels.size(); ++at) {
          if (labels[at] == label) labels.insert(at + 1, 1, within);
        }
      };
      split(result_);
      for (Labelled& operand : dense_) {
        split(operand.labels);
        operand.tensor = operand.tensor.reshape(extents_(operand.labels));
      }
    }
  }

  GraphBuilder& builder() const { return sparse_.front().values.builder(); }

  // Sparse times sparse.

  bool multipliesMatrices() const {
    if (sparse_.size() != 2 || !dense_.empty() || op_ != ScalarOp::Add) return false;
    if (std::ranges::any_of(sparse_, isMostlyEmpty)) return false;
    const auto isFactor = [&](size_t i) {
      return indexed_[i].size() == 2 && inner_[i].empty() &&
             among(indexed_[i], result_).size() == 1;
    };
    return result_.size() == 2 && isFactor(0) && isFactor(1) &&
           without(indexed_[0], result_).size() == 1 &&
           without(indexed_[0], result_) == without(indexed_[1], result_);
  }

  CompressedRows rowsOf(size_t operand, char label) {
    Sparse x = sparse_[operand];
    const Format format{axesLedBy(x, indexed_[operand], {label}), 1};
    if (x.format == format) {
      known_.validatedByKernel(x);
    } else {
      x = grouped(x, format);
    }
    return {x.positions.value(), x.coordinates.front().value(), x.values.value(), x.name()};
  }

  /// The result is compressed along the axis of `rowLabel`.
  Sparse multiplyMatrices(char rowLabel, DType indexType, const Measurer& measure) {
    const size_t left = has(indexed_[0], rowLabel) ? 0 : 1;
    const CompressedRows a = rowsOf(left, rowLabel);
    const CompressedRows b = rowsOf(1 - left, without(indexed_[0], result_).front());
    const Tensor& like = sparse_.front().values;
    const CompressedRows rows =
        multiplyRows(builder(), a, b, extents_(without(result_, {rowLabel})).front(), indexType,
                     [&](Value count) { return measure(like.with(count)); });
    const int outer = result_[0] == rowLabel ? 0 : 1;
    return {{{outer, 1 - outer}, 1},
            extents_(result_),
            like.with(rows.positions),
            {like.with(rows.coordinates)},
            like.with(rows.values)};
  }

  // Sparse times dense, and sums, where each row of entries gives one slice of the result.

  std::optional<Tensor> rowByRow() {
    const std::string& indexed = indexed_.front();
    const std::string& inner = inner_.front();
    if (sparse_.size() != 1 || dense_.size() > 1 || repeats(indexed + inner)) return std::nullopt;
    Sparse x = sparse_.front();
    const Format format{axesLedBy(x, indexed, result_),
                        static_cast<int>(among(indexed, result_).size()), x.format.block};
    if (format.denseLevels == 0 || format.denseLevels == format.rank()) return std::nullopt;
    if (x.format != format) {
      if (!(x.sorted && x.format.order == format.order) && !isFrozen(x)) return std::nullopt;
      x = grouped(x, format);
    }
    std::string rows;
    for (int level = 0; level < format.denseLevels; ++level) rows += indexed[format.order[level]];
    const std::string other = dense_.empty() ? "" : dense_.front().labels;
    const std::string heads = among(among(inner, result_), other);
    const std::string own = without(among(inner, result_), other);
    const std::string columns = without(among(other, result_), indexed + inner);
    const std::string depth = without(inner + other, indexed + result_);

    extents_.replace(kTerm, x.count());
    Tensor values = extents_.merge({x.values, kTerm + inner}, {{kTerm}, heads, own, depth});
    std::vector<Value> operands = {x.positions.value(), values.value()};
    if (dense_.empty()) {
      operands.back() = values.reduceKeeping(op_, {3}).value();
    } else {
      const std::string gathered = among(other, indexed);
      operands.push_back(lookUp(x, gathered).value());
      operands.push_back(extents_.merge(dense_.front(), {gathered, heads, depth, columns}).value());
    }
    const Shape sizes = {x.rows(), values.size(1), values.size(2), product(extents_(columns))};
    Tensor result =
        values.with(builder().add(prim::SparseMatmul{onDType(op_, values.dtype()), x.name()},
                                  operands, {values.dtype(), sizes}));
    if (op_ != ScalarOp::Add) {
      const Tensor isEmpty =
          equal(x.positions.slice(0, 0, x.rows()), x.positions.slice(0, 1, x.rows()));
      result = select(isEmpty.along(0, result.rank()), 0, result);
    }
    const std::string labels = rows + heads + own + columns;
    return extents_.spread({result.reshape(extents_(labels)), labels}, result_);
  }

  /// For each entry, the row of a dense operand whose leading axes have these labels.
  Tensor lookUp(const Sparse& x, const std::string& labels) {
    const std::string& indexed = indexed_.front();
    if (x.coordinates.size() == 1 && labels == std::string{indexed[x.format.order.back()]}) {
      known_.validatedByKernel(x);
      return x.coordinates.front();
    }
    const Sparse list = listed(x);
    std::vector<Tensor> coordinates;
    for (const char label : labels) {
      coordinates.push_back(list.coordinate(static_cast<int>(indexed.find(label))));
    }
    return linearIndex(x.values, coordinates, extents_(labels));
  }

  // The general way.

  /// Finds the points at which the sparse operands meet, and returns all the factors.
  std::vector<Labelled> bind() {
    std::vector<Labelled> factors = dense_;
    if (sparse_.size() == 1) {
      bound_ = among(indexed_[0], indexed_[0]);
      extents_.replace(kTerm, sparse_[0].count());
      factors.insert(factors.begin(), {sparse_[0].values, kTerm + inner_[0]});
      return factors;
    }
    if (std::ranges::any_of(indexed_, repeats)) refuse("a sparse diagonal is not supported");
    const Visits visits = meet(sparse_, indexed_, bound_);
    std::vector<Value> places = visits.coordinates;
    extents_.replace(kTerm, visits.count);
    for (size_t i = 0; i < sparse_.size(); ++i) {
      bound_ += static_cast<char>(kFirstEntry + i);
      extents_.add(bound_.back(), sparse_[i].count());
      places.push_back(visits.entries[i]);
      factors.insert(factors.begin() + static_cast<ptrdiff_t>(i),
                     {sparse_[i].values, bound_.back() + inner_[i]});
    }
    for (size_t i = 0; i < places.size(); ++i) {
      places_.emplace(bound_[i], sparse_[0].values.with(places[i]));
    }
    return factors;
  }

  /// The position along a label of each element of a tensor with the axes `labels`.
  Tensor place(char label, const std::string& labels) {
    const Shape sizes = extents_(labels);
    if (!has(bound_, label)) {
      return sparse_[0].values.index(axisVariables(sizes).at(labels.find(label)), sizes);
    }
    // A lone operand's coordinates are worked out only if they are needed.
    const Tensor coordinate =
        places_.contains(label)
            ? places_.at(label)
            : listed(sparse_[0]).coordinate(static_cast<int>(indexed_[0].find(label)));
    return extents_.spread({coordinate, {kTerm}}, labels);
  }

  Positions places(const std::string& wanted, const std::string& labels) {
    Positions positions{extents_(labels), {}};
    for (const char label : wanted) positions.axes.push_back(place(label, labels).value());
    return positions;
  }

  Tensor onTerms(const Labelled& factor, const std::string& labels) {
    const std::string gathered = among(factor.labels, bound_);
    if (gathered.empty()) return extents_.spread(factor, labels);
    const std::string order = gathered + without(among(labels, factor.labels), bound_);
    Tensor source = extents_.spread(factor, order);
    if (order.size() > gathered.size()) {
      source = source.with(builder().add(prim::Copy{true}, {source.value()}, source.value()->type));
    }
    return read(source, places(order, labels));
  }

  /// The terms along the first axis, with the result's other labels. All else is folded.
  Labelled terms() {
    const std::vector<Labelled> factors = bind();
    std::string all;
    for (const Labelled& factor : factors) all += factor.labels;
    const std::string kept = kTerm + without(result_, bound_);
    const std::string labels = kept + without(all, bound_ + kept);
    Tensor product = onTerms(factors.front(), labels);
    for (size_t i = 1; i < factors.size(); ++i) product = product * onTerms(factors[i], labels);
    for (size_t axis = 0; sparse_.size() == 1 && axis < indexed_[0].size(); ++axis) {
      const char label = indexed_[0][axis];
      if (indexed_[0].find(label) == axis) continue;
      if (op_ != ScalarOp::Add) refuse("only the sum over a sparse diagonal is supported");
      const Tensor second = listed(sparse_[0]).coordinate(static_cast<int>(axis));
      product = select(equal(place(label, labels), second.along(0, product.rank())), product, 0);
    }
    return {product.reduce(op_, axisRange(static_cast<int>(kept.size()), product.rank())), kept};
  }

  Tensor scattered() {
    const auto [values, labels] = terms();
    const Shape sizes = extents_(result_);
    const bool linear = op_ == ScalarOp::Add;
    if (among(result_, bound_).empty()) {
      const Tensor total = values.reduce(op_, {0});
      return linear ? total : select(equal(values.index(values.size(0), {}), 0), 0, total);
    }
    if (std::ranges::count(sizes, 0) > 0) return values.full(0.0, sizes);
    const Positions targets = places(result_, labels);
    const Scalar start = linear ? 0.0 : identity(onDType(op_, values.dtype()), values.dtype());
    const Tensor total = write(values.full(start, sizes), targets, values, op_);
    if (linear) return total;
    const Tensor none = values.full(0.0, sizes).cast(DType::Bool);
    return select(write(none, targets, none.full(1.0, {}), std::nullopt), total, 0);
  }

  SparseTensors& known_;
  ScalarOp op_;
  std::string result_;
  Shape resultSizes_;  ///< before any block is split off
  std::vector<Sparse> sparse_;
  std::vector<std::string> indexed_;  ///< for each sparse operand, the labels of its indexed axes
  std::vector<std::string> inner_;    ///< and those of its values' other axes
  std::vector<Labelled> dense_;
  Extents extents_;
  std::string bound_;  ///< the labels whose positions depend on the term
  std::map<char, Tensor> places_;
};

}  // namespace

Tensor contractToDense(SparseTensors& known, Equation equation) {
  return Contraction(known, std::move(equation), /*keepsBlocks=*/true).toDense();
}

Sparse contractToSparse(SparseTensors& known, Equation equation, const Format& wanted,
                        DType indexType, const Measurer& measure) {
  return Contraction(known, std::move(equation), /*keepsBlocks=*/false)
      .toSparse(wanted, indexType, measure);
}

}  // namespace ferrule::ops

#include "reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"

namespace ferrule::test {
namespace {

using Index = std::vector<int64_t>;

int64_t count(const Index& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

Index indexAt(int64_t flat, const Index& sizes) {
  Index index(sizes.size());
  for (size_t axis = sizes.size(); axis > 0; --axis) {
    index[axis - 1] = flat % sizes[axis - 1];
    flat /= sizes[axis - 1];
  }
  return index;
}

double combine(ScalarOp op, double a, double b) {
  switch (op) {
    case ScalarOp::Add:
      return a + b;
    case ScalarOp::Sub:
      return a - b;
    case ScalarOp::Mul:
      return a * b;
    case ScalarOp::Div:
      return a / b;
    case ScalarOp::Max:
      return std::max(a, b);
    case ScalarOp::Less:
      return a < b ? 1 : 0;
    case ScalarOp::Exp:
      return std::exp(a);
    default:
      FERRULE_FAIL("the reference lacks ", op);
  }
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, const std::vector<Elements>& inputs) {
    for (const auto& node : graph.nodes) {
      sizes_.push_back(hints(node->sizes()));
      const auto* input = node->as<prim::Input>();
      values.push_back(input != nullptr ? inputs[input->position] : Elements(count(sizes_.back())));
      if (input != nullptr) continue;
      for (int64_t flat = 0; flat < std::ssize(values.back()); ++flat) {
        values.back()[flat] = element(*node, flat, indexAt(flat, sizes_.back()));
      }
    }
  }

  std::vector<Elements> values;

 private:
  /// Zero outside the tensor.
  double at(Value value, const Index& index) const {
    const Index& sizes = sizes_[value->id];
    int64_t flat = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      if (index[axis] < 0 || index[axis] >= sizes[axis]) return 0;
      flat = flat * sizes[axis] + index[axis];
    }
    return values[value->id][flat];
  }

  /// The elements from which `index` differs only in its last two places.
  double inMatrix(Value value, const Index& index, int64_t row, int64_t column) const {
    const Index& sizes = sizes_[value->id];
    int64_t flat = 0;
    for (size_t axis = 0; axis + 2 < index.size(); ++axis) flat = flat * sizes[axis] + index[axis];
    return values[value->id][(flat * sizes[sizes.size() - 2] + row) * sizes.back() + column];
  }

  double element(const Node& node, int64_t flat, const Index& index) {
    const std::vector<Value>& operands = node.operands;
    if (const auto* literal = node.as<prim::Constant>()) {
      return std::get<double>(convert(literal->value, DType::F64));
    }
    if (const auto* map = node.as<prim::Map>()) {
      return combine(map->op, values[operands.front()->id][flat],
                     values[operands.back()->id][flat]);
    }
    if (const auto* view = node.as<prim::View>()) {
      Index source;
      for (const Expr& expr : view->index) {
        source.push_back(expr.evaluate([&](const Atom& atom) {
          return atom.kind == Atom::Kind::Symbol ? atom.hint : index[atom.id];
        }));
      }
      return at(operands[0], source);
    }
    if (const auto* position = node.as<prim::Index>()) {
      return static_cast<double>(position->value.evaluate([&](const Atom& atom) {
        return atom.kind == Atom::Kind::Symbol ? atom.hint : index[atom.id];
      }));
    }
    if (const auto* reduce = node.as<prim::Reduce>()) {
      const Elements& source = values[operands[0]->id];
      const int64_t run = std::ssize(source) / count(sizes_[node.id]);
      const auto first = source.begin() + flat * run;
      return std::accumulate(first + 1, first + run, *first,
                             [&](double a, double b) { return combine(reduce->op, a, b); });
    }
    if (node.is<prim::Convolution>()) return convolve(node, index);
    if (node.is<prim::Attention>()) return attend(node, index);
    FERRULE_CHECK(node.is<prim::Matmul>(), "the reference lacks ", node.primitive);
    double sum = 0;
    for (int64_t k = 0; k < sizes_[operands[0]->id].back(); ++k) {
      sum += inMatrix(operands[0], index, index[index.size() - 2], k) *
             inMatrix(operands[1], index, k, index.back());
    }
    return sum;
  }

  double convolve(const Node& node, const Index& index) const {
    const auto& conv = *node.as<prim::Convolution>();
    const Index& sizes = sizes_[node.operands[1]->id];
    const int64_t group = index.back() / sizes.back();
    const int64_t channels = sizes[sizes.size() - 2];
    const int64_t taps = count(conv.taps);
    double sum = 0;
    for (int64_t number = 0; number < taps; ++number) {
      const Index tap = indexAt(number, conv.taps);
      Index source = index;
      for (size_t i = 0; i < tap.size(); ++i) {
        source[i + 1] = index[i + 1] * conv.stride[i] + tap[i] * conv.dilation[i] - conv.padding[i];
      }
      for (int64_t channel = 0; channel < channels; ++channel) {
        source.back() = group * channels + channel;
        const int64_t weight = ((group * taps + number) * channels + channel) * sizes.back() +
                               index.back() % sizes.back();
        sum += at(node.operands[0], source) * values[node.operands[1]->id][weight];
      }
    }
    return sum;
  }

  double attend(const Node& node, const Index& index) {
    const auto& attention = *node.as<prim::Attention>();
    const std::vector<Value>& operands = node.operands;
    const Index& keySizes = sizes_[operands[1]->id];
    const int64_t query = index[index.size() - 2];
    const int64_t keys = keySizes[keySizes.size() - 2];
    if (index.back() == 0) weights_.assign(keys, 0);
    for (int64_t key = 0; key < keys && index.back() == 0; ++key) {
      if (attention.causal && key > query) break;
      if (operands.size() == 4 && inMatrix(operands[3], index, query, key) == 0) continue;
      double score = 0;
      for (int64_t k = 0; k < keySizes.back(); ++k) {
        score += inMatrix(operands[0], index, query, k) * inMatrix(operands[1], index, key, k);
      }
      weights_[key] = std::exp(score * attention.scale);
    }
    double sum = 0;
    for (int64_t key = 0; key < keys; ++key)
      sum += weights_[key] * inMatrix(operands[2], index, key, index.back());
    const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
    return total == 0 ? 0 : sum / total;
  }

  std::vector<Index> sizes_;
  Elements weights_;  ///< of the current query
};

}  // namespace

std::vector<int64_t> hints(const Shape& sizes) {
  std::vector<int64_t> values;
  values.reserve(sizes.size());
  for (const Expr& size : sizes) values.push_back(size.hint());
  return values;
}

std::vector<Elements> interpret(const Graph& graph, const std::vector<Elements>& inputs) {
  const Interpreter interpreter(graph, inputs);
  std::vector<Elements> outputs;
  outputs.reserve(graph.outputs.size());
  for (const Graph::Output& output : graph.outputs)
    outputs.push_back(interpreter.values[output.value->id]);
  return outputs;
}

}  // namespace ferrule::test

// Short ways to write the graphs of the tests.
#pragma once

#include "graph/builder.h"

namespace ferrule::test {

struct Sketch {
  Graph graph;
  GraphBuilder builder{graph};
  DType dtype = DType::F32;

  /// A size that is known only at the call, where it is `value`.
  Expr symbol(int64_t value) {
    const Expr size =
        Expr::symbol(static_cast<int>(graph.symbols.size()), 1, Expr::kUnbounded, value);
    graph.symbols.push_back({"size", size});
    return size;
  }

  Value input(const Shape& sizes, bool weight = false) {
    const auto position = static_cast<int>(graph.inputs.size());
    graph.inputs.push_back({std::to_string(position), {dtype, sizes}, denseStrides(sizes), weight});
    return builder.input(position);
  }

  Value weight(const Shape& sizes) { return input(sizes, true); }
  void output(Value value) { graph.outputs.push_back({value, denseStrides(value->sizes())}); }

  /// `b` is broadcast.
  Value apply(ScalarOp op, Value a, Value b) {
    return builder.map(op, {a, builder.broadcast(b, a->sizes())});
  }

  Value relu(Value x) { return apply(ScalarOp::Max, x, builder.constant(0, dtype, {})); }

  /// Folds an axis, and broadcasts the result back along it.
  Value fold(ScalarOp op, Value x, int axis) {
    Shape kept = x->sizes();
    kept[axis] = 1;
    return builder.reshape(builder.reduce(op, x, {axis}), kept);
  }

  Value softmax(Value x, int axis) {
    const Value shifted = apply(ScalarOp::Sub, x, fold(ScalarOp::Max, x, axis));
    const Value weights = builder.map(ScalarOp::Exp, {shifted});
    return apply(ScalarOp::Div, weights, fold(ScalarOp::Add, weights, axis));
  }
};

}  // namespace ferrule::test

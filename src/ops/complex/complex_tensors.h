// Where complex tensors leave a parsed graph: all that follows sees real ones with a last axis
// of 2.
#pragma once

#include <set>

#include "ops/table.h"

namespace ferrule::ops {

class ComplexTensors {
 public:
  /// Rewrites the types and strides of the graph's complex tensors, and remembers which they are.
  explicit ComplexTensors(ParsedGraph& parsed);

  bool contains(TensorId id) const { return positions_.contains(id.position); }
  /// Whether the value is a complex tensor, or a list with one.
  bool occurIn(const Literal& literal) const;
  bool occurIn(const ParsedGraph::Call& text) const;
  /// Notes the inputs and outputs that the caller must see as complex.
  void declare(const ParsedGraph& parsed, Signature& signature) const;

 private:
  std::set<size_t> positions_;
};

/// Lowers a call that has complex operands or results, or refuses it.
Results lowerComplex(Call& call, const ParsedGraph::Call& text, const ComplexTensors& complex);

/// Adds the operators that exist for the sake of complex numbers to the main table.
void addComplexOperators(OperatorTable& table);

}  // namespace ferrule::ops

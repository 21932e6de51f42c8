// A call with complex operands or results, as its lowering sees it.
#pragma once

#include <map>

#include "ops/complex/complex_tensors.h"
#include "ops/complex/parts.h"

namespace ferrule::ops {

class ComplexCall {
 public:
  using Part = Tensor Complex::*;

  ComplexCall(Call& call, const ParsedGraph::Call& text, const ComplexTensors& complex)
      : call_(call), text_(text), complex_(complex) {}

  /// The call with each complex tensor as pairs.
  Call& onPairs() const { return call_; }
  bool isResultComplex(size_t result = 0) const;

  /// A tensor or a number, real or complex, with parts of `dtype`.
  Complex operand(Call::Name name, DType dtype) const;
  Complex operand(Call::Name name) const { return operand(name, call_.dtype()); }
  /// The dtype of the parts that torch promotes two tensors or numbers to.
  DType promotedType(Call::Name first, Call::Name second) const;

  /// The operator's row of the main table.
  const Lowering& realRow() const;
  /// The results of that row, given one part of each of the named arguments.
  std::vector<Tensor> lowerOnParts(const std::map<Call::Name, Part>& parts) const;
  /// By the main table's `hypot`.
  Tensor magnitude(const Complex& z) const;

 private:
  class RealCall;

  const Literal& literal(Call::Name name) const;
  Complex partsOf(const Literal& literal, const Tensor& tensor) const;
  Literal partOf(Call::Name name, Part part, RealCall& real) const;

  Call& call_;
  const ParsedGraph::Call& text_;
  const ComplexTensors& complex_;
};

}  // namespace ferrule::ops

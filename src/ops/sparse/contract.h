// `einsum` over the stored entries of its sparse operands: products, sums and densifying.
#pragma once

#include <variant>

#include "ops/sparse/declared.h"

namespace ferrule::ops {

struct Equation {
  std::vector<std::variant<Tensor, Sparse>> operands;  ///< of one dtype that can be computed in
  std::vector<std::string> labels;                     ///< a letter for each axis of each operand
  std::string result;
  ScalarOp op = ScalarOp::Add;
};

/// An element that no entry reaches is 0.
Tensor contractToDense(SparseTensors& known, Equation equation);

/// The result's duplicates have yet to be folded, and it may have another format than `wanted`.
/// `measure` is asked only for the count of a result that has none.
Sparse contractToSparse(SparseTensors& known, Equation equation, const Format& wanted,
                        DType indexType, const Measurer& measure);

}  // namespace ferrule::ops

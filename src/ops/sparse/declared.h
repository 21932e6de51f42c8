// The sparse tensors of graph text: their declared types, and their arrays as torch shapes them.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "ops/call.h"
#include "ops/sparse/sparse.h"

namespace ferrule::ops {

class SparseTensors {
 public:
  /// Null for a dense tensor.
  const Sparse* find(TensorId id) const;
  void define(TensorId id, const Sparse& tensor) { tensors_.emplace(id.position, tensor); }

  /// Has `finish` validate the tensor, unless a kernel does so on its way.
  void mustValidate(const Sparse& tensor);
  void validatedByKernel(const Sparse& tensor);
  void finish() const;

 private:
  using Pattern = std::pair<Value, Value>;
  static Pattern patternOf(const Sparse& tensor);

  std::map<size_t, Sparse> tensors_;
  std::vector<Sparse> pending_;
  std::set<Pattern> validated_;
};

/// The argument, which must be sparse.
const Sparse& sparseArgument(Call& call, Call::Name name);

/// That of a sparse result.
Format declaredFormat(const Call& call, size_t result = 0);
/// Measures the count that result 0 declares.
Measurer declaredCount(Call& call);

/// Defines a sparse result as this tensor, brought to the declared layout and dtype.
void defineSparse(Call& call, size_t result, const Sparse& x, ScalarOp op = ScalarOp::Add);

/// The declared result 0, from the arrays that torch keeps for it.
Sparse fromArrays(Call& call, const std::vector<Tensor>& arrays);
/// The inverse, with the sizes and dtypes that the call declares.
std::vector<Tensor> toArrays(Call& call, const Sparse& x);

}  // namespace ferrule::ops

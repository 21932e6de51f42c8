// Ferrule's own operators on sparse tensors. docs/graph-format.md gives their meaning.
#include <algorithm>
#include <map>

#include "ops/sparse/contract.h"
#include "ops/sparse/labelled.h"
#include "ops/sparse/rearrange.h"
#include "ops/sparse/sample.h"
#include "ops/sparse/softmax.h"
#include "ops/sparse/walk.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// A sparse result is defined, not returned.
Results nothing() { return std::vector<Tensor>(); }

int rankOf(const Sparse& x) {
  return x.format.rank() + x.values.rank() - 1 - static_cast<int>(x.format.block.size());
}

Results assemble(Call& call) {
  call.sparse().define(call.resultId(0), fromArrays(call, call.tensors("arrays")));
  return nothing();
}

Results convert(Call& call) {
  const std::vector<TensorId> ids = call.ids("self");
  const Sparse* x = call.sparse().find(ids.at(0));
  call.require((x != nullptr ? rankOf(*x) : call.tensor("self").rank()) == call.rank(),
               "ranks differ");
  defineSparse(call, 0,
               x != nullptr
                   ? *x
                   : sparsified(call.tensor("self"), declaredFormat(call), declaredCount(call)));
  return nothing();
}

Results align(Call& call) {
  const Sparse& a = sparseArgument(call, "self");
  const Sparse& b = sparseArgument(call, "other");
  const Format format = declaredFormat(call);
  call.require(a.format.rank() == format.rank() && b.format.rank() == format.rank(),
               "the numbers of dense axes differ");
  const auto [left, right] = aligned(a, b, format, call.flag("unites"), declaredCount(call));
  defineSparse(call, 0, left);
  defineSparse(call, 1, right);
  return nothing();
}

Tensor sampleDense(Call& call) {
  const Sparse& x = sparseArgument(call, "self");
  const Tensor dense = call.tensor("dense");
  call.require(dense.rank() == rankOf(x), "ranks differ");
  return sample(call.sparse(), x, dense).reshape(call.sizes());
}

Equation equationOf(Call& call) {
  static const std::map<std::string, ScalarOp> kFolds = {{"sum", ScalarOp::Add},
                                                         {"prod", ScalarOp::Mul},
                                                         {"amax", ScalarOp::Max},
                                                         {"amin", ScalarOp::Min}};
  const auto fold = kFolds.find(call.text("reduce"));
  if (fold == kFolds.end()) refuse("reduce=", call.text("reduce"), " is not supported");
  const std::string text = call.text("equation");
  const size_t arrow = text.find("->");
  call.require(arrow != text.npos, "the equation lacks '->'");
  Equation equation{{}, {""}, text.substr(arrow + 2), fold->second};
  for (const char label : text.substr(0, arrow)) {
    const bool isLetter = (label >= 'a' && label <= 'z') || (label >= 'A' && label <= 'Z');
    call.require(isLetter || label == ',', "a label is not a letter");
    isLetter ? equation.labels.back().push_back(label) : void(equation.labels.emplace_back());
  }
  const std::vector<TensorId> ids = call.ids("operands");
  call.require(ids.size() == equation.labels.size(), "the equation has other operands");
  call.require(among(equation.result, join(equation.labels, "")) == equation.result &&
                   std::ssize(equation.result) == call.rank(),
               "the equation has another result");
  for (size_t i = 0; i < ids.size(); ++i) {
    const Sparse* x = call.sparse().find(ids[i]);
    const int rank = x != nullptr ? rankOf(*x) : call.valueOf(ids[i]).rank();
    call.require(std::ssize(equation.labels[i]) == rank, "the equation has other axes");
    if (x == nullptr) {
      equation.operands.emplace_back(call.valueOf(ids[i]).cast(call.dtype()).widen());
      continue;
    }
    Sparse converted = *x;
    converted.values = x->values.cast(call.dtype()).widen();
    equation.operands.emplace_back(converted);
  }
  return equation;
}

Results contract(Call& call) {
  const Equation equation = equationOf(call);
  if (call.result(0).layout.isDense()) return contractToDense(call.sparse(), equation);
  const Sparse result = contractToSparse(call.sparse(), equation, declaredFormat(call), DType::I64,
                                         declaredCount(call));
  defineSparse(call, 0, result, equation.op);
  return nothing();
}

Tensor softmaxOfEntries(Call& call) {
  Sparse x = sparseArgument(call, "self");
  const int axis = call.axis("dim", rankOf(x));
  call.require(axis < x.format.rank() && x.distinct, "it needs a sparse axis of an ordered tensor");
  x.values = x.values.cast(call.dtype());
  if (!isFloat(call.dtype())) refuse(call.dtype(), " input is not supported");
  return softmax(x, axis, call.flag("log")).reshape(call.sizes());
}

}  // namespace

void addSparse(OperatorTable& table) {
  table.add("ferrule.assemble", assemble);
  table.add("ferrule.validate", [](Call& call) {
    call.sparse().mustValidate(sparseArgument(call, "self"));
    return nothing();
  });
  table.add("ferrule.arrays",
            [](Call& call) { return toArrays(call, sparseArgument(call, "self")); });
  table.add("ferrule.convert", convert);
  table.add("ferrule.align", align);
  table.add("ferrule.sample", sampleDense);
  table.add("ferrule.contract", contract);
  table.add("ferrule.softmax", softmaxOfEntries);
}

}  // namespace ferrule::ops

// Reads at positions that tensors hold.
#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

Tensor embedding(Call& call) {
  call.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});  // these shape only the gradient
  const Tensor table = call.tensor("weight");
  return take(table, 0, checkedIndex(call, call.tensor("indices"), table.size(0)));
}

Tensor indexSelect(Call& call) {
  const Tensor x = call.tensor("self").atLeast1d();
  const int axis = call.axis("dim", x.rank());
  const Tensor index = checkedIndex(call, call.tensor("index").atLeast1d(), x.size(axis));
  return take(x, axis, index).reshape(call.sizes());
}

Tensor gather(Call& call) {
  call.ignore({"sparse_grad"});
  const Tensor x = call.tensor("self").atLeast1d();
  const int axis = call.axis("dim", x.rank());
  const Tensor index = checkedIndex(call, call.tensor("index").atLeast1d(), x.size(axis));
  return read(x, locateElements(x, axis, index)).reshape(call.sizes());
}

Tensor index(Call& call) {
  const Tensor x = call.tensor("self");
  return read(x, locateIndices(call, x));
}

Tensor takeFlat(Call& call) {
  const Tensor x = call.tensor("self").flatten();
  return take(x, 0, wrappedIndex(call, call.tensor("index"), x.size(0)));
}

Tensor search(Call& call, Call::Name sequenceName) {
  call.ignore({"out_int32"});
  const DType common = call.promotedType(sequenceName, "self");
  Tensor sequence = call.operand(sequenceName, common);
  if (call.has("sorter")) {
    const Tensor order = checkedIndex(call, call.tensor("sorter"), sequence.size(-1));
    sequence = read(sequence, locateElements(sequence, sequence.rank() - 1, order));
  }
  const Tensor value = call.operand("self", common);
  const std::string side = call.has("side") ? call.text("side") : "";
  const bool right = call.flag("right") || side == "right";
  return searchSorted(call, sequence, value, right).cast(call.dtype());
}

}  // namespace

void addGathers(OperatorTable& table) {
  table.add("embedding", embedding);
  table.add("index_select", indexSelect);
  table.add("gather", gather);
  table.add("take", takeFlat);
  table.add("index.Tensor _unsafe_index.Tensor", index);
  table.add("searchsorted.Tensor searchsorted.Scalar",
            [](Call& call) { return search(call, "sorted_sequence"); });
  table.add("bucketize.Tensor bucketize.Scalar",
            [](Call& call) { return search(call, "boundaries"); });
}

}  // namespace ferrule::ops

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

/// The bag of each of `count` entries. Entries after the last bag get the number of bags.
Tensor bagOfEach(Call& call, const Expr& count) {
  const Tensor offsets = checkedIndex(call, call.tensor("offsets"), count + 1);
  const Tensor none = offsets.full(0.0, {count + 1});
  const Tensor starts =
      write(none, locateSlices(none, 0, offsets), none.full(1.0, {}), ScalarOp::Add);
  return starts.scan(ScalarOp::Add, 0).slice(0, 0, count) - 1;
}

Tensor embeddingBag(Call& call) {
  enum Mode : uint8_t { kSum, kMean, kMax };
  call.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  const int64_t mode = call.integer("mode");
  const Tensor indices = call.tensor("indices", DType::I64);
  const Tensor table = call.tensor("weight");
  Tensor rows = take(table, 0, checkedIndex(call, indices, table.size(0))).widen();
  if (call.has("per_sample_weights")) rows = rows * call.operand("per_sample_weights").unsqueeze(1);
  // One more bag than is returned takes the entries that count for nothing.
  const Expr bags = call.sizes().at(0);
  const Tensor bag = select(equal(indices, call.tensor("padding_idx", DType::I64)),
                            rows.index(bags, {}), bagOfEach(call, indices.size(0)));
  const auto collect = [&](const Tensor& values, ScalarOp op) {
    const Tensor empty = rows.full(identity(op, rows.dtype()), {bags + 1, values.size(1)});
    return write(empty, locateSlices(empty, 0, bag), values, op).slice(0, 0, bags);
  };
  const Tensor total = collect(rows, mode == kMax ? ScalarOp::Max : ScalarOp::Add);
  if (mode == kSum) return total;
  const Tensor count = collect(rows.full(1.0, {indices.size(0), 1}), ScalarOp::Add);
  return select(equal(count, 0), 0, mode == kMean ? total / count : total);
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
  table.add("_embedding_bag _embedding_bag_forward_only", embeddingBag);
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

// EmbeddingBag and its gradients.
#include <cmath>

#include "ops/lower/positions.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

using enum ScalarOp;

enum Mode : uint8_t { kSum, kMean, kMax };

/// The list of entries, each a row of the table that goes into one bag.
class Entries {
 public:
  Entries(Call& call, const Expr& rowCount, const Expr& bagCount)
      : rows(checkedIndex(call, call.tensor("indices"), rowCount)),
        bags(bagOfEach(call, rows.size(0))),
        counted(notEqual(rows, call.tensor("padding_idx", DType::I64)) &
                less(bags, rows.index(bagCount, {}))),
        bagCount_(bagCount) {}

  /// Folds a matrix that has one row per entry into one with a row per bag.
  Tensor collect(const Tensor& values, ScalarOp op) const {
    // One more bag than is returned takes the entries that count for nothing.
    const Tensor empty = values.full(identity(op, values.dtype()), {bagCount_ + 1, values.size(1)});
    const Tensor places = select(counted, bags, rows.index(bagCount_, {}));
    return write(empty, locateSlices(empty, 0, places), values, op).slice(0, 0, bagCount_);
  }

  /// The reverse: each entry's row of a tensor that has one per bag.
  Tensor spread(const Tensor& perBag) const { return take(perBag, 0, bags); }

  Tensor rows;
  Tensor bags;
  Tensor counted;  ///< neither padding nor after the last bag

 private:
  static Tensor bagOfEach(Call& call, const Expr& count) {
    const Tensor offsets = checkedIndex(call, call.tensor("offsets"), count + 1);
    const Tensor none = offsets.full(0.0, {count + 1});
    const Tensor starts = write(none, locateSlices(none, 0, offsets), none.full(1.0, {}), Add);
    const Tensor bags = starts.scan(Add, 0).slice(0, 0, count) - 1;
    return bags.check(lessEqual(0, bags), call.failure("the first offset must be 0"));
  }

  Expr bagCount_;
};

/// The largest values of each bag, and the rows that they come from. In eager an entry has to
/// exceed those before it, so the first of equals wins, and NaN only as a bag's first entry.
std::pair<Tensor, Tensor> largest(const Entries& entries, const Tensor& values) {
  const Tensor number = entries.rows.positions(0).unsqueeze(1);
  const Tensor isFirst = equal(number, entries.spread(entries.collect(number, Min)));
  const Tensor ranked = select(isNan(values) & ~isFirst, -HUGE_VAL, values);
  const Tensor peaks = entries.collect(ranked, Max);
  const Tensor wins = equal(ranked, entries.spread(peaks)) | isNan(ranked);
  const Tensor winners = entries.collect(select(wins, number, number.count({0})), Min);
  return {peaks, take(entries.rows, 0, winners)};
}

/// The results after the first are notes for the gradient: each entry's bag, each bag's size, and
/// the rows of the largest values.
Results embeddingBag(Call& call) {
  call.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  const int64_t mode = call.integer("mode");
  const Tensor table = call.tensor("weight");
  const Expr bags = call.sizes().at(0);
  const Entries entries(call, table.size(0), bags);
  Tensor values = take(table, 0, entries.rows).widen();
  if (call.has("per_sample_weights")) {
    values = values * call.operand("per_sample_weights").unsqueeze(1);
  }
  const auto results = [&](const Tensor& result, const Tensor& sizes, const Tensor& sources) {
    const DType note = call.tensor("offsets").dtype();
    return Results{result, entries.bags.cast(note), sizes.cast(note), sources.cast(note)};
  };
  if (mode == kSum) {
    const Tensor zeros = entries.rows.full(0.0, {bags});
    return results(entries.collect(values, Add), zeros, zeros);
  }
  const Tensor count = entries.collect(entries.rows.full(1.0, {values.size(0), 1}), Add);
  const Tensor sizes = count.flatten();
  if (mode == kMean) {
    const Tensor divisor = maximum(count, 1).cast(values.dtype());
    return results(entries.collect(values, Add) / divisor, sizes, sizes);
  }
  const auto [peaks, sources] = largest(entries, values);
  return results(select(equal(count, 0), 0, peaks), sizes, select(equal(count, 0), 0, sources));
}

Tensor tableGradient(Call& call) {
  call.ignore({"num_weights", "offset2bag", "bag_size", "maximum_indices"});  // by mode
  const int64_t mode = call.integer("mode");
  const Tensor gradient = call.operand("grad");
  const Tensor zeros = gradient.full(0.0, call.sizes());
  const Tensor sizes = call.tensor("bag_size", DType::I64).unsqueeze(1);
  if (call.flag("sparse")) refuse("sparse gradients are not supported; pass sparse=False");
  if (mode == kMax) {
    call.ignore({"indices", "offsets", "padding_idx", "per_sample_weights", "scale_grad_by_freq"});
    const Tensor sources = checkedIndex(call, call.tensor("maximum_indices"), zeros.size(0));
    const Tensor isEmpty = equal(sizes.slice(0, 0, gradient.size(0)), 0);
    return write(zeros, locateElements(zeros, 0, sources), select(isEmpty, 0, gradient), Add);
  }
  const Entries entries(call, zeros.size(0), gradient.size(0));
  Tensor shares = entries.spread(gradient);
  if (mode == kMean) shares = shares / entries.spread(sizes).cast(shares.dtype());
  if (call.has("per_sample_weights")) {
    shares = shares * call.operand("per_sample_weights").unsqueeze(1);
  }
  if (call.flag("scale_grad_by_freq")) {
    const Tensor none = entries.rows.full(0.0, {zeros.size(0)});
    const Tensor uses = write(none, locateSlices(none, 0, entries.rows), none.full(1.0, {}), Add);
    shares = shares / take(uses, 0, entries.rows).cast(shares.dtype()).unsqueeze(1);
  }
  return write(zeros, locateSlices(zeros, 0, entries.rows),
               select(entries.counted.unsqueeze(1), shares, 0), Add);
}

Tensor sampleWeightGradient(Call& call) {
  call.ignore({"offset2bag"});  // eager leaves it empty at times
  call.require(call.integer("mode") == kSum, "only sums have weights per sample");
  const Tensor gradient = call.operand("grad");
  const Tensor table = call.operand("weight");
  const Entries entries(call, table.size(0), gradient.size(0));
  const Tensor products = entries.spread(gradient) * take(table, 0, entries.rows);
  return select(entries.counted, products.reduce(Add, {1}), 0);
}

}  // namespace

void addBags(OperatorTable& table) {
  table.add("_embedding_bag", embeddingBag);
  table.add("_embedding_bag_forward_only",
            [](Call& call) { return embeddingBag(call).tensors.front(); });
  table.add("_embedding_bag_backward", tableGradient);
  table.add("_embedding_bag_per_sample_weights_backward", sampleWeightGradient);
}

}  // namespace ferrule::ops

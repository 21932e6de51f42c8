// Losses that torch cannot decompose.
#include <limits>

#include "ops/lower/matrices.h"
#include "ops/lower/positions.h"
#include "ops/lower/sorting.h"

namespace ferrule::ops {
namespace {

using enum ScalarOp;

constexpr double kImpossible = -std::numeric_limits<double>::infinity();
constexpr std::string_view kTargetsMisfit = "the target lengths do not fit the targets";

/// Torch has no shape function for this operator, so nothing has checked its sizes.
void requireOnePerSequence(Call& call, const Expr& count, const Tensor& scores) {
  constexpr std::string_view kProblem = "lengths or targets that do not match the batch";
  call.requireLessEqual(count, scores.size(0), kProblem);
  call.requireLessEqual(scores.size(0), count, kProblem);
}

/// One length per sequence, from a tensor or a list, as I64 [batch, 1, 1].
Tensor lengthsOf(Call& call, Call::Name name, const Tensor& scores) {
  std::vector<Value> parts;
  if (call.isTensor(name)) {
    call.require(isInteger(call.tensor(name).dtype()), "the lengths must be integers");
    parts.push_back(call.tensor(name, DType::I64).flatten().value());
  } else {
    for (const Expr& size : call.sizeList(name)) parts.push_back(scores.index(size, {1}).value());
  }
  const Tensor lengths = scores.with(call.builder().concatenate(parts, 0));
  requireOnePerSequence(call, lengths.size(0), scores);
  return lengths.reshape({scores.size(0), 1, 1});
}

void requireAll(Call& call, const Tensor& condition, std::string_view problem) {
  call.assertAtRunTime(condition.reduce(Min, axisRange(0, condition.rank())), problem);
}

/// The label of each state, as [batch, 1, states]: blanks, with the targets between them.
Tensor stateLabels(Call& call, const Tensor& scores, const Tensor& lengths) {
  const Tensor targets = call.tensor("targets", DType::I64);
  call.require(targets.rank() == 1 || targets.rank() == 2, "the targets need one or two axes");
  const Tensor available = scores.index(targets.size(-1), {});
  const bool concatenated = targets.rank() == 1;
  const Tensor start = concatenated ? lengths.scan(Add, 0) - lengths : lengths.full(0.0, {});
  requireAll(call, lessEqual(0, lengths) & lessEqual(start + lengths, available), kTargetsMisfit);
  if (concatenated) {
    requireAll(call, equal(lengths.reduce(Add, {0}), available), kTargetsMisfit);
  } else {
    requireOnePerSequence(call, targets.size(0), scores);
  }
  // A target that is longer than the input has no alignment, so it needs no states.
  const Expr longest = min(targets.size(-1), scores.size(1));
  const Tensor state = scores.full(0.0, {scores.size(0), 1, 2 * longest + 1}).positions(2);
  const Tensor place = start + state / 2;
  const Tensor label =
      concatenated ? take(targets, 0, place) : takeAlong(targets.unsqueeze(1), 2, place);
  const Tensor isTarget = equal(state & 1, 1) & less(state / 2, lengths);
  return checkedIndex(call, select(isTarget, label, call.tensor("blank", DType::I64)),
                      scores.size(2));
}

/// For each time and state, the log probability of all the paths that lead there. Time 0 is
/// before the first input, when every path is in state 0.
Tensor forwardPass(const Tensor& scores, const Tensor& labels) {
  const Shape sizes = {scores.size(0), scores.size(1) + 1, labels.size(2)};
  const Tensor all = scores.full(0.0, sizes);
  const Tensor time = all.positions(1);
  const Tensor emitted = read(
      scores,
      {sizes, {all.positions(0).value(), (time - 1).value(), labels.broadcast(sizes).value()}});
  const Tensor start = select(equal(all.positions(2), 0), all, kImpossible);
  const Tensor repeats = equal(labels, takeAlong(labels, 2, labels.positions(2) - 2));
  const Tensor skipping = select(repeats, kImpossible, scores.full(0.0, {}));
  return sweep(prim::Recurrence::Align, select(equal(time, 0), start, emitted), skipping);
}

/// The log probability of the paths that end in the last target or in the blank after it.
Tensor likelihood(const Tensor& paths, const Tensor& inputLengths, const Tensor& targetLengths) {
  const Tensor ends = paths.full(0.0, {paths.size(0), 2, 1});
  const Tensor state = targetLengths * 2 - ends.positions(1);
  const Tensor reached = read(
      paths,
      {ends.sizes(),
       {ends.positions(0).value(), inputLengths.broadcast(ends.sizes()).value(), state.value()}});
  const Tensor exists = lessEqual(0, state) & less(state, paths.index(paths.size(2), {}));
  return sweep(prim::Recurrence::LogSum, select(exists, reached, kImpossible)).slice(1, 1, 1);
}

Tensor ctcLoss(Call& call) {
  enum Reduction : uint8_t { kNone, kMean, kSum };
  const Tensor given = matrixArgument(call, "log_probs");
  call.require(given.rank() == 2 || given.rank() == 3, "the input needs two or three axes");
  const Tensor scores = given.rank() == 2 ? given.unsqueeze(0) : given.moveAxis(1, 0);
  const Tensor inputLengths = lengthsOf(call, "input_lengths", scores);
  const Tensor targetLengths = lengthsOf(call, "target_lengths", scores);
  requireAll(call,
             lessEqual(0, inputLengths) & lessEqual(inputLengths, scores.index(scores.size(1), {})),
             "the input lengths do not fit the input");
  const Tensor paths = forwardPass(scores, stateLabels(call, scores, targetLengths));
  Tensor loss = -likelihood(paths, inputLengths, targetLengths);
  if (call.flag("zero_infinity")) loss = select(equal(loss, -kImpossible), 0, loss);
  const int64_t reduction = call.integer("reduction");
  if (reduction == kMean) loss = (loss / maximum(targetLengths, 1).cast(DType::F64)).mean({0});
  if (reduction == kSum) loss = loss.reduce(Add, {0});
  return loss.reshape(call.sizes()).cast(call.dtype());
}

}  // namespace

void addLosses(OperatorTable& table) { table.add("ctc_loss.Tensor ctc_loss.IntList", ctcLoss); }

}  // namespace ferrule::ops

#include "kernel/schedules/sparse_product_queue.h"

namespace ferrule::kernel {
namespace {

/// In left entries, how far ahead right rows are prefetched. Their positions go twice as far.
constexpr int64_t kLookAhead = 8;
/// A right operand of fewer entries, or a table of fewer slots, stays in the level 2 cache.
constexpr int64_t kLeastPrefetched = 1 << 15;

}  // namespace

FlatArray FlatArray::inScratch(Writer& writer, const Expr& elements, DType dtype) {
  return {writer.code, writer.scratch(elements, byteSize(dtype)), dtype};
}

FlatArray FlatArray::of(Writer& writer, Value value) {
  // An array that is known to be empty has no storage, and is never read.
  if (!writer.plan.isStored(value)) return inScratch(writer, 0, value->dtype());
  return {writer.code, writer.address(writer.plan.storageOf(value), {0}), value->dtype()};
}

TermQueue::TermQueue(Writer& writer, bool withValues, Reg capacity)
    : writer_(writer),
      code_(writer.code),
      node_(*writer.kernel.anchor),
      withValues_(withValues),
      capacity_(capacity),
      leftColumns_(operand(1)),
      rightPositions_(operand(2)),
      rightColumns_(operand(3)),
      columns_(FlatArray::inScratch(writer, kCapacity + kSlack, kColumn)),
      pattern_(FlatArray::inScratch(writer, kCapacity + kSlack, kColumn)),
      values_(FlatArray::inScratch(writer, withValues ? kCapacity + kSlack : 0, node_.dtype())) {}

FlatArray TermQueue::operand(size_t position) const {
  return FlatArray::of(writer_, node_.operands[position]);
}

void TermQueue::prefetchAfter(Reg entry) {
  const Reg large =
      code_.less(code_.integer(kLeastPrefetched), writer_.scalar(node_.operands[3]->size(0)));
  const Reg end = writer_.scalar(node_.operands[1]->size(0) - 2 * kLookAhead);
  code_.when(code_.less(entry, code_.select(large, end, code_.integer(0))), [&] {
    code_.prefetch(rightPositions_.at(leftColumns_.index(plus(entry, 2 * kLookAhead))), 1);
    const Reg first = rightPositions_.index(leftColumns_.index(plus(entry, kLookAhead)));
    for (const int64_t step : {0, kSlack - 1}) {
      code_.prefetch(rightColumns_.at(plus(first, step)), 1);
      if (withValues_) code_.prefetch(operand(5).at(plus(first, step)), 1);
    }
  });
}

Reg TermQueue::multiply(Reg entry, Reg rightEntry, int lanes) {
  if (!withValues_) return {};
  const ScalarOp op = node_.dtype() == DType::Bool ? ScalarOp::And : ScalarOp::Mul;
  return code_.apply(op, {operand(4).load(entry), operand(5).load(rightEntry, lanes)});
}

TermQueue::Filled TermQueue::fill(Reg first, Reg end) {
  // Whole vectors are copied, so the last right rows never fit.
  const Reg lastSafe = writer_.scalar(node_.operands[3]->size(0) - kSlack);
  const auto take = [&](const Regs& state) {
    const Reg entry = state[0];
    const Reg row = leftColumns_.index(entry);
    const Reg from = rightPositions_.index(row);
    const Reg to = rightPositions_.index(plus(row, 1));
    const Reg terms = code_.add(state[2], code_.sub(to, from));
    const auto copyVector = [&](Reg source, Reg place) {
      columns_.store(place, rightColumns_.load(source, kSlack));
      if (withValues_) values_.store(place, multiply(entry, source, kSlack));
    };
    const auto copy = [&] {
      prefetchAfter(entry);
      copyVector(from, state[2]);
      code_.loop(plus(from, kSlack), to, code_.integer(kSlack), [&](Reg source) {
        copyVector(source, code_.add(state[2], code_.sub(source, from)));
      });
      return Regs{plus(entry, 1), state[1], terms};
    };
    const Reg margins =
        code_.apply(ScalarOp::Or, {code_.sub(capacity_, terms), code_.sub(lastSafe, to)});
    return code_.choose(
        code_.less(margins, code_.integer(0)), [&] { return Regs{entry, entry, state[2]}; }, copy);
  };
  const Regs state = code_.loopWhile(
      {first, end, code_.integer(0)}, [&](const Regs& now) { return code_.less(now[0], now[1]); },
      take);
  return {state[0], state[2]};
}

Reg TermQueue::drain(Reg terms, Reg count, const Visit& visit, const Locate& locate) {
  const auto step = [&](Reg i, const Regs& carried) {
    if (locate) code_.prefetch(locate(columns_.index(plus(i, kSlack))), 1);
    return Regs{visit(columns_.index(i), withValues_ ? values_.load(i) : Reg{}, carried[0])};
  };
  return code_.loop(code_.integer(0), terms, code_.integer(1), {count}, step)[0];
}

Reg TermQueue::visitAll(Reg first, Reg end, const Visit& visit, const Locate& locate) {
  const bool cached = node_.as<prim::SparseProduct>()->columns.hint() < kLeastPrefetched;
  const auto batch = [&](const Regs& state) {
    const Filled filled = fill(state[0], end);
    const Reg count = drain(filled.terms, state[1], visit, cached ? Locate() : locate);
    const auto visitInPlace = [&] {
      const Reg row = leftColumns_.index(filled.next);
      const Reg last = writer_.scalar(node_.operands[3]->size(0) - 1);
      const auto step = [&](Reg i, const Regs& carried) {
        if (!cached)
          code_.prefetch(locate(rightColumns_.index(code_.min(plus(i, kSlack), last))), 1);
        return Regs{visit(rightColumns_.index(i), multiply(filled.next, i, 1), carried[0])};
      };
      return code_.loop(rightPositions_.index(row), rightPositions_.index(plus(row, 1)),
                        code_.integer(1), {count}, step);
    };
    const Regs total =
        code_.choose(code_.less(filled.next, end), visitInPlace, [&] { return Regs{count}; });
    return Regs{plus(filled.next, 1), total[0]};
  };
  return code_.loopWhile(
      {first, code_.integer(0)}, [&](const Regs& now) { return code_.less(now[0], end); },
      batch)[1];
}

void TermQueue::remember(Reg terms) {
  code_.loop(code_.integer(0), terms, code_.integer(kSlack),
             [&](Reg i) { pattern_.store(i, columns_.load(i, kSlack)); });
}

Reg TermQueue::shift() {
  return code_.sub(columns_.load(code_.integer(0)), pattern_.load(code_.integer(0)));
}

Reg TermQueue::repeats(Reg terms, Reg patternTerms) {
  const auto compare = [&] {
    const int lanes = writer_.nativeLanes(kColumn);
    const Reg none = code_.constant(0, {kColumn, lanes});
    const Reg expected = shift();
    const auto step = [&](Reg i, const Regs& carried) {
      const Reg moved = code_.sub(columns_.load(i, lanes), pattern_.load(i, lanes));
      const Reg real = code_.less(code_.iota(none.type), code_.cast(code_.sub(terms, i), kColumn));
      const Reg wrong = code_.select(real, code_.apply(ScalarOp::Xor, {moved, expected}), none);
      return Regs{code_.apply(ScalarOp::Or, {carried[0], wrong})};
    };
    const Reg wrong = code_.loop(code_.integer(0), terms, code_.integer(lanes), {none}, step)[0];
    return Regs{code_.equal(code_.reduce(ScalarOp::Or, wrong), code_.constant(0, {kColumn}))};
  };
  return code_.choose(code_.equal(terms, patternTerms), compare,
                      [&] { return Regs{code_.constant(0, {DType::Bool})}; })[0];
}

}  // namespace ferrule::kernel

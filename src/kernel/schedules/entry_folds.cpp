#include "kernel/schedules/entry_folds.h"

#include <algorithm>
#include <numeric>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_batches.h"

namespace ferrule::kernel {
namespace {

/// Shuffles are cheapest within groups of this many bytes.
constexpr int kGroupBytes = 16;

/// Takes `unit` lanes from `a` and `b` in turn, out of the low or the high half of each group.
Reg interleave(Builder& code, Reg a, Reg b, int unit, bool high) {
  const int lanes = a.type.lanes;
  const int group = std::clamp(kGroupBytes / byteSize(a.type.dtype), 2 * unit, lanes);
  std::vector<int64_t> picks;
  for (int lane = 0; lane < lanes; ++lane) {
    const int turn = lane % group / unit;
    const int half = lane / group * group + (high ? group / 2 : 0);
    picks.push_back(turn % 2 * lanes + half + turn / 2 * unit + lane % unit);
  }
  return code.shuffle(a, b, picks);
}

}  // namespace

int partialLanes(const Writer& writer, DType dtype) {
  return std::min(writer.nativeLanes(dtype), writer.nativeLanes(DType::F32));
}

Reg multiply(Builder& code, Reg a, Reg b) {
  return a.type.dtype == DType::Bool ? code.min(a, b) : code.mul(a, b);
}

Reg accumulate(Builder& code, ScalarOp op, Reg total, Reg a, Reg b) {
  if (op == ScalarOp::Add && isFloat(total.type.dtype)) return code.fma(a, b, total);
  return code.apply(op, {total, multiply(code, a, b)});
}

Reg foldTo(Builder& code, ScalarOp op, Reg vector, int lanes) {
  while (vector.type.lanes > lanes) {
    std::vector<int64_t> half(vector.type.lanes / 2);
    std::iota(half.begin(), half.end(), 0);
    const Reg low = code.shuffle(vector, vector, half);
    std::iota(half.begin(), half.end(), std::ssize(half));
    vector = code.apply(op, {low, code.shuffle(vector, vector, half)});
  }
  return vector;
}

Reg foldEach(Builder& code, ScalarOp op, Regs vectors) {
  std::vector<int64_t> results(vectors.size());
  std::iota(results.begin(), results.end(), 0);
  for (int unit = 1; unit < vectors[0].type.lanes; unit *= 2) {
    Regs merged;
    for (size_t i = 0; i < vectors.size(); i += 2) {
      const Reg a = vectors[i];
      const Reg b = vectors[std::min(i + 1, vectors.size() - 1)];
      const Reg low = interleave(code, a, b, unit, /*high=*/false);
      merged.push_back(code.apply(op, {low, interleave(code, a, b, unit, /*high=*/true)}));
    }
    vectors = std::move(merged);
  }
  return code.shuffle(vectors[0], vectors[0], results);
}

void finishPartials(Writer& writer, ScalarOp op, Range range,
                    const std::function<Reg(Reg)>& partial) {
  Builder& code = writer.code;
  const Value anchor = writer.kernel.anchor;
  const DType dtype = anchor->dtype();
  inRuns(code, range, partialLanes(writer, dtype), {}, [&](Reg first, int count, const Regs&) {
    Regs vectors;
    for (int i = 0; i < count; ++i) vectors.push_back(partial(code.add(first, code.integer(i))));
    // Starting from the identity settles the sign of a zero.
    const Reg start = code.constant(identity(op, dtype), {dtype});
    const Reg results = code.apply(op, {start, foldEach(code, op, vectors)});
    const Expr& extent = anchor->size(0);
    writer.onVector(writer.bind(first, extent), extent, count, [&](const Expr& i) {
      std::vector<Expr> index(anchor->rank(), 0);
      index[0] = i;
      Elements(writer).finishAnchor(index, results);
    });
    return Regs{};
  });
}

}  // namespace ferrule::kernel

#include "kernel/schedules/entry_prefetch.h"

#include <algorithm>

#include "kernel/plan/accesses.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kCacheLine = 64;
/// So much of an operand stays in the level 2 cache without help.
constexpr int64_t kCachedBytes = 256 << 10;
/// Enough lines on their way to hide the latency of memory.
constexpr int64_t kLinesAhead = 96;
constexpr int64_t kEntriesAhead = 1024;

int64_t linesIn(int64_t bytes) { return (bytes + kCacheLine - 1) / kCacheLine; }

void prefetchLines(Builder& code, Reg first, int64_t lines) {
  for (int64_t line = 0; line < lines; ++line) {
    code.prefetch(code.offset(first, code.integer(line), kCacheLine), 1);
  }
}

}  // namespace

Reg addressOf(Writer& writer, Value dense, const std::vector<Expr>& index) {
  if (dense->is<prim::Undefined>()) return writer.scratch(0, 1);
  return writer.address(writer.plan.storageOf(dense), index);
}

void prefetchRun(Writer& writer, Value value, Reg first, int count) {
  std::vector<Expr> index(value->rank(), 0);
  index[0] = writer.bind(first, value->size(0));
  if (index[0].constant()) return;
  const Accesses accesses(writer.plan, writer.names, value, index, false);
  for (const Accesses::Read& read : accesses.reads) {
    if (read.offset.stride(idOf(index[0])) != Expr(1) || (read.offset - index[0]).hasVariables()) {
      continue;
    }
    const DType dtype = read.value->dtype();
    const Reg now = writer.address(writer.plan.storageOf(read.value), read.index);
    prefetchLines(writer.code, writer.advance(now, kEntriesAhead, dtype),
                  linesIn(count * byteSize(dtype)));
  }
}

Lookahead::Lookahead(Writer& writer, const CompressedRows& matrix, const Batch& batch, Value dense)
    : writer_(writer), matrix_(matrix), dense_(dense) {
  Builder& code = writer.code;
  const Expr rowBytes =
      product({dense->sizes().begin() + 1, dense->sizes().end()}) * byteSize(dense->dtype());
  scattered_ = code.constant(0, {DType::Bool});
  if (provablyLessEqual(rowBytes * matrix.columns, kCachedBytes)) return;
  linesAhead_ = writer.choose("lines ahead", {kLinesAhead, 0, kLinesAhead / 3, kLinesAhead * 3});
  if (linesAhead_ == 0) return;
  const auto [begin, end] = batch.entries;
  const auto farApart = [&] {
    const Reg last = indexAt(writer, matrix.coordinates, code.sub(end, code.integer(1)));
    const Reg spread = code.sub(last, indexAt(writer, matrix.coordinates, begin));
    const Reg bytes = code.mul(code.apply(ScalarOp::Abs, {spread}), writer.scalar(rowBytes));
    return Regs{code.less(code.integer(kCachedBytes), bytes)};
  };
  scattered_ = code.choose(code.less(begin, end), farApart, [&] { return Regs{scattered_}; })[0];
}

void Lookahead::prefetch(Reg entry, const std::vector<std::vector<Expr>>& starts,
                         int64_t length) const {
  Builder& code = writer_.code;
  const int64_t lines = linesIn(length * byteSize(dense_->dtype()));
  const int64_t distance = std::max<int64_t>(linesAhead_ / (lines * std::ssize(starts)), 1);
  code.when(scattered_, [&] {
    const Reg later =
        code.min(code.add(entry, code.integer(distance)), writer_.scalar(matrix_.entries - 1));
    // This coordinate may not be validated yet, but a prefetch takes any address.
    const Expr column = matrix_.columnOf(writer_, later);
    for (std::vector<Expr> index : starts) {
      index[0] = column;
      prefetchLines(code, addressOf(writer_, dense_, index), lines);
    }
  });
}

}  // namespace ferrule::kernel

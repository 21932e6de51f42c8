#include "kernel/schedules/masked_keys.h"

#include <cmath>
#include <limits>

#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

using enum ScalarOp;

/// A bound on the sums of squares of queries and of keys, and so on their dot products.
constexpr double kTameSquares = 1e30;

}  // namespace

MaskedKeys::MaskedKeys(Writer& writer, std::vector<Expr> head, Span keys)
    : writer_(writer),
      code_(writer.code),
      node_(writer.kernel.anchor),
      head_(std::move(head)),
      keys_(std::move(keys)),
      lanes_(panelLanes(node_->dtype())),
      verdict_(writer.scratch(1, byteSize(DType::I64))) {
  code_.store(code_.integer(-1), verdict_);
}

std::vector<Expr> MaskedKeys::at(const Expr& row, const Expr& column) const {
  std::vector<Expr> index = head_;
  index.insert(index.end(), {row, column});
  return index;
}

Reg MaskedKeys::hidesGroup(const Span& rows, const Expr& group) {
  const Span keys = writer_.block(group, lanes_, keys_.length);
  const Regs none = {code_.constant(0, {DType::I32, lanes_})};
  const auto addRow = [&](const Expr& row, const Regs& before) {
    return writer_.vectorLoop(keys, lanes_, before, [&](const Expr& key, const Regs& seen) {
      Reg open = Elements(writer_).get(node_->operands[3], at(row, keys_.begin + key));
      if (open.type.dtype != DType::Bool) {
        const Reg closed = code_.constant(-std::numeric_limits<double>::infinity(), open.type);
        open = code_.apply(Not, {code_.equal(open, closed)});
      }
      if (const Reg real = writer_.lanes().mask) open = code_.apply(And, {open, real});
      return Regs{code_.apply(Or, {seen[0], code_.cast(open, DType::I32)})};
    });
  };
  const Reg any = code_.reduce(Max, writer_.loop(rows, none, addRow).front());
  return code_.equal(any, code_.constant(0, any.type));
}

Reg MaskedKeys::isTame(int operand, const Span& rows) {
  const Value matrix = node_->operands[operand];
  const auto addRow = [&](const Expr& row, const Regs& before) {
    const Span all = Span::whole(matrix->size(-1));
    return writer_.vectorLoop(all, lanes_, before, [&](const Expr& column, const Regs& sums) {
      const Reg value = Elements(writer_).get(matrix, at(row, column));
      return Regs{code_.fma(value, value, sums[0])};
    });
  };
  const Regs zeros = {code_.constant(0, {matrix->dtype(), lanes_})};
  const Reg total = code_.reduce(Add, writer_.loop(rows, zeros, addRow).front());
  const double scale = std::max(std::abs(node_->as<prim::Attention>()->scale), 1.0);
  return code_.less(total, code_.constant(kTameSquares / scale, total.type));
}

Reg MaskedKeys::blockIsTame() {
  code_.when(code_.less(code_.load({}, verdict_), code_.integer(0)), [&] {
    const Reg keys = isTame(1, keys_);
    code_.store(code_.cast(code_.apply(And, {keys, isTame(2, keys_)}), DType::I64), verdict_);
  });
  return code_.equal(code_.load({}, verdict_), code_.integer(1));
}

Reg MaskedKeys::needed(const Span& rows) {
  const Expr groups = ceilDiv(keys_.length, lanes_);
  const Reg one = code_.integer(1);
  Regs no = {code_.constant(0, {DType::Bool})};
  const auto endsHidden = [&](const Regs& count) {
    const auto test = [&] {
      return Regs{hidesGroup(rows, writer_.bind(code_.sub(count[0], one), groups))};
    };
    return code_.choose(code_.less(code_.integer(0), count[0]), test, [&] { return no; }).front();
  };
  const Reg kept = code_.loopWhile({writer_.scalar(groups)}, endsHidden, [&](const Regs& count) {
    return Regs{code_.sub(count[0], one)};
  })[0];
  const Reg fewer = code_.mul(kept, code_.integer(lanes_));
  const Reg all = writer_.scalar(keys_.length);
  const auto ifTame = [&] {
    const Reg queries = isTame(0, rows);
    return Regs{code_.select(code_.apply(And, {queries, blockIsTame()}), fewer, all)};
  };
  return code_.choose(code_.less(fewer, all), ifTame, [&] { return Regs{all}; }).front();
}

}  // namespace ferrule::kernel

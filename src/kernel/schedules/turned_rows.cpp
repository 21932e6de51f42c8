#include "kernel/schedules/turned_rows.h"

#include "kernel/schedules/panels.h"

namespace ferrule::kernel {

TurnedRows::TurnedRows(ProductOperands& operands, int64_t rows, int64_t depth)
    : operands_(operands),
      writer_(operands.writer),
      dtype_(writer_.kernel.anchor->dtype()),
      side_(writer_.nativeLanes(dtype_)),
      // One spare line keeps the rows from sharing cache sets.
      stride_(roundUp(depth, panelLanes(dtype_)).offset() + panelLanes(dtype_)),
      memory_(writer_.scratch(roundUp(rows, side_) * stride_, byteSize(dtype_))) {}

Reg TurnedRows::row(const Expr& number) {
  return writer_.advance(memory_, number * stride_, dtype_);
}

Regs TurnedRows::loadSquare(const Expr& row, const std::vector<Expr>& depths, Reg mask) {
  const Storage& storage = writer_.plan.storageOf(writer_.kernel.anchor->operands[0]);
  std::vector<Expr> index = operands_.problem.left(operands_.batch, row, 0).index;
  Regs square;
  for (const Expr& k : depths) {
    index.back() = k;
    square.push_back(writer_.code.load({dtype_, side_}, writer_.address(storage, index), mask));
  }
  return square;
}

void TurnedRows::fill(const Span& rows, const Span& depth) {
  Builder& code = writer_.code;
  writer_.loop(Span::whole(ceilDiv(depth.length, side_)), [&](const Expr& step) {
    std::vector<Expr> depths;
    for (int i = 0; i < side_; ++i) {
      const Expr k = depth.begin + step * side_ + i;
      depths.push_back(
          exactDiv(depth.extent, side_) ? k : writer_.let(min(k, depth.extent - 1), depth.extent));
    }
    writer_.loop(Span::whole(ceilDiv(rows.length, side_)), [&](const Expr& group) {
      const Expr first = rows.begin + group * side_;
      const Expr left = rows.extent - first;
      const auto whole = [&] { return loadSquare(first, depths, {}); };
      const auto partial = [&] {
        return loadSquare(first, depths, code.firstLanes(writer_.scalar(min(left, side_)), side_));
      };
      const Regs square =
          transpose(code, code.choose(writer_.allNonNegative({left - side_}), whole, partial));
      const Reg corner = writer_.advance(row(group * side_), step * side_, dtype_);
      for (int i = 0; i < side_; ++i) {
        code.store(square[i], writer_.advance(corner, i * stride_, dtype_));
      }
    });
  });
}

}  // namespace ferrule::kernel

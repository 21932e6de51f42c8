#include "kernel/schedules/panels.h"

#include "kernel/plan/accesses.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

std::vector<Expr> indexOf(const Matrix& matrix, const Expr& depth, const Expr& column) {
  std::vector<Expr> index = matrix.batch;
  index.push_back(matrix.transposed ? column : depth);
  index.push_back(matrix.transposed ? depth : column);
  return index;
}

Reg shuffle(Builder& code, Reg a, Reg b, const std::function<int(int lane)>& source) {
  std::vector<int64_t> mask(a.type.lanes);
  for (int lane = 0; lane < a.type.lanes; ++lane) mask[lane] = source(lane);
  return code.shuffle(a, b, mask);
}

}  // namespace

Regs transpose(Builder& code, Regs rows) {
  const int lanes = static_cast<int>(rows.size());
  // Shuffles within 16 bytes are the cheap ones, so those blocks are turned first and then swapped.
  const int block = std::min(lanes, 16 / byteSize(rows.front().type.dtype));
  for (int round = 1; round < block; round *= 2) {
    const Regs before = rows;
    for (int row = 0; row < lanes; ++row) {
      const int first = row / block * block + row % block / 2;
      rows[row] = shuffle(code, before[first], before[first + block / 2], [&](int lane) {
        return lane % 2 * lanes + lane / block * block + row % 2 * (block / 2) + lane % block / 2;
      });
    }
  }
  for (int distance = block; distance < lanes; distance *= 2) {
    const Regs before = rows;
    for (int row = 0; row < lanes; ++row) {
      rows[row] = shuffle(code, before[row & ~distance], before[row | distance], [&](int lane) {
        return ((lane & distance) != 0 ? lanes : 0) + (lane & ~distance) + (row & distance);
      });
    }
  }
  return rows;
}

Panels::Panels(Writer& writer, DType dtype, const Expr& depth, const Expr& columns)
    : writer_(writer),
      dtype_(dtype),
      lanes_(panelLanes(dtype)),
      // One spare line keeps the panels from sharing cache sets.
      stride_((roundUp(depth, lanes_) + 1) * lanes_),
      memory_(writer.scratch(ceilDiv(columns, lanes_) * stride_, byteSize(dtype))) {}

Reg Panels::place(const Expr& depth, const Expr& column) {
  const Expr offset = floorDiv(column, lanes_) * stride_ + depth * lanes_ + mod(column, lanes_);
  return writer_.advance(memory_, offset, dtype_);
}

void Panels::pack(const Matrix& matrix, const Span& depth, const Span& columns) {
  const Expr k = writer_.names.fresh(depth.extent);
  const Expr n = writer_.names.fresh(columns.extent);
  const Expr offset =
      Accesses(writer_.plan, writer_.names, matrix.value, indexOf(matrix, k, n), false)
          .mainOffset();
  if (typicalStep(offset, k) == 1 && typicalStep(offset, n) != 1) {
    packByColumns(matrix, depth, columns);
  } else {
    packByRows(matrix, depth, columns);
  }
}

void Panels::packByRows(const Matrix& matrix, const Span& depth, const Span& columns) {
  writer_.loop(depth, [&](const Expr& k) {
    writer_.vectorLoop(columns, lanes_, {}, [&](const Expr& n, const Regs&) {
      const Reg values = Elements(writer_).get(matrix.value, indexOf(matrix, k, n));
      const Expr offset =
          floorDiv(n - columns.begin, lanes_) * stride_ + (k - depth.begin) * lanes_;
      writer_.code.store(writer_.code.splat(values, lanes_),
                         writer_.advance(memory_, offset, dtype_));
      return Regs{};
    });
  });
}

void Panels::packByColumns(const Matrix& matrix, const Span& depth, const Span& columns) {
  const int side = writer_.nativeLanes(dtype_);
  const Expr groups = ceilDiv(columns.length, lanes_) * (lanes_ / side);
  writer_.loop(Span::whole(groups), [&](const Expr& group) {
    std::vector<Expr> sources;
    for (int i = 0; i < side; ++i) {
      const Expr n = columns.begin + group * side + i;
      sources.push_back(exactDiv(columns.extent, lanes_)
                            ? n
                            : writer_.let(min(n, columns.extent - 1), columns.extent));
    }
    writer_.vectorLoop(depth, side, {}, [&](const Expr& k, const Regs&) {
      Regs square;
      for (const Expr& n : sources) {
        square.push_back(
            writer_.code.splat(Elements(writer_).get(matrix.value, indexOf(matrix, k, n)), side));
      }
      square = transpose(writer_.code, square);
      const Reg corner = place(k - depth.begin, group * side);
      for (int i = 0; i < side; ++i)
        writer_.code.store(square[i], writer_.advance(corner, int64_t{i} * lanes_, dtype_));
      return Regs{};
    });
  });
}

}  // namespace ferrule::kernel

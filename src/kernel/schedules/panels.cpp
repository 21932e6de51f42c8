#include "kernel/schedules/panels.h"

#include "kernel/plan/accesses.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

constexpr int kShortestRun = 4;
constexpr int kRowsAtOnce = 4;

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
  } else if (n.constant() || offset.stride(idOf(n))) {
    packByRows(matrix, depth, columns);
  } else if (const int run = contiguousRun(offset, n); run > 1) {
    packByRuns(matrix, depth, columns, run);
  } else {
    packByPanels(matrix, depth, columns);
  }
}

/// The most columns, up to a panel, that lie side by side wherever they start at a multiple of it.
int Panels::contiguousRun(const Expr& offset, const Expr& column) {
  for (int run = lanes_; run >= kShortestRun; run /= 2) {
    const std::optional<Expr> count = exactDiv(extentOf(column), run);
    if (!count) continue;
    const Expr lane = writer_.names.fresh(run);
    const Expr inRun = with({offset}, column, writer_.names.fresh(*count) * run + lane).front();
    if (inRun.stride(idOf(lane)) == Expr(1)) return run;
  }
  return 1;
}

void Panels::copyVector(const Matrix& matrix, const Expr& depth, const Expr& column, Reg to) {
  const Reg values = Elements(writer_).get(matrix.value, indexOf(matrix, depth, column));
  writer_.code.store(writer_.code.splat(values, writer_.lanes().count), to);
}

void Panels::packByRuns(const Matrix& matrix, const Span& depth, const Span& columns, int run) {
  // A few rows at a time share the work of finding each run.
  writer_.loop(Span::whole(ceilDiv(depth.length, kRowsAtOnce)), [&](const Expr& group) {
    std::vector<Expr> rows;
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const Expr k = depth.begin + min(group * kRowsAtOnce + i, depth.length - 1);
      rows.push_back(writer_.let(k, depth.extent));
    }
    writer_.loop(Span::whole(floorDiv(columns.length, run)), [&](const Expr& number) {
      const Expr first =
          writer_.let(floorDiv(columns.begin, run) + number, floorDiv(columns.extent, run));
      const Reg corner = place(group * kRowsAtOnce, number * run);
      writer_.onVector(0, run, run, [&](const Expr& lane) {
        for (int i = 0; i < kRowsAtOnce; ++i) {
          copyVector(matrix, rows[i], first * run + lane,
                     writer_.advance(corner, int64_t{i} * lanes_, dtype_));
        }
      });
    });
  });
}

/// With the columns outermost, each lane's share of the address is computed once.
void Panels::packByPanels(const Matrix& matrix, const Span& depth, const Span& columns) {
  writer_.vectorLoop(columns, lanes_, {}, [&](const Expr& n, const Regs&) {
    const Reg panel =
        writer_.advance(memory_, floorDiv(n - columns.begin, lanes_) * stride_, dtype_);
    writer_.loop(depth, [&](const Expr& k) {
      copyVector(matrix, k, n, writer_.advance(panel, (k - depth.begin) * lanes_, dtype_));
    });
    return Regs{};
  });
}

void Panels::packByRows(const Matrix& matrix, const Span& depth, const Span& columns) {
  writer_.loop(depth, [&](const Expr& k) {
    writer_.vectorLoop(columns, lanes_, {}, [&](const Expr& n, const Regs&) {
      const Expr offset =
          floorDiv(n - columns.begin, lanes_) * stride_ + (k - depth.begin) * lanes_;
      copyVector(matrix, k, n, writer_.advance(memory_, offset, dtype_));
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

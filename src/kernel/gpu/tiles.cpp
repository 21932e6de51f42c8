#include "kernel/gpu/tiles.h"

#include <algorithm>
#include <numeric>

#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {
namespace {

/// Up to this many copies by one thread are written out, so that their loads overlap.
constexpr int64_t kMostUnrolled = 4;

}  // namespace

Tiles::Tiles(Writer& writer, DType dtype, const TileShape& shape)
    : writer_(writer), code_(writer.code), dtype_(dtype), shape_(shape) {
  const Expr thread = writer.thread();
  down_ = writer.let(floorDiv(thread, shape.threadsAcross), shape.threadsDown);
  across_ = writer.let(mod(thread, shape.threadsAcross), shape.threadsAcross);
  // Each line is one vector longer than its contents, which spreads a column over the banks.
  left_ = writer.local((shape.rows() + shape.lanes) * (shape.depth + shape.lanes), dtype);
  right_ = writer.local((shape.columns() + shape.lanes) * shape.depth, dtype);
}

Regs Tiles::zeros() const {
  const size_t count = static_cast<size_t>(shape_.rowsEach) * shape_.vectorsEach;
  return {count, code_.constant(0, {dtype_, shape_.lanes})};
}

// What lies outside the operand is copied as zeros.
void Tiles::copy(const Side& side, int64_t length, const Expr& block, const Expr& extent,
                 const Panel& panel) {
  const int64_t lineLength = side.alongDepth ? shape_.depth : length;
  const int64_t lines = side.alongDepth ? length : shape_.depth;
  const int lanes = static_cast<int>(std::gcd<int64_t>(shape_.lanes, lineLength));
  const int64_t vectors = lineLength / lanes;
  const Span positions{side.first, length, side.extent};
  const Span depths{block * shape_.depth, shape_.depth, extent};
  const Span& along = side.alongDepth ? depths : positions;
  const Span& between = side.alongDepth ? positions : depths;
  const int64_t step = side.alongDepth ? panel.depthStride : panel.positionStride;
  const int64_t lineStep = side.alongDepth ? panel.positionStride : panel.depthStride;
  const Regs zero = {code_.constant(0, {dtype_, lanes})};

  const auto copyVector = [&](Reg number) {
    const Expr flat = writer_.bind(number, lines * vectors);
    const Expr line = writer_.let(floorDiv(flat, vectors), lines);
    const Expr first = (flat - line * vectors) * lanes;
    const auto readLine = [&](const Expr& outer, const Regs&) {
      const auto read = [&](const Expr& inner, const Regs&) {
        const Reg value = side.alongDepth ? side.element(outer, inner) : side.element(inner, outer);
        return Regs{code_.splat(value, lanes)};
      };
      const Reg start = writer_.scalar(along.begin + first);
      return writer_.onLanes(start, along.extent, lanes, lineLength, zero, read);
    };
    const Reg outer = writer_.scalar(between.begin + line);
    const Reg value = writer_.onLanes(outer, between.extent, 1, lines, zero, readLine)[0];
    const Reg place = writer_.advance(panel.memory, line * lineStep + first * step, dtype_);
    if (step == 1) return code_.store(value, place);
    for (int lane = 0; lane < lanes; ++lane) {
      code_.store(code_.extract(value, lane), writer_.advance(place, step * lane, dtype_));
    }
  };
  const int64_t threads = shape_.threads();
  const Reg thread = writer_.scalar(writer_.thread());
  if (lines * vectors % threads != 0 || lines * vectors > kMostUnrolled * threads) {
    return code_.loop(thread, code_.integer(lines * vectors), code_.integer(threads), copyVector);
  }
  for (int64_t done = 0; done < lines * vectors; done += threads) {
    copyVector(code_.add(thread, code_.integer(done)));
  }
}

Regs Tiles::add(const Regs& sums, const Side& left, const Side& right, const Expr& block,
                const Expr& extent) {
  const Panel panel = left.alongDepth ? Panel{left_, shape_.depth + shape_.lanes, 1}
                                      : Panel{left_, 1, shape_.rows() + shape_.lanes};
  copy(left, shape_.rows(), block, extent, panel);
  return add(sums, panel, right, block, extent);
}

Regs Tiles::add(const Regs& sums, const Panel& left, const Side& right, const Expr& block,
                const Expr& extent) {
  const Panel panel{right_, 1, shape_.columns() + shape_.lanes};
  copy(right, shape_.columns(), block, extent, panel);
  code_.barrier();
  const Reg rows = writer_.advance(left.memory, row(0) * left.positionStride, dtype_);
  const Reg columns = writer_.advance(panel.memory, column(0), dtype_);
  const Span steps{0, writer_.block(block, shape_.depth, extent).length, shape_.depth};
  const Regs results = writer_.loop(steps, sums, [&](const Expr& k, Regs next) {
    const Reg factors = writer_.advance(rows, k * left.depthStride, dtype_);
    const Reg line = writer_.advance(columns, k * panel.depthStride, dtype_);
    Regs vectors;
    for (int v = 0; v < shape_.vectorsEach; ++v) {
      const Reg place = writer_.advance(line, column(v) - column(0), dtype_);
      vectors.push_back(code_.load({dtype_, shape_.lanes}, place));
    }
    auto sum = next.begin();
    for (int i = 0; i < shape_.rowsEach; ++i) {
      const Reg factor =
          code_.load({dtype_}, writer_.advance(factors, i * left.positionStride, dtype_));
      for (const Reg vector : vectors) {
        *sum = code_.fma(factor, vector, *sum);
        ++sum;
      }
    }
    return next;
  });
  code_.barrier();
  return results;
}

// The sums take turns in the first register, so that the epilogue is written only once.
void Tiles::finish(const Regs& sums, const Side& rows, const Side& columns,
                   const std::function<std::vector<Expr>(const Expr&, const Expr&)>& index) {
  writer_.loop(Span::whole(std::ssize(sums)), sums, [&](const Expr& number, Regs queue) {
    const Reg i = writer_.scalar(rows.first + row(floorDiv(number, shape_.vectorsEach)));
    const Reg j = writer_.scalar(columns.first + column(mod(number, shape_.vectorsEach)));
    writer_.onLanes(i, rows.extent, 1, shape_.rows(), {}, [&](const Expr& row, const Regs&) {
      const auto write = [&](const Expr& column, const Regs&) {
        Elements(writer_).finishAnchor(index(row, column), queue.front());
        return Regs{};
      };
      return writer_.onLanes(j, columns.extent, shape_.lanes, shape_.columns(), {}, write);
    });
    std::ranges::rotate(queue, queue.begin() + 1);
    return queue;
  });
}

}  // namespace ferrule::kernel::gpu

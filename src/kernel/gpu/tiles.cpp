#include "kernel/gpu/tiles.h"

#include <algorithm>

#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {

void forEachSum(Writer& writer, const Regs& sums,
                const std::function<void(const Expr&, Reg)>& body) {
  writer.loop(Span::whole(std::ssize(sums)), sums, [&](const Expr& number, Regs queue) {
    body(number, queue.front());
    std::ranges::rotate(queue, queue.begin() + 1);
    return queue;
  });
}

void finishVector(Writer& writer, const TileShape& shape, const Side& rows, const Side& columns,
                  const Tiles::Index& index, const Expr& down, const Expr& across, Reg sum) {
  const Reg i = writer.scalar(rows.first + down);
  const Reg j = writer.scalar(columns.first + across);
  writer.onLanes(i, rows.extent, 1, shape.rows(), {}, [&](const Expr& row, const Regs&) {
    const auto write = [&](const Expr& column, const Regs&) {
      Elements(writer).finishAnchor(index(row, column), sum);
      return Regs{};
    };
    return writer.onLanes(j, columns.extent, shape.lanes, shape.columns(), {}, write);
  });
}

Tiles::Tiles(Writer& writer, DType dtype, const TileShape& shape)
    : writer_(writer), code_(writer.code), dtype_(dtype), shape_(shape) {
  const std::vector<Expr> place =
      unflatten(writer.thread(), {shape.slices, shape.threadsDown, shape.threadsAcross});
  slice_ = writer.let(place[0], shape.slices);
  down_ = writer.let(place[1], shape.threadsDown);
  across_ = writer.let(place[2], shape.threadsAcross);
  memory_ = writer.local(shape.localElements(), dtype);
  const Expr start = roundUp(shape.leftElements(), shape.lanes);
  right_ = {writer.advance(memory_, start, dtype), 1, shape.columns() + shape.lanes};
}

Regs Tiles::zeros() const {
  const size_t count = static_cast<size_t>(shape_.rowsEach) * shape_.vectorsEach;
  return {count, code_.constant(0, {dtype_, shape_.lanes})};
}

Panel Tiles::leftPanel(const Side& left) const {
  return left.alongDepth ? Panel{memory_, shape_.depth + shape_.lanes, 1}
                         : Panel{memory_, 1, shape_.rows() + shape_.lanes};
}

PanelCopy Tiles::leftCopy(const Side& left) const {
  return {writer_, dtype_, shape_, left, shape_.rows(), leftPanel(left)};
}

PanelCopy Tiles::rightCopy(const Side& right) const {
  return {writer_, dtype_, shape_, right, shape_.columns(), right_};
}

// A GPU is faster over the zeros at the end than in a loop that it cannot unroll.
Expr Tiles::usedDepth(const DepthBlock& block) {
  if (writer_.hasGpuThreads()) return shape_.depth;
  return writer_.block(block.number, shape_.depth, block.extent).length;
}

// The next block is on its way from memory while this one is multiplied.
Regs Tiles::multiply(const Side& left, const Side& right, const Expr& steps,
                     const std::function<DepthBlock(const Expr&)>& blockOf) {
  PanelCopy rows = leftCopy(left);
  PanelCopy columns = rightCopy(right);
  if (!rows.fitsRegisters() || !columns.fitsRegisters()) {
    return writer_.loop(Span::whole(steps), zeros(), [&](const Expr& step, const Regs& sums) {
      return add(sums, left, right, blockOf(step));
    });
  }
  const auto joined = [](Regs first, const Regs& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  };
  const auto fetch = [&](const Expr& step, const Regs& otherwise) {
    const Reg number = writer_.scalar(step);
    const auto read = [&] {
      const DepthBlock block = blockOf(writer_.bind(number, steps));
      Regs share = rows.fetch(block);
      return joined(std::move(share), columns.fetch(block));
    };
    return code_.choose(code_.less(number, writer_.scalar(steps)), read, [&] { return otherwise; });
  };
  const Regs first = fetch(0, joined(rows.zeros(), columns.zeros()));
  const auto step = [&](const Expr& number, const Regs& carried) {
    const auto sums = carried.begin() + std::ssize(first);
    const Regs share(carried.begin(), sums);
    rows.stash(share);
    columns.stash(std::span(share).subspan(rows.zeros().size()));
    Regs next = fetch(number + 1, share);
    code_.barrier();  // only now, or NVIDIA's assembler would move the loads behind the product
    return joined(std::move(next), addPanels({sums, carried.end()}, leftPanel(left), shape_.depth));
  };
  const Regs last = writer_.loop(Span::whole(steps), joined(first, zeros()), step);
  return {last.begin() + std::ssize(first), last.end()};
}

Regs Tiles::add(const Regs& sums, const Side& left, const Side& right, const DepthBlock& block) {
  PanelCopy rows = leftCopy(left);
  if (!rows.fitsRegisters()) {
    rows.copy(block);
    return add(sums, leftPanel(left), right, block);
  }
  const Regs share = rows.fetch(block);
  rightCopy(right).copy(block);
  rows.stash(share);
  code_.barrier();
  return addPanels(sums, leftPanel(left), usedDepth(block));
}

Regs Tiles::add(const Regs& sums, const Panel& left, const Side& right, const DepthBlock& block) {
  rightCopy(right).copy(block);
  code_.barrier();
  return addPanels(sums, left, usedDepth(block));
}

/// By step, and then by row. A GPU reads whole vectors of them, whichever way they lie.
std::vector<Regs> Tiles::readFactors(Reg first, const Panel& left, int steps) {
  const bool alongRows =
      writer_.hasGpuThreads() && left.positionStride == 1 && shape_.rowsEach % shape_.lanes == 0;
  const int lanes = alongRows ? shape_.lanes : steps;
  std::vector<Regs> factors(steps);
  for (int i = 0; i < shape_.rowsEach; i += alongRows ? lanes : 1) {
    const Reg place = writer_.advance(first, i * left.positionStride, dtype_);
    const Reg vector = writer_.loadLocal({dtype_, lanes}, place);
    for (int lane = 0; lane < lanes; ++lane) {
      factors[alongRows ? 0 : lane].push_back(code_.extract(vector, lane));
    }
  }
  return factors;
}

Regs Tiles::addPanels(const Regs& sums, const Panel& left, const Expr& depth) {
  const int64_t share = shape_.depth / shape_.slices;
  const bool alongDepth =
      writer_.hasGpuThreads() && left.depthStride == 1 && share % shape_.lanes == 0;
  const int steps = alongDepth ? shape_.lanes : 1;
  const Expr start = slice_ * share;
  const Reg rows =
      writer_.advance(left.memory, row(0) * left.positionStride + start * left.depthStride, dtype_);
  const Reg columns =
      writer_.advance(right_.memory, column(0) + start * right_.depthStride, dtype_);
  const Span rounds{0, floorDiv(depth, int64_t{shape_.slices} * steps), share / steps};
  const Regs results = writer_.loop(rounds, sums, [&](const Expr& round, Regs next) {
    Expr k = round * steps;
    const Reg first = writer_.advance(rows, k * left.depthStride, dtype_);
    for (const Regs& factors : readFactors(first, left, steps)) {
      const Reg line = writer_.advance(columns, k * right_.depthStride, dtype_);
      Regs vectors;
      for (int v = 0; v < shape_.vectorsEach; ++v) {
        const Reg place = writer_.advance(line, column(v) - column(0), dtype_);
        vectors.push_back(writer_.loadLocal({dtype_, shape_.lanes}, place));
      }
      // Row by row, so that a CPU needs a register for only one factor at a time.
      for (size_t i = 0; i < next.size(); ++i) {
        next[i] = code_.fma(factors[i / vectors.size()], vectors[i % vectors.size()], next[i]);
      }
      k = k + 1;
    }
    return next;
  });
  code_.barrier();
  return results;
}

void Tiles::finish(const Regs& sums, const Side& rows, const Side& columns, const Index& index) {
  if (shape_.slices == 1) {
    forEachSum(writer_, sums, [&](const Expr& number, Reg sum) {
      finishVector(writer_, shape_, rows, columns, index, row(floorDiv(number, shape_.vectorsEach)),
                   column(mod(number, shape_.vectorsEach)), sum);
    });
    return;
  }
  const int64_t area = shape_.rows() * shape_.columns();
  for (int i = 0; i < std::ssize(sums); ++i) {
    const Expr place =
        row(i / shape_.vectorsEach) * shape_.columns() + column(i % shape_.vectorsEach);
    writer_.storeLocal(sums[i], writer_.advance(memory_, slice_ * area + place, dtype_));
  }
  code_.barrier();
  const int64_t vectors = area / shape_.lanes;
  code_.loop(writer_.scalar(writer_.thread()), code_.integer(vectors),
             code_.integer(shape_.threads()), [&](Reg number) {
               const Expr place = writer_.bind(number, vectors) * shape_.lanes;
               Reg total;
               for (int slice = 0; slice < shape_.slices; ++slice) {
                 const Reg part = writer_.loadLocal(
                     sums[0].type, writer_.advance(memory_, slice * area + place, dtype_));
                 total = total ? code_.add(total, part) : part;
               }
               finishVector(writer_, shape_, rows, columns, index,
                            floorDiv(place, shape_.columns()), mod(place, shape_.columns()), total);
             });
}

}  // namespace ferrule::kernel::gpu

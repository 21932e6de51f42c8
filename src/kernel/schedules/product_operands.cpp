#include "kernel/schedules/product_operands.h"

#include <numeric>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/strip.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kMostShallowDepth = 192;
/// Sums in line never leave their registers, so they would round more beyond this.
constexpr int64_t kDeepestInLine = 256;
/// An operand or a result of this size has left the level 2 cache.
constexpr int64_t kDistantBytes = 3 << 19;
constexpr int64_t kRowsAhead = 2 * kStripRows;
/// With fewer rows, waiting for the panels counts for more, and the strip function prefetches them.
constexpr int64_t kFewestShallowRows = 96;

/// One vector from a power of two of equal ones.
Reg concatenate(Builder& code, const Regs& pieces) {
  if (pieces.size() == 1) return pieces.front();
  const auto middle = pieces.begin() + std::ssize(pieces) / 2;
  const Reg low = concatenate(code, {pieces.begin(), middle});
  const Reg high = concatenate(code, {middle, pieces.end()});
  std::vector<int64_t> lanes(size_t{2} * low.type.lanes);
  std::iota(lanes.begin(), lanes.end(), 0);
  return code.shuffle(low, high, lanes);
}

/// The current lanes of one row of the packed operand, from as many panels as they span.
Reg loadColumns(ProductOperands& operands, const Expr& depth, const Expr& column) {
  Writer& writer = operands.writer;
  const Value right = writer.kernel.anchor->operands[1];
  const int width = panelLanes(right->dtype());
  const int lanes = std::min(writer.lanes().count, width);
  Regs pieces;
  for (int piece = 0; piece < writer.lanes().count / lanes; ++piece) {
    Expr panel = floorDiv(column, width) + piece;
    if (writer.lanes().mask) panel = min(panel, right->size(-3) - 1);
    const Reg first = operands.packed(panel, depth, lanes < width ? mod(column, width) : 0);
    pieces.push_back(writer.code.load({right->dtype(), lanes}, first));
  }
  return concatenate(writer.code, pieces);
}

Regs addSegment(ProductOperands& operands, const std::vector<Expr>& rows, const Expr& segment,
                const Expr& column, const Regs& before) {
  Writer& writer = operands.writer;
  const DType dtype = before.front().type.dtype;
  const int64_t depth = operands.problem.depth.offset();
  Regs runs;
  for (const Expr& row : rows) runs.push_back(operands.run(row, segment, 0));
  const auto addSteps = [&](const Expr& first, int64_t count, Regs sums) {
    for (int64_t step = 0; step < count; ++step) {
      const Reg right = loadColumns(operands, segment * depth + first + step, column);
      for (size_t i = 0; i < runs.size(); ++i) {
        const Reg left = writer.code.load({dtype}, writer.advance(runs[i], first + step, dtype));
        sums[i] = writer.code.fma(left, right, sums[i]);
      }
    }
    return sums;
  };
  const int64_t rounds = depth / kStripUnroll;
  const auto addRound = [&](const Expr& round, const Regs& sums) {
    return addSteps(round * kStripUnroll, kStripUnroll, sums);
  };
  return addSteps(rounds * kStripUnroll, depth % kStripUnroll,
                  writer.loop(Span::whole(rounds), before, addRound));
}

/// A shallow strip is over too soon for the processor to fetch large operands in time.
void prefetchLaterStrip(ProductOperands& operands, const Expr& firstRow, const Span& columns) {
  Writer& writer = operands.writer;
  const Product& problem = operands.problem;
  const DType dtype = writer.kernel.anchor->dtype();
  const auto isDistant = [&](Value value) {
    return product(value->sizes()).hint() * byteSize(dtype) >= kDistantBytes;
  };
  const bool left =
      problem.segments == 1 &&
      writer.chooseWhether("prefetch rows", isDistant(writer.kernel.anchor->operands[0]));
  const bool narrow = problem.columns.hint() <= kMostPrefetchedColumns;
  const bool results =
      writer.chooseWhether("prefetch results", narrow && isDistant(writer.kernel.anchor));
  if (!left && !results) return;
  writer.loop(Span::whole(kStripRows), [&](const Expr& i) {
    const Expr row = writer.let(min(firstRow + kRowsAhead + i, problem.rows - 1), problem.rows);
    for (int64_t k = 0; left && k < problem.depth.offset(); k += panelLanes(dtype)) {
      writer.code.prefetch(operands.run(row, 0, k), 1);
    }
    if (!results) return;
    prefetchRow(writer, columns,
                [&](const Expr& column) { return problem.result(operands.batch, row, column); });
  });
}

}  // namespace

ProductOperands::ProductOperands(Writer& writer, const Product& problem, std::vector<Expr> batch,
                                 int64_t longestRun)
    : writer(writer), problem(problem), batch(std::move(batch)) {
  const Value anchor = writer.kernel.anchor;
  if (problem.padded) {
    zeros_ = allocateZeros(writer, anchor->operands[0]->dtype(),
                           longestRun * wordElements(anchor->operands[1]->dtype()));
  }
}

Reg ProductOperands::run(const Expr& row, const Expr& segment, const Expr& depth) {
  const Value left = writer.kernel.anchor->operands[0];
  const Product::Run found = problem.left(batch, row, segment);
  const Reg first = writer.address(writer.plan.storageOf(left), found.index);
  const int word = wordElements(writer.kernel.anchor->operands[1]->dtype());
  const Reg pointer = writer.advance(first, depth * word, left->dtype());
  return zeros_ ? writer.code.select(writer.allNonNegative(found.inside), pointer, zeros_)
                : pointer;
}

Reg ProductOperands::packed(const Expr& panel, const Expr& depth, const Expr& lane) {
  const Value right = writer.kernel.anchor->operands[1];
  std::vector<Expr> index = right->rank() > 3 ? batch : std::vector<Expr>();
  index.insert(index.end(), {panel, depth, lane});
  return writer.address(writer.plan.storageOf(right), index);
}

bool goesInLine(const Writer& writer, const Product& problem) {
  const std::optional<int64_t> depth = (problem.segments * problem.depth).constant();
  if (!problem.packed || !depth || *depth > kDeepestInLine) return false;
  const bool usual = *depth <= kMostShallowDepth && problem.rows.hint() >= kFewestShallowRows;
  return writer.chooseWhether("in line", usual);
}

void multiplyShallowStrip(ProductOperands& operands, const Expr& firstRow, const Span& columns) {
  Writer& writer = operands.writer;
  const Product& problem = operands.problem;
  const DType dtype = writer.kernel.anchor->dtype();
  std::vector<Expr> rows;
  for (int64_t i = 0; i < kStripRows; ++i) {
    // The last strip repeats the last row to be whole.
    const Expr row = min(firstRow + i, problem.rows - 1);
    rows.push_back(row == firstRow + i ? row : writer.let(row, problem.rows));
  }
  prefetchLaterStrip(operands, firstRow, columns);
  const auto lanes = static_cast<int>(tileColumns(writer.environment.target, dtype));
  writer.vectorLoop(columns, lanes, [&](const Expr& column) {
    const Regs zeros(rows.size(), writer.code.constant(0, {dtype, writer.lanes().count}));
    const Regs sums = writer.loop(Span::whole(problem.segments), zeros,
                                  [&](const Expr& segment, const Regs& before) {
                                    return addSegment(operands, rows, segment, column, before);
                                  });
    for (size_t i = 0; i < rows.size(); ++i) {
      Elements(writer).finishAnchor(problem.result(operands.batch, rows[i], column), sums[i]);
    }
  });
}

}  // namespace ferrule::kernel

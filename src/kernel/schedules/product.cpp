#include "kernel/schedules/product.h"

#include <algorithm>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/panels.h"
#include "kernel/schedules/product_operands.h"
#include "kernel/schedules/strip.h"
#include "kernel/schedules/turned_rows.h"

namespace ferrule::kernel {
namespace {

/// One row of a strip, over a block of depth.
constexpr int64_t kDepthBytes = 2048;
/// A block of panels. It shares the level 2 cache with the next one, and with rows and sums.
constexpr int64_t kPanelBytes = 128 << 10;
/// With AVX-512, a packed matrix does best in deep blocks that are about one tile wide.
constexpr int64_t kWideTileDepthBytes = 3072;
constexpr int64_t kSingleRowDepthBytes = 16 << 10;
constexpr int64_t kFewestColumns = 64;
constexpr int64_t kMostColumns = 256;
/// A transposed left operand is turned once per block of columns, so blocks are wide and shallow.
constexpr int64_t kTurnedDepthBytes = 768;
constexpr int64_t kTurnedColumns = 384;
/// From this many rows on, the left operand comes from far away for each block of columns.
constexpr int64_t kManyRows = 1024;
/// With so few rows, the wait for a kernel's first block of panels counts, so blocks are small.
constexpr int64_t kFewRows = 64;
/// The strips that use one block of panels; more where the block has to be packed first.
constexpr int64_t kStripsPerTask = 48;
constexpr int64_t kStripsPerPackingTask = 96;
/// The strips of a transposed left operand that are turned at once: three whole cache lines wide.
constexpr int64_t kStripsPerTurn = 8;
constexpr int64_t kTasksPerExtraThread = 4;
/// The multiply-adds below which a task is not worth handing out.
constexpr int64_t kLeastTaskWork = 1 << 17;

/// The size of equal blocks, each a multiple of `unit` and at most about `most`.
int64_t evenBlock(const Expr& extent, int64_t most, int64_t unit) {
  if (!extent.constant()) return most;
  return roundUp(ceilDiv(extent, ceilDiv(extent, most)), unit).offset();
}

/// A single row reads each panel once, at the speed of memory. That is highest on a few long
/// streams, without prefetching.
bool isSingleRow(const Product& problem) { return problem.packed && problem.rows == 1; }

/// The depth of a block, times its segments. Within one segment, blocks end where a run of the
/// strip does, so their size does not change the results.
int64_t chooseSteps(const Writer& writer, const Product& problem, DType dtype, bool deep) {
  const std::optional<int64_t> known = problem.depth.constant();
  const auto blockOf = [&](int64_t bytes) {
    const int64_t most = bytes / byteSize(dtype);
    // An eighth more lets the nine taps of a 3x3 convolution over 64 channels be one block.
    if (known && *known <= most)
      return *known * evenBlock(problem.segments, most * 9 / 8 / *known, 1);
    if (problem.transposed) return evenBlock(problem.depth, most, panelLanes(dtype));
    if (known && *known <= most + kRunDepth && bytes <= kDepthBytes) return *known;
    return evenBlock(problem.depth, roundUp(most, kRunDepth).offset(), kRunDepth);
  };
  int64_t usual = deep ? kWideTileDepthBytes : kDepthBytes;
  if (isSingleRow(problem) && problem.segments == 1) usual = kSingleRowDepthBytes;
  if (problem.transposed) usual = kTurnedDepthBytes;
  return writer.choose("depth", {blockOf(usual), blockOf(kDepthBytes / 2), blockOf(kDepthBytes),
                                 blockOf(kDepthBytes * 2)});
}

struct Blocking {
  int64_t depth;     ///< of one segment
  int64_t segments;  ///< more than 1 only if `depth` is all of each
  int64_t tile;
  int64_t columns;  ///< at most
  int64_t strips;   ///< at most

  Blocking(const Writer& writer, const Product& problem, DType dtype)
      : tile(tileColumns(writer.environment.target, dtype)),
        strips(problem.packed ? kStripsPerTask : kStripsPerPackingTask) {
    const bool wide = writer.environment.target.vectorBytes == 64;
    const bool deep = wide && problem.packed && problem.segments == 1 && !problem.transposed;
    const int64_t steps = chooseSteps(writer, problem, dtype, deep);
    depth = std::min(steps, problem.depth.constant().value_or(steps));
    segments = steps / depth;
    // Processors with AVX-512 have at least twice the level 2 cache of the smallest without, and a
    // block that is packed here has no next one to share the cache with.
    const int64_t rows = problem.rows.hint();
    const bool roomy = (wide && !deep) || (!problem.packed && rows >= kManyRows);
    const int64_t fitting = kPanelBytes * (roomy ? 2 : 1) / (steps * byteSize(dtype)) / tile * tile;
    int64_t most = std::clamp(fitting, kFewestColumns, kMostColumns);
    if (isSingleRow(problem)) most = kMostColumns;
    if (problem.transposed) most = kTurnedColumns;
    const bool few = problem.packed && rows > kStripRows && rows <= kFewRows;
    const int64_t percent =
        writer.choose("columns, percent", {few ? 50 : 100, 50, 75, 100, 150, 200});
    columns =
        evenBlock(problem.columns, std::max(most * percent / 100 / tile, int64_t{1}) * tile, tile);
    if (rows > strips / 3 * kStripRows)
      strips = writer.choose("strips", {strips, strips / 3, strips * 4});
  }
};

class ProductWriter {
 public:
  ProductWriter(Writer& writer, const Product& problem)
      : writer_(writer),
        problem_(problem),
        dtype_(writer.kernel.anchor->dtype()),
        factors_{writer.kernel.anchor->operands[0]->dtype(),
                 writer.kernel.anchor->operands[1]->dtype()},
        block_(writer, problem, dtype_),
        strips_(ceilDiv(problem.rows, kStripRows)),
        depthBlocks_{ceilDiv(problem.segments, block_.segments),
                     max(ceilDiv(problem.depth, block_.depth), 1)},
        passes_(product(depthBlocks_)),
        sumStride_(block_.columns + panelLanes(dtype_)) {}

  void write() {
    ProductOperands operands(writer_, problem_, chooseTask(), block_.depth);
    if (!isNarrow(factors_.right) && goesInLine(writer_, problem_)) {
      writer_.loop(taskStrips_, [&](const Expr& number) {
        multiplyShallowStrip(operands, number * kStripRows, columns_);
      });
      return;
    }
    table_ = allocateTable(writer_, block_.segments);
    const int64_t kept = passes_ == 1 ? 1 : block_.strips;
    sums_ = writer_.scratch(kept * kStripRows * sumStride_, byteSize(dtype_));
    writer_.loop(Span::whole(passes_), [&](const Expr& pass) { writePass(operands, pass); });
  }

 private:
  /// How many blocks of rows and of columns there are. Each block of rows reads all the panels, and
  /// each block of columns all the rows, so the threads share out the longer side first.
  Shape countBlocks(const Expr& tiles) const {
    const Expr batches = product(problem_.batches);
    // A single row waits for its panels as long as a whole strip multiplies by them.
    const Expr work =
        batches * strips_ * kStripRows * problem_.columns * problem_.segments * problem_.depth;
    const int64_t least = writer_.choose("least task work", {kLeastTaskWork, kLeastTaskWork / 8});
    const Expr threads = clamp(floorDiv(work, least), 1, writer_.environment.threads);
    const Expr wanted =
        (threads - 1) *
        writer_.choose("tasks per thread", {kTasksPerExtraThread, 1, 4 * kTasksPerExtraThread});
    Expr columnBlocks = ceilDiv(problem_.columns, block_.columns);
    if (batches == 1 && problem_.columns.hint() >= problem_.rows.hint()) {
      columnBlocks = min(roundUp(columnBlocks, threads), tiles);
    }
    const Expr rowBlocks =
        max(ceilDiv(strips_, block_.strips), ceilDiv(wanted, batches * columnBlocks));
    // One block of rows stays one; more are rounded up to a multiple of the threads.
    return {min(min(roundUp(rowBlocks, threads), rowBlocks * 2 - 1), strips_), columnBlocks};
  }

  /// Sets the task's strips and columns, and returns its place in the batch.
  std::vector<Expr> chooseTask() {
    const Expr batches = product(problem_.batches);
    const Expr tiles = ceilDiv(problem_.columns, block_.tile);
    const Shape blocks = countBlocks(tiles);
    const Expr task = writer_.task(batches * product(blocks));
    const Expr rowBlocks = writer_.let(blocks[0], strips_ + 1);
    const Expr columnBlocks = writer_.let(blocks[1], tiles + 1);
    std::vector<Expr> position = unflatten(task, {batches, rowBlocks, columnBlocks});
    // A thread takes consecutive tasks, which should share the larger operand.
    const bool wide = problem_.columns.hint() >= problem_.rows.hint();
    if (problem_.rows.hint() > kStripRows && writer_.chooseWhether("columns outermost", wide)) {
      position = unflatten(task, {batches, columnBlocks, rowBlocks});
      std::swap(position[1], position[2]);
    }
    taskStrips_ = writer_.part(position[1], rowBlocks, strips_);
    const Span taskTiles = writer_.part(position[2], columnBlocks, tiles);
    const Expr begin = taskTiles.begin * block_.tile;
    Expr length = taskTiles.length * block_.tile;
    if (!exactDiv(problem_.columns, block_.tile)) {
      length = writer_.let(min(length, problem_.columns - begin), block_.columns + 1);
    }
    columns_ = {begin, length, problem_.columns};
    return unflatten(writer_.let(position[0], batches), problem_.batches);
  }

  Reg packedBlock(ProductOperands& operands, const Expr& column, const Expr& pass) {
    const std::vector<Expr> block = unflatten(pass, depthBlocks_);
    const Expr depth = block[0] * block_.segments * problem_.depth + block[1] * block_.depth;
    return operands.packed(floorDiv(column, panelLanes(dtype_)), depth, 0);
  }

  /// The block after this pass's: deeper, or else the first of the next columns.
  Reg upcomingBlock(ProductOperands& operands, const Expr& pass) {
    const Expr turns = writer_.let(floorDiv(pass + 1, passes_), 2);
    const Expr column = mod(columns_.begin + turns * columns_.length, problem_.columns);
    return packedBlock(operands, writer_.let(column, problem_.columns),
                       writer_.let(pass + 1 - turns * passes_, passes_));
  }

  void writePass(ProductOperands& operands, const Expr& pass) {
    const std::vector<Expr> block = unflatten(pass, depthBlocks_);
    const Span segments = writer_.block(block[0], block_.segments, problem_.segments);
    const Span depth = writer_.block(block[1], block_.depth, problem_.depth);
    Strip strip{.columns = columns_.length,
                .segments = segments.length,
                .depth = depth.length,
                .table = table_,
                .resultStride = sumStride_,
                .accumulate = pass};
    Reg upcoming;
    if (problem_.packed) {
      strip.panels = packedBlock(operands, columns_.begin, pass);
      strip.panelStride = problem_.segments * problem_.depth * panelLanes(dtype_);
      if (writer_.chooseWhether("prefetch panels", !isSingleRow(problem_))) {
        upcoming = upcomingBlock(operands, pass);
        strip.prefetchStep = sharePrefetching(writer_, taskStrips_.length);
      }
    } else {
      Panels panels(writer_, dtype_, block_.depth, block_.columns);
      panels.pack({writer_.kernel.anchor->operands[1], operands.batch}, depth, columns_);
      strip.panels = panels.memory();
      strip.panelStride = panels.stride();
    }
    forEachStrip(operands, segments, depth, [&](const Expr& number, const Span& rows) {
      const Expr local = number - taskStrips_.begin;
      strip.rows = rows.length;
      strip.result =
          writer_.advance(sums_, passes_ == 1 ? 0 : local * kStripRows * sumStride_, dtype_);
      if (upcoming) strip.prefetch = prefetchShare(writer_, strip, upcoming, local);
      const Reg isLast = writer_.allNonNegative({pass + 1 - passes_});
      if (prefetchesResults()) {
        writer_.code.when(isLast, [&] { prefetchEpilogue(operands, rows); });
      }
      multiplyStrip(writer_, factors_, strip);
      writer_.code.when(isLast, [&] { writeEpilogue(operands, rows, strip.result); });
    });
  }

  /// Runs the body on each of the task's strips, once the table points at its rows.
  void forEachStrip(ProductOperands& operands, const Span& segments, const Span& depth,
                    const std::function<void(const Expr& number, const Span& rows)>& body) {
    if (!problem_.transposed) {
      writer_.loop(taskStrips_, [&](const Expr& number) {
        const Span rows = writer_.part(number, strips_, problem_.rows);
        fillTable(operands, rows, segments, depth.begin);
        body(number, rows);
      });
      return;
    }
    TurnedRows turned(operands, kStripsPerTurn * kStripRows, block_.depth);
    writer_.loop(Span::whole(ceilDiv(taskStrips_.length, kStripsPerTurn)), [&](const Expr& turn) {
      const Span local = writer_.block(turn, kStripsPerTurn, taskStrips_.length);
      const Span strips{taskStrips_.begin + local.begin, local.length, strips_};
      const auto firstRow = [&](const Expr& strip) {
        return writer_.part(strip, strips_, problem_.rows).begin;
      };
      const Expr begin = firstRow(strips.begin);
      const Expr end = strips_ == 1 ? problem_.rows : firstRow(strips.begin + strips.length);
      turned.fill({begin, end - begin, problem_.rows}, depth);
      writer_.loop(strips, [&](const Expr& number) {
        const Span rows = writer_.part(number, strips_, problem_.rows);
        writer_.loop(rows, [&](const Expr& row) {
          setTableEntry(writer_, table_, 0, row - rows.begin, turned.row(row - begin));
        });
        body(number, rows);
      });
    });
  }

  void fillTable(ProductOperands& operands, const Span& rows, const Span& segments,
                 const Expr& depth) {
    writer_.loop(rows, [&](const Expr& row) {
      writer_.loop(segments, [&](const Expr& segment) {
        const Reg run = operands.run(row, segment, depth);
        setTableEntry(writer_, table_, segment - segments.begin, row - rows.begin, run);
      });
    });
  }

  bool prefetchesResults() const {
    const Expr bytes = product(writer_.kernel.anchor->sizes()) * byteSize(dtype_);
    return writer_.chooseWhether("prefetch results", bytes.hint() >= 2 * kPanelBytes &&
                                                         block_.columns <= kMostPrefetchedColumns);
  }

  void prefetchEpilogue(ProductOperands& operands, const Span& rows) {
    writer_.loop(rows, [&](const Expr& row) {
      prefetchRow(writer_, columns_,
                  [&](const Expr& column) { return problem_.result(operands.batch, row, column); });
    });
  }

  void writeEpilogue(ProductOperands& operands, const Span& rows, Reg sums) {
    writer_.loop(rows, [&](const Expr& row) {
      const Reg first = writer_.advance(sums, (row - rows.begin) * sumStride_, dtype_);
      finishRow(writer_, first, columns_,
                [&](const Expr& column) { return problem_.result(operands.batch, row, column); });
    });
  }

  Writer& writer_;
  const Product& problem_;
  DType dtype_;
  Factors factors_;
  Blocking block_;
  Expr strips_;
  Shape depthBlocks_;  ///< of segments, and within one
  Expr passes_;
  int64_t sumStride_;

  Span taskStrips_;
  Span columns_;
  Reg table_;
  Reg sums_;
};

}  // namespace

void scheduleProduct(Writer& writer, const Product& problem) {
  ProductWriter(writer, problem).write();
}

}  // namespace ferrule::kernel

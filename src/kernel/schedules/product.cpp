#include "kernel/schedules/product.h"

#include <algorithm>
#include <cstdlib>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/panels.h"
#include "kernel/schedules/strip.h"

namespace ferrule::kernel {
namespace {

int64_t knob(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : otherwise;
}

/// The multiply-adds below which a product is not worth more than one task.
constexpr int64_t kLeastSharedWork = 1 << 17;

/// The size of equal blocks, each a multiple of `unit` and at most about `most`.
int64_t evenBlock(const Expr& extent, int64_t most, int64_t unit) {
  if (!extent.constant()) return most;
  return roundUp(ceilDiv(extent, ceilDiv(extent, most)), unit).offset();
}

/// Blocks of depth do not depend on the rows or the threads, and so neither do the results.
struct Blocking {
  int64_t depth;     ///< of one segment
  int64_t segments;  ///< more than 1 only if `depth` is all of each
  int64_t columns;
  int64_t strips;

  Blocking(const Product& product, const Target& target, DType dtype) {
    const int64_t mostDepth = knob("KC", 512) * 4 / byteSize(dtype);
    const int64_t panelBytes = knob("BB", 128) * 1024 * (target.vectorBytes == 64 ? 2 : 1);
    const int64_t tile = tileColumns(target, dtype);
    const bool shallow = provablyLessEqual(product.depth, mostDepth) && product.depth.constant();
    depth =
        shallow ? product.depth.offset() : evenBlock(product.depth, mostDepth, panelLanes(dtype));
    segments = shallow ? evenBlock(product.segments, mostDepth * 9 / 8 / depth, 1) : 1;
    const int64_t fitting = panelBytes / (depth * segments * byteSize(dtype));
    const int64_t mostColumns =
        std::clamp<int64_t>(fitting / tile * tile, knob("NMIN", 64), knob("NMAX", 256));
    columns = evenBlock(product.columns, mostColumns, tile);
    strips = knob("MS", product.packed ? 48 : 96);
  }
};

class ProductWriter {
 public:
  ProductWriter(Writer& writer, const Product& product)
      : writer_(writer),
        product_(product),
        anchor_(writer.kernel.anchor),
        dtype_(anchor_->dtype()),
        block_(product, writer.environment.target, dtype_),
        strips_(ceilDiv(product.rows, kStripRows)),
        columnBlocks_(ceilDiv(product.columns, block_.columns)),
        depthBlocks_{ceilDiv(product.segments, block_.segments),
                     max(ceilDiv(product.depth, block_.depth), 1)},
        passes_(ferrule::product(depthBlocks_)),
        sumStride_(block_.columns + panelLanes(dtype_)) {}

  void write() {
    const Expr batches = ferrule::product(product_.batches);
    const Expr rowBlocks = chooseRowBlocks(batches * columnBlocks_);
    const Expr task = writer_.task(batches * rowBlocks * columnBlocks_);
    const Expr rowBlockCount = writer_.let(rowBlocks, strips_ + 1);
    const std::vector<Expr> position = unflatten(task, {batches, rowBlockCount, columnBlocks_});
    batch_ = unflatten(writer_.let(position[0], batches), product_.batches);
    taskStrips_ = writer_.part(position[1], rowBlockCount, strips_);
    columnBlock_ = writer_.let(position[2], columnBlocks_);
    columns_ = writer_.block(columnBlock_, block_.columns, product_.columns);

    table_ = allocateTable(writer_, block_.segments);
    const int64_t kept = passes_ == 1 ? 1 : block_.strips;
    sums_ = writer_.scratch(kept * kStripRows * sumStride_, byteSize(dtype_));
    if (product_.padded) zeros_ = allocateZeros(writer_, dtype_, block_.depth);
    writer_.loop(Span::whole(passes_), [&](const Expr& pass) { writePass(pass); });
  }

 private:
  /// As few as the cache allows, since each reads all the panels, but enough to share out evenly.
  Expr chooseRowBlocks(const Expr& otherBlocks) const {
    const Expr& threads = writer_.environment.threads;
    const Expr fewest = ceilDiv(strips_, block_.strips);
    const Expr work = ferrule::product(product_.batches) * product_.rows * product_.columns *
                      product_.segments * product_.depth;
    const Expr tasks = min((threads - 1) * knob("TT", 6), floorDiv(work, kLeastSharedWork));
    const Expr blocks = max(fewest, ceilDiv(tasks, otherBlocks));
    // One block stays one; more are rounded up to a multiple of the threads.
    return min(min(roundUp(blocks, threads), blocks * 2 - 1), strips_);
  }

  /// Where the packed panels of a block begin.
  Reg packedPanels(const Expr& columnBlock, const Expr& pass) {
    const Value right = anchor_->operands[1];
    const std::vector<Expr> block = unflatten(pass, depthBlocks_);
    std::vector<Expr> index = right->rank() > 3 ? batch_ : std::vector<Expr>();
    index.push_back(columnBlock * (block_.columns / panelLanes(dtype_)));
    index.push_back(block[0] * block_.segments * product_.depth + block[1] * block_.depth);
    index.emplace_back(0);
    return writer_.address(writer_.plan.storageOf(right), index);
  }

  void writePass(const Expr& pass) {
    const std::vector<Expr> block = unflatten(pass, depthBlocks_);
    const Span segments = writer_.block(block[0], block_.segments, product_.segments);
    const Span depth = writer_.block(block[1], block_.depth, product_.depth);
    Strip strip{.rows = 0,
                .columns = columns_.length,
                .segments = segments.length,
                .depth = depth.length,
                .table = table_,
                .panels = {},
                .panelStride = 0,
                .result = {},
                .resultStride = sumStride_,
                .accumulate = pass};
    Reg upcoming;
    if (product_.packed) {
      strip.panels = packedPanels(columnBlock_, pass);
      strip.panelStride = product_.segments * product_.depth * panelLanes(dtype_);
      const Expr next = writer_.let(columnBlock_ * passes_ + pass + 1, columnBlocks_ * passes_ + 1);
      upcoming = packedPanels(mod(floorDiv(next, passes_), columnBlocks_),
                              writer_.let(mod(next, passes_), passes_));
      // The strips of the task share the prefetching of the next block evenly.
      strip.prefetchStep = writer_.let(min(ceilDiv(kStripUnroll * 64, taskStrips_.length), 64), 65);
    } else {
      Panels panels(writer_, dtype_, block_.depth, block_.columns);
      panels.pack({anchor_->operands[1], batch_}, depth, columns_);
      strip.panels = panels.memory();
      strip.panelStride = panels.stride();
    }
    writer_.loop(taskStrips_, [&](const Expr& number) {
      const Expr local = number - taskStrips_.begin;
      const Span rows = writer_.part(number, strips_, product_.rows);
      fillTable(rows, segments, depth.begin);
      strip.rows = rows.length;
      strip.result =
          writer_.advance(sums_, passes_ == 1 ? 0 : local * kStripRows * sumStride_, dtype_);
      if (upcoming) {
        const Expr share =
            strip.prefetchStep * floorDiv(segments.length * depth.length, kStripUnroll);
        strip.prefetch = writer_.code.offset(upcoming, writer_.scalar(local * share), 1);
      }
      multiplyStrip(writer_, dtype_, strip);
      const Reg last =
          writer_.code.equal(writer_.scalar(passes_ - 1 - pass), writer_.code.integer(0));
      writer_.code.when(last, [&] { writeEpilogue(rows, strip.result); });
    });
  }

  void fillTable(const Span& rows, const Span& segments, const Expr& depth) {
    const Storage& left = writer_.plan.storageOf(anchor_->operands[0]);
    writer_.loop(rows, [&](const Expr& row) {
      writer_.loop(segments, [&](const Expr& segment) {
        const Product::Run run = product_.left(batch_, row, segment);
        Reg pointer = writer_.advance(writer_.address(left, run.index), depth, dtype_);
        if (zeros_)
          pointer = writer_.code.select(writer_.allNonNegative(run.inside), pointer, zeros_);
        setTableEntry(writer_, table_, segment - segments.begin, row - rows.begin, pointer);
      });
    });
  }

  void writeEpilogue(const Span& rows, Reg sums) {
    const int lanes = std::min(chooseLanes(writer_, product_.columns, 2), panelLanes(dtype_));
    writer_.loop(rows, [&](const Expr& row) {
      writer_.vectorLoop(columns_, lanes, [&](const Expr& column) {
        const Expr offset = (row - rows.begin) * sumStride_ + column - columns_.begin;
        const Reg sum = writer_.code.load({dtype_, writer_.lanes().count},
                                          writer_.advance(sums, offset, dtype_));
        Elements(writer_).finishAnchor(product_.result(batch_, row, column), sum);
      });
    });
  }

  Writer& writer_;
  const Product& product_;
  Value anchor_;
  DType dtype_;
  Blocking block_;
  Expr strips_;
  Expr columnBlocks_;
  Shape depthBlocks_;  ///< of segments, and within one
  Expr passes_;
  int64_t sumStride_;

  std::vector<Expr> batch_;
  Span taskStrips_;
  Expr columnBlock_;
  Span columns_;
  Reg table_;
  Reg sums_;
  Reg zeros_;
};

}  // namespace

void scheduleProduct(Writer& writer, const Product& product) {
  ProductWriter(writer, product).write();
}

Reg allocateZeros(Writer& writer, DType dtype, const Expr& length) {
  const int lanes = panelLanes(dtype);
  const Reg zeros = writer.scratch(length, byteSize(dtype));
  writer.loop(Span::whole(ceilDiv(length, lanes)), [&](const Expr& line) {
    writer.code.store(writer.code.constant(0, {dtype, lanes}),
                      writer.advance(zeros, line * lanes, dtype));
  });
  return zeros;
}

}  // namespace ferrule::kernel

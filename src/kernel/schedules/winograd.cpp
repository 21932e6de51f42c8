// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a tile of 2x2 pixels, not 36.
//
// A task transforms the 4x4 windows of some tiles, multiplies each of the 16 positions by its
// matrix of transformed weights, and transforms the sums back. Larger tiles would save more, but
// would round worse and let a pixel depend on inputs outside its own window.
#include <algorithm>
#include <array>

#include "kernel/schedules/convolution.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"
#include "kernel/schedules/strip.h"

namespace ferrule::kernel {
namespace {

constexpr DType kFloat = DType::F32;
constexpr int64_t kSide = 4;
constexpr int64_t kPositions = kSide * kSide;
constexpr int64_t kPixels = 4;
constexpr int64_t kTaps = 9;
constexpr int64_t kPanel = 16;
/// The panels that the strips of a task pass over together.
constexpr int64_t kBlockBytes = 64 << 10;
constexpr int64_t kMostColumns = 256;

class WinogradWriter {
 public:
  explicit WinogradWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        vector_{kFloat, writer.nativeLanes(kFloat)},
        channels_(node_->operands[0]->size(-1).offset()),
        features_(node_->size(-1).offset()),
        grid_{node_->size(0), ceilDiv(node_->size(1), 2), ceilDiv(node_->size(2), 2)},
        tiles_(product(grid_)),
        strips_(ceilDiv(tiles_, kStripRows)),
        mostStrips_(chooseStrips()),
        inputs_(allocate(channels_)),
        sums_(allocate(std::min(features_, kMostColumns))),
        pixels_(writer.scratch(kPixels * sums_.tileStride, byteSize(kFloat))),
        direct_(writer.scratch(kPixels * sums_.tileStride, byteSize(kFloat))),
        table_(allocateTable(writer, kTaps)) {}

  void write() {
    chooseTask();
    zeros_ = allocateZeros(writer_, kFloat, channels_);
    forEachTile([&](const auto& corner, const Expr& slot) { transformInput(corner, slot); });
    writer_.loop(Span::whole(kPositions), [&](const Expr& position) { multiply(position); });
    forEachTile([&](const auto& corner, const Expr& slot) {
      // Differences turn an infinity into NaN, and sums may overflow where the products do not.
      code_.when(transformSums(slot), [] {}, [&] { convolveDirectly(corner); });
      finishTile(corner);
    });
  }

 private:
  /// A row for each position and tile.
  struct Rows {
    Reg memory;
    int64_t tileStride;
    int64_t positionStride;
  };

  /// Narrow layers keep their rows in the level 2 cache. Wide ones gain more from reusing weights.
  int64_t chooseStrips() const {
    const int64_t usual = channels_ * features_ <= 128 * 128 ? 4 : 12;
    return writer_.choose("strips of tiles", {usual, usual / 2, usual * 2, usual * 4});
  }

  /// One spare line keeps the positions from sharing cache sets.
  Rows allocate(int64_t length) {
    const int64_t tileStride = roundUp(length, kPanel).offset();
    const int64_t positionStride = mostStrips_ * kStripRows * tileStride + kPanel;
    return {writer_.scratch(kPositions * positionStride, byteSize(kFloat)), tileStride,
            positionStride};
  }

  Reg at(const Rows& rows, const Expr& position, const Expr& slot, const Expr& column) {
    const Expr offset = position * rows.positionStride + slot * rows.tileStride + column;
    return writer_.advance(rows.memory, offset, kFloat);
  }

  /// Blocks of columns transform the same tiles again, so they are shared out only if need be.
  void chooseTask() {
    const int64_t tile = tileColumns(writer_.environment.target, kFloat);
    const Expr& threads = writer_.environment.threads;
    const Expr columnTiles = ceilDiv(features_, tile);
    const Expr fewestRowBlocks = max(ceilDiv(strips_, mostStrips_), 1);
    const Expr wanted = max(ceilDiv(features_, kMostColumns), floorDiv(threads, fewestRowBlocks));
    const Expr columnBlocks = min(wanted, columnTiles);
    const Expr rowBlocks = min(roundUp(fewestRowBlocks, ceilDiv(threads, columnBlocks)), strips_);
    const Expr task = writer_.task(rowBlocks * columnBlocks);
    const Shape blocks = {writer_.let(rowBlocks, strips_ + 1),
                          writer_.let(columnBlocks, columnTiles + 1)};
    const std::vector<Expr> position = unflatten(task, blocks);
    taskTiles_ = writer_.part(position[0], blocks[0], tiles_);
    const Span own = writer_.part(position[1], blocks[1], columnTiles);
    const Expr length = min(own.length * tile, features_ - own.begin * tile);
    columns_ = {own.begin * tile, writer_.let(length, kMostColumns + 1), features_};
  }

  /// `corner` is the tile's first pixel, and `slot` its place among the task's tiles.
  void forEachTile(const std::function<void(const std::vector<Expr>&, const Expr&)>& body) {
    writer_.loop(taskTiles_, [&](const Expr& tile) {
      std::vector<Expr> corner = unflatten(tile, grid_);
      for (size_t i = 0; i < grid_.size(); ++i) {
        corner[i] = writer_.let(corner[i], grid_[i]) * (i == 0 ? 1 : 2);
      }
      body(corner, tile - taskTiles_.begin);
    });
  }

  /// The channels at this distance from the first element of the tile's window, or zeros.
  Reg input(const std::vector<Expr>& corner, const Expr& down, const Expr& across) {
    const Product::Run run = window(node_, corner, {down, across}, 0);
    const Reg first = writer_.address(writer_.plan.storageOf(node_->operands[0]), run.index);
    return code_.select(writer_.allNonNegative(run.inside), first, zeros_);
  }

  Regs spread(const Regs& d) {
    return {code_.sub(d[0], d[2]), code_.add(d[1], d[2]), code_.sub(d[2], d[1]),
            code_.sub(d[1], d[3])};
  }

  Regs gather(const Regs& m) {
    return {code_.add(m[0], code_.add(m[1], m[2])), code_.sub(code_.sub(m[1], m[2]), m[3])};
  }

  /// Applies a transform along the rows of a 4x4 square, and then down its columns.
  static void transformSquare(const std::function<Reg(int64_t position)>& read,
                              const std::function<Regs(const Regs&)>& transform,
                              const std::function<void(int64_t position, Reg)>& write) {
    std::array<Regs, kSide> rows;
    for (int64_t i = 0; i < kSide; ++i) {
      Regs row;
      for (int64_t j = 0; j < kSide; ++j) row.push_back(read(i * kSide + j));
      rows.at(i) = transform(row);
    }
    const int64_t side = std::ssize(rows[0]);
    for (int64_t j = 0; j < side; ++j) {
      const Regs column = transform({rows[0][j], rows[1][j], rows[2][j], rows[3][j]});
      for (int64_t i = 0; i < side; ++i) write(i * side + j, column[i]);
    }
  }

  void transformInput(const std::vector<Expr>& corner, const Expr& slot) {
    Regs sources;
    for (int64_t i = 0; i < kPositions; ++i) sources.push_back(input(corner, i / kSide, i % kSide));
    const Span all = Span::whole(channels_);
    writer_.vectorLoop(all, vector_.lanes, {}, [&](const Expr& channel, const Regs&) {
      const Reg mask = writer_.lanes().mask;
      transformSquare(
          [&](int64_t i) {
            return code_.load(vector_, writer_.advance(sources[i], channel, kFloat), mask);
          },
          [&](const Regs& line) { return spread(line); },
          [&](int64_t i, Reg value) { code_.store(value, at(inputs_, i, slot, channel)); });
      return Regs{};
    });
  }

  Reg weights(const Expr& position, const Expr& column) {
    return writer_.address(writer_.plan.storageOf(node_->operands[2]),
                           {position, floorDiv(column, kPanel), 0, 0});
  }

  void multiply(const Expr& position) {
    const int64_t tile = tileColumns(writer_.environment.target, kFloat);
    const int64_t width = std::max(kBlockBytes / byteSize(kFloat) / channels_ / tile, {1}) * tile;
    const Expr strips = writer_.let(ceilDiv(taskTiles_.length, kStripRows), mostStrips_ + 1);
    const Expr blocks = writer_.let(ceilDiv(columns_.length, width), kMostColumns);
    Strip strip{.segments = 1,
                .depth = channels_,
                .table = table_,
                .panelStride = channels_ * kPanel,
                .resultStride = sums_.tileStride,
                .accumulate = 0,
                .prefetchStep = sharePrefetching(writer_, strips)};
    writer_.loop(Span::whole(blocks), [&](const Expr& block) {
      const Expr first = block * width;
      strip.columns = min(columns_.length - first, width);
      strip.panels = weights(position, columns_.begin + first);
      const Reg upcoming = code_.select(writer_.allNonNegative({block + 1 - blocks}),
                                        weights(position + 1, columns_.begin),
                                        weights(position, columns_.begin + first + width));
      writer_.loop(Span::whole(strips), [&](const Expr& number) {
        const Span slots = writer_.part(number, strips, taskTiles_.length);
        for (int64_t row = 0; row < kStripRows; ++row) {
          setTableEntry(writer_, table_, 0, row, at(inputs_, position, slots.begin + row, 0));
        }
        strip.rows = slots.length;
        strip.result = at(sums_, position, slots.begin, first);
        strip.prefetch = prefetchShare(writer_, strip, upcoming, number);
        multiplyStrip(writer_, {kFloat, kFloat}, strip);
      });
    });
  }

  Reg pixelAt(const Expr& pixel, const Expr& column) {
    return writer_.advance(pixels_, pixel * sums_.tileStride + column, kFloat);
  }

  /// Leaves the tile's pixels in scratch memory, and returns whether they are all finite.
  Reg transformSums(const Expr& slot) {
    const Span vectors = Span::whole(ceilDiv(columns_.length, vector_.lanes));
    const Regs zeros = {code_.constant(0, vector_)};
    const Regs totals = writer_.loop(vectors, zeros, [&](const Expr& number, const Regs& before) {
      const Expr column = number * vector_.lanes;
      Reg sum;
      transformSquare([&](int64_t i) { return code_.load(vector_, at(sums_, i, slot, column)); },
                      [&](const Regs& line) { return gather(line); },
                      [&](int64_t i, Reg value) {
                        code_.store(value, pixelAt(i, column));
                        sum = sum ? code_.add(sum, value) : value;
                      });
      return Regs{code_.add(before[0], sum)};
    });
    return isFinite(code_.reduce(ScalarOp::Add, totals[0]));
  }

  Reg isFinite(Reg x) { return code_.equal(code_.sub(x, x), code_.constant(0, x.type)); }

  void convolveDirectly(const std::vector<Expr>& corner) {
    writer_.loop(Span::whole(kTaps), [&](const Expr& tap) {
      writer_.loop(Span::whole(kPixels), [&](const Expr& pixel) {
        const Reg run =
            input(corner, floorDiv(pixel, 2) + floorDiv(tap, 3), mod(pixel, 2) + mod(tap, 3));
        setTableEntry(writer_, table_, tap, pixel, run);
      });
    });
    const Reg panels = writer_.address(writer_.plan.storageOf(node_->operands[1]),
                                       {0, floorDiv(columns_.begin, kPanel), 0, 0});
    multiplyStrip(writer_, {kFloat, kFloat},
                  {kPixels, columns_.length, kTaps, channels_, table_, panels,
                   kTaps * channels_ * kPanel, direct_, sums_.tileStride, 0});
    // The finite results stay, or their rounding would depend on which columns share a task.
    writer_.loop(Span::whole(kPixels), [&](const Expr& pixel) {
      writer_.loop(Span::whole(ceilDiv(columns_.length, vector_.lanes)), [&](const Expr& number) {
        const Expr offset = pixel * sums_.tileStride + number * vector_.lanes;
        const Reg place = writer_.advance(pixels_, offset, kFloat);
        const Reg value = code_.load(vector_, place);
        const Reg direct = code_.load(vector_, writer_.advance(direct_, offset, kFloat));
        code_.store(code_.select(isFinite(value), value, direct), place);
      });
    });
  }

  void finishTile(const std::vector<Expr>& corner) {
    const Span rows = writer_.block(floorDiv(corner[1], 2), 2, node_->size(1));
    const Span across = writer_.block(floorDiv(corner[2], 2), 2, node_->size(2));
    writer_.loop(rows, [&](const Expr& y) {
      writer_.loop(across, [&](const Expr& x) {
        const Reg sums = pixelAt((y - rows.begin) * 2 + x - across.begin, 0);
        finishRow(writer_, sums, columns_,
                  [&](const Expr& column) { return std::vector<Expr>{corner[0], y, x, column}; });
      });
    });
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  Type vector_;
  int64_t channels_;
  int64_t features_;
  Shape grid_;  ///< of tiles
  Expr tiles_;
  Expr strips_;
  int64_t mostStrips_;  ///< of one task
  Rows inputs_;
  Rows sums_;
  Reg pixels_;
  Reg direct_;
  Reg table_;

  Reg zeros_;
  Span taskTiles_;
  Span columns_;
};

}  // namespace

void scheduleWinograd(Writer& writer) { WinogradWriter(writer).write(); }

}  // namespace ferrule::kernel

// A depthwise convolution has nothing to sum across channels. Vectors run along the channels, and
// a run of pixels stays in registers.
#include <algorithm>

#include "kernel/schedules/convolution.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

/// So much of an input is still in the level 2 cache.
constexpr int64_t kCachedBytes = 256 << 10;
/// A small image has too few tiles for many threads, so they also share out its channels.
constexpr int64_t kFewTiles = 64;
constexpr int64_t kChannelsPerBlock = 128;

class DepthwiseWriter {
 public:
  explicit DepthwiseWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        conv_(*node_->as<prim::Convolution>()),
        dtype_(node_->dtype()),
        width_(node_->size(-2)),
        channels_(node_->size(-1)),
        outerTaps_(conv_.taps.begin(), conv_.taps.end() - 1),
        lanes_(writer.nativeLanes(dtype_)),
        pixels_(choosePixels()) {}

  void write() {
    Shape tiles(node_->sizes().begin(), node_->sizes().end() - 1);
    tiles.back() = ceilDiv(width_, pixels_);
    const bool split = channels_.hint() > 2 * kChannelsPerBlock &&
                       writer_.chooseWhether("split channels", product(tiles).hint() < kFewTiles);
    tiles.insert(tiles.begin(), split ? ceilDiv(channels_, kChannelsPerBlock) : 1);
    sumStride_ =
        roundUp(split ? kChannelsPerBlock : channels_, panelLanes(dtype_)) + panelLanes(dtype_);
    sums_ = writer_.scratch(sumStride_ * pixels_, byteSize(dtype_));
    zeros_ = allocateZeros(writer_, dtype_, lanes_);
    const Expr work = product(node_->sizes()) * product(outerTaps_) * conv_.taps.back();
    writer_.parallel(product(tiles), work, [&](const Expr& tile) {
      std::vector<Expr> pixel = unflatten(tile, tiles);
      for (size_t i = 0; i < pixel.size(); ++i) pixel[i] = writer_.let(pixel[i], tiles[i]);
      block_ = split ? writer_.block(pixel.front(), kChannelsPerBlock, channels_)
                     : Span::whole(channels_);
      pixel.erase(pixel.begin());
      const Span columns = writer_.block(pixel.back(), pixels_, width_);
      pixel.back() = columns.begin;
      const Expr first = columns.begin * conv_.stride.back() - conv_.padding.back();
      const Reg interior =
          writer_.allNonNegative({first, node_->operands[0]->size(-2) - 1 - first - reach()});
      code_.when(interior, [&] { sumChannels(pixel, false); }, [&] { sumChannels(pixel, true); });
      writeEpilogue(pixel, columns);
    });
  }

 private:
  /// As many as leave registers for the inputs and one row of weights, evened out over the width.
  int64_t choosePixels() const {
    const int64_t spare = writer_.environment.target.vectorRegisters / 2 - 1;
    const int64_t fitting = std::clamp<int64_t>(spare / conv_.stride.back(), 4, 14);
    const int64_t most = writer_.choose("pixels", {fitting, 4, 7, 10});
    return width_.constant() ? ceilDiv(width_, ceilDiv(width_, most)).offset()
                             : std::min<int64_t>(most, 8);
  }

  /// The distance from a tile's first input column to its last.
  int64_t reach() const {
    return (pixels_ - 1) * conv_.stride.back() + (conv_.taps.back() - 1) * conv_.dilation.back();
  }

  void sumChannels(const std::vector<Expr>& pixel, bool atEdge) {
    const Expr bytes = product(node_->operands[0]->sizes()) * byteSize(dtype_);
    const bool prefetches = writer_.chooseWhether("prefetch", bytes.hint() > kCachedBytes);
    writer_.vectorLoop(block_, lanes_, {}, [&](const Expr& channel, const Regs&) {
      if (prefetches) prefetchNextTile(pixel, channel);
      const Regs zeros(pixels_, code_.constant(0, {dtype_, lanes_}));
      const Regs sums = writer_.loop(Span::whole(product(outerTaps_)), zeros,
                                     [&](const Expr& tap, const Regs& before) {
                                       return addTaps(pixel, tap, channel, atEdge, before);
                                     });
      for (int64_t i = 0; i < pixels_; ++i) {
        code_.store(sums[i],
                    writer_.advance(sums_, sumStride_ * i + channel - block_.begin, dtype_));
      }
      return Regs{};
    });
  }

  /// Loads that step by whole pixels defeat the processor's prefetcher. So each vector of channels
  /// asks for its share of the next tile's input, in the rows that no earlier tile has read.
  void prefetchNextTile(const std::vector<Expr>& pixel, const Expr& channel) {
    const int64_t columns = pixels_ * conv_.stride.back();
    const int64_t taps = product(outerTaps_).offset();
    const int64_t fresh = outerTaps_.empty() ? 1 : std::min(*(conv_.stride.end() - 2), taps);
    for (int64_t tap = taps - fresh; tap < taps; ++tap) {
      std::vector<Expr> index = window(node_, pixel, unflatten(tap, outerTaps_), 0).index;
      index[index.size() - 2] =
          pixel.back() * conv_.stride.back() - conv_.padding.back() + reach() + 1;
      const Reg next = writer_.address(writer_.plan.storageOf(node_->operands[0]), index);
      for (int64_t i = 0; i < columns * lanes_; i += panelLanes(dtype_)) {
        code_.prefetch(writer_.advance(next, channel * columns + i, dtype_), 1);
      }
    }
  }

  /// Adds one row of taps. Each input column is loaded once, for all the pixels that use it.
  Regs addTaps(const std::vector<Expr>& pixel, const Expr& outerTap, const Expr& channel,
               bool atEdge, Regs sums) {
    const Product::Run row = window(node_, pixel, unflatten(outerTap, outerTaps_), channel);
    const Expr first = pixel.back() * conv_.stride.back() - conv_.padding.back();
    const Reg rowInside = writer_.allNonNegative(row.inside);
    const auto add = [&] {
      Regs next = sums;
      Regs weights;
      for (int64_t tap = 0; tap < conv_.taps.back(); ++tap) {
        const Storage& storage = writer_.plan.storageOf(node_->operands[1]);
        weights.push_back(writer_.load(storage, {outerTap * conv_.taps.back() + tap, channel}));
      }
      std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>> uses;
      for (int64_t i = 0; i < pixels_; ++i) {
        for (int64_t tap = 0; tap < conv_.taps.back(); ++tap) {
          uses[i * conv_.stride.back() + tap * conv_.dilation.back()].emplace_back(i, tap);
        }
      }
      for (const auto& [column, users] : uses) {
        const Reg input = loadColumn(row.index, first + column, atEdge);
        for (const auto& [i, tap] : users) next[i] = code_.fma(input, weights[tap], next[i]);
      }
      return next;
    };
    return code_.choose(rowInside, add, [&] { return sums; });
  }

  Reg loadColumn(std::vector<Expr> index, const Expr& column, bool atEdge) {
    const Value input = node_->operands[0];
    index[index.size() - 2] = column;
    Reg pointer = writer_.address(writer_.plan.storageOf(input), index);
    if (atEdge) {
      pointer = code_.select(writer_.allNonNegative({column, input->size(-2) - 1 - column}),
                             pointer, zeros_);
    }
    return code_.load({dtype_, lanes_}, pointer, writer_.lanes().mask);
  }

  void writeEpilogue(const std::vector<Expr>& pixel, const Span& columns) {
    writer_.loop(columns, [&](const Expr& column) {
      const Reg first = writer_.advance(sums_, (column - columns.begin) * sumStride_, dtype_);
      finishRow(writer_, first, block_, [&](const Expr& channel) {
        std::vector<Expr> index = pixel;
        index.back() = column;
        index.push_back(channel);
        return index;
      });
    });
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  const prim::Convolution& conv_;
  DType dtype_;
  Expr width_;
  Expr channels_;
  Shape outerTaps_;
  int lanes_;
  int64_t pixels_;
  Span block_;  ///< of channels
  Expr sumStride_;
  Reg sums_;
  Reg zeros_;
};

}  // namespace

void scheduleDepthwise(Writer& writer) { DepthwiseWriter(writer).write(); }

}  // namespace ferrule::kernel

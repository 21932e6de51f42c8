// Attention as two tiled products with a running softmax between them. A group takes a block of one
// head's queries. For each block of keys, the scores become weights in registers, and pass through
// local memory to be multiplied by the values.
#include <limits>

#include "kernel/gpu/schedules.h"
#include "kernel/gpu/tiles.h"
#include "kernel/math.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class AttentionWriter {
 public:
  explicit AttentionWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        attention_(*node_->as<prim::Attention>()),
        dtype_(node_->dtype()),
        queries_(node_->size(-2)),
        keys_(node_->operands[1]->size(-2)),
        depth_(node_->operands[0]->size(-1)),
        width_(node_->operands[2]->size(-1)),
        shape_(chooseShape()),
        tiles_(placeGroups()),
        weights_{writer.local(shape_.rows() * weightStride(), dtype_), weightStride(), 1},
        exchange_(writer.local(shape_.rows() * shape_.threadsAcross, dtype_)) {}

  void write() {
    const Expr seen = attention_.causal ? min(keys_, firstQuery_ + shape_.rows()) : keys_;
    Regs state = tiles_.zeros();
    state.insert(state.end(), shape_.rowsEach, real(-kInfinity));
    state.insert(state.end(), shape_.rowsEach, real(0));
    const Expr blocks = ceilDiv(keys_, shape_.columns());
    const Span visited{0, attention_.causal ? ceilDiv(seen, shape_.columns()) : blocks, blocks};
    finish(split(writer_.loop(visited, state, [&](const Expr& block, const Regs& before) {
      State next = addKeys(split(before), block);
      next.sums.insert(next.sums.end(), next.peaks.begin(), next.peaks.end());
      next.sums.insert(next.sums.end(), next.totals.begin(), next.totals.end());
      return next.sums;
    })));
  }

 private:
  struct State {
    Regs sums;
    Regs peaks;   ///< by row: the largest score so far
    Regs totals;  ///< by row: the sum of the weights in this thread's columns
  };

  State split(const Regs& all) const {
    const auto totals = all.end() - shape_.rowsEach;
    const auto peaks = totals - shape_.rowsEach;
    return {{all.begin(), peaks}, {peaks, totals}, {totals, all.end()}};
  }

  Shape heads() const { return {node_->sizes().begin(), node_->sizes().end() - 2}; }
  int64_t weightStride() const { return shape_.columns() + shape_.lanes; }

  TileShape chooseShape() const {
    return chooseTile(writer_, dtype_,
                      {.batch = product(heads()),
                       .rows = queries_,
                       .columns = width_,
                       .depth = max(depth_, keys_),
                       .keepsTile = true});
  }

  /// Values that are wider than a tile take several groups, each of which computes the scores.
  Tiles placeGroups() {
    Shape blocks = heads();
    blocks.insert(blocks.end(),
                  {ceilDiv(queries_, shape_.rows()), max(ceilDiv(width_, shape_.columns()), 1)});
    head_ = unflatten(writer_.group(product(blocks), shape_.threads()), blocks);
    for (size_t i = 0; i < head_.size(); ++i) head_[i] = writer_.let(head_[i], blocks[i]);
    firstColumn_ = head_.back() * shape_.columns();
    head_.pop_back();
    firstQuery_ = head_.back() * shape_.rows();
    head_.pop_back();
    return {writer_, dtype_, shape_};
  }

  std::vector<Expr> at(const Expr& row, const Expr& column) const {
    std::vector<Expr> index = head_;
    index.insert(index.end(), {row, column});
    return index;
  }

  Reg real(double value) { return code_.constant(value, {dtype_}); }

  Side rowsOf(int operand, const Expr& first) {
    const Value matrix = node_->operands[operand];
    return {first, matrix->size(-2), true, [this, matrix](const Expr& row, const Expr& column) {
              return Elements(writer_).get(matrix, at(row, column));
            }};
  }

  Side values() {
    return {firstColumn_, width_, false, [this](const Expr& column, const Expr& key) {
              return Elements(writer_).get(node_->operands[2], at(key, column));
            }};
  }

  /// Each block of the depth is summed by itself, which keeps large scores accurate.
  Regs scores(const Expr& firstKey) {
    const Span blocks = Span::whole(ceilDiv(depth_, shape_.depth));
    return writer_.loop(blocks, tiles_.zeros(), [&](const Expr& block, Regs sums) {
      const Regs part =
          tiles_.add(tiles_.zeros(), rowsOf(0, firstQuery_), rowsOf(1, firstKey), {block, depth_});
      for (size_t i = 0; i < sums.size(); ++i) sums[i] = code_.add(sums[i], part[i]);
      return sums;
    });
  }

  Reg masked(Reg score, const Expr& row, const Expr& firstKey) {
    const Reg hidden = code_.constant(-kInfinity, score.type);
    const auto mask = [&](const Expr& key, const Regs&) {
      Reg result = code_.mul(score, real(attention_.scale));
      if (node_->operands.size() == 4) {
        const Reg given = Elements(writer_).get(node_->operands[3], at(row, key));
        const bool boolean = given.type.dtype == DType::Bool;
        result =
            code_.add(result, boolean ? code_.select(given, real(0), real(-kInfinity)) : given);
      }
      Reg open = writer_.lanes().mask;
      if (attention_.causal) {
        const Expr visible = clamp(min(row + 1, keys_) - key, 0, shape_.lanes);
        open = code_.firstLanes(writer_.scalar(visible), shape_.lanes);
      }
      return Regs{open ? code_.select(open, result, hidden) : result};
    };
    return writer_.onLanes(writer_.scalar(firstKey), keys_, shape_.lanes, shape_.columns(),
                           {hidden}, mask)[0];
  }

  /// Folds one value for each of the thread's rows over all the threads across.
  Regs foldAcross(ScalarOp op, Regs values) {
    if (shape_.threadsAcross == 1) return values;
    const auto slot = [&](int row, const Expr& thread) {
      return writer_.advance(exchange_, tiles_.row(row) * shape_.threadsAcross + thread, dtype_);
    };
    for (int i = 0; i < shape_.rowsEach; ++i) code_.store(values[i], slot(i, tiles_.across()));
    code_.barrier();
    for (int i = 0; i < shape_.rowsEach; ++i) {
      values[i] = code_.load({dtype_}, slot(i, 0));
      for (int other = 1; other < shape_.threadsAcross; ++other) {
        values[i] = code_.apply(op, {values[i], code_.load({dtype_}, slot(i, other))});
      }
    }
    return values;
  }

  State addKeys(State state, const Expr& block) {
    const Expr firstKey = block * shape_.columns();
    const int vectors = shape_.vectorsEach;
    Regs tile = scores(firstKey);
    Regs peaks = state.peaks;
    for (int i = 0; i < shape_.rowsEach; ++i) {
      const Expr row = writer_.let(min(firstQuery_ + tiles_.row(i), queries_ - 1), queries_);
      Reg largest;
      for (int v = 0; v < vectors; ++v) {
        Reg& score = tile[i * vectors + v];
        score = masked(score, row, firstKey + tiles_.column(v));
        largest = largest ? code_.max(largest, score) : score;
      }
      peaks[i] = code_.max(peaks[i], code_.reduce(ScalarOp::Max, largest));
    }
    peaks = foldAcross(ScalarOp::Max, peaks);

    for (int i = 0; i < shape_.rowsEach; ++i) {
      const Reg shift = code_.select(code_.equal(peaks[i], real(-kInfinity)), real(0), peaks[i]);
      const auto weigh = [&](Reg score) {
        return expOfNonPositive(code_, {}, code_.sub(score, shift));
      };
      const Reg factor = weigh(state.peaks[i]);
      Reg total;
      for (int v = 0; v < vectors; ++v) {
        const Reg weight = weigh(tile[i * vectors + v]);
        const Expr place = tiles_.row(i) * weightStride() + tiles_.column(v);
        writer_.storeLocal(weight, writer_.advance(weights_.memory, place, dtype_));
        total = total ? code_.add(total, weight) : weight;
        state.sums[i * vectors + v] = code_.mul(state.sums[i * vectors + v], factor);
      }
      state.totals[i] = code_.fma(state.totals[i], factor, code_.reduce(ScalarOp::Add, total));
    }
    state.peaks = peaks;

    const int64_t parts = shape_.columns() / shape_.depth;
    const Expr length = writer_.block(block, shape_.columns(), keys_).length;
    const Span used{0, ceilDiv(length, shape_.depth), parts};
    state.sums = writer_.loop(used, state.sums, [&](const Expr& part, const Regs& sums) {
      Panel panel = weights_;
      panel.memory = writer_.advance(panel.memory, part * shape_.depth, dtype_);
      const Expr keyBlock = writer_.let(block * parts + part, ceilDiv(keys_, shape_.depth));
      return tiles_.add(sums, panel, values(), {keyBlock, keys_});
    });
    return state;
  }

  void finish(State state) {
    const Regs totals = foldAcross(ScalarOp::Add, state.totals);
    for (int i = 0; i < std::ssize(state.sums); ++i) {
      const Reg total = totals[i / shape_.vectorsEach];
      const Reg factor =
          code_.select(code_.equal(total, real(0)), real(0), code_.div(real(1), total));
      state.sums[i] = code_.mul(state.sums[i], factor);
    }
    tiles_.finish(state.sums, rowsOf(0, firstQuery_), values(),
                  [&](const Expr& row, const Expr& column) { return at(row, column); });
    if (!attention_.withTotals) return;
    code_.when(code_.equal(writer_.scalar(firstColumn_ + tiles_.across()), code_.integer(0)), [&] {
      for (int i = 0; i < shape_.rowsEach; ++i) writeTotal(i, state.peaks[i], totals[i]);
    });
  }

  void writeTotal(int number, Reg peak, Reg total) {
    const Reg logarithm = code_.add(peak, applyMath(code_, {}, ScalarOp::Log, {total}));
    const Reg value = code_.select(code_.equal(total, real(0)), real(0), logarithm);
    const Reg position = writer_.scalar(firstQuery_ + tiles_.row(number));
    writer_.onLanes(position, queries_, 1, shape_.rows(), {}, [&](const Expr& row, const Regs&) {
      Elements(writer_).finishAnchor(at(row, width_), value);
      return Regs{};
    });
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  const prim::Attention& attention_;
  DType dtype_;
  Expr queries_;
  Expr keys_;
  Expr depth_;
  Expr width_;
  std::vector<Expr> head_;
  Expr firstQuery_;
  Expr firstColumn_;
  TileShape shape_;
  Tiles tiles_;
  Panel weights_;
  Reg exchange_;
};

}  // namespace

void scheduleAttention(Writer& writer) { AttentionWriter(writer).write(); }

}  // namespace ferrule::kernel::gpu

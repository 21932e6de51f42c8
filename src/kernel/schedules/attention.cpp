// Attention as one tiled kernel with a running softmax, so no matrix of scores is ever stored.
//
// A task takes one head and a block of queries. It packs a block of keys and values, and then,
// strip by strip, scores the queries, turns the scores into weights and adds the weighted values
// up. A single query, as in decoding, reads each key and value once, so it packs nothing.
#include <limits>

#include "kernel/math.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/masked_keys.h"
#include "kernel/schedules/panels.h"
#include "kernel/schedules/schedules.h"
#include "kernel/schedules/strip.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kKeysPerBlock = 256;
/// Scores are summed in runs of this depth. Trained heads can have scores in the hundreds, whose
/// rounding the exponential turns into the largest error of the whole model; short runs halve it.
constexpr int64_t kScoreDepth = 16;
constexpr int64_t kStripsPerTask = 48;
constexpr int64_t kTasksPerThread = 4;
/// The most vectors of a single query, or of its result, that are worth keeping in registers.
constexpr int64_t kMostRowVectors = 32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

class AttentionWriter {
 public:
  explicit AttentionWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        attention_(*node_->as<prim::Attention>()),
        dtype_(node_->dtype()),
        lanes_(panelLanes(dtype_)),
        queries_(node_->size(-2)),
        keys_(node_->operands[1]->size(-2)),
        depth_(node_->operands[0]->size(-1)),
        width_(node_->operands[2]->size(-1)),
        strips_(ceilDiv(queries_, kStripRows)),
        keysPerBlock_(chooseKeysPerBlock()),
        sumStride_(roundUp(width_, panelLanes(dtype_))) {}

  void write() {
    const Shape heads(node_->sizes().begin(), node_->sizes().end() - 2);
    const int64_t each =
        writer_.choose("tasks per thread", {kTasksPerThread, 1, 4 * kTasksPerThread});
    const Expr wanted = ceilDiv((writer_.environment.threads - 1) * each, product(heads));
    const Expr blocks = min(max(ceilDiv(strips_, kStripsPerTask), wanted), strips_);
    const Expr task = writer_.task(product(heads) * blocks);
    const Expr blockCount = writer_.let(blocks, strips_ + 1);
    const std::vector<Expr> position = unflatten(task, {product(heads), blockCount});
    head_ = unflatten(writer_.let(position[0], product(heads)), heads);
    for (size_t i = 0; i < heads.size(); ++i) head_[i] = writer_.let(head_[i], heads[i]);
    taskStrips_ = writer_.part(position[1], blockCount, strips_);

    const int64_t bytes = byteSize(dtype_);
    const int64_t slots = kStripsPerTask * kStripRows;
    table_ = allocateTable(writer_, 1);
    scores_ = writer_.scratch(kStripRows * kScoreStride, bytes);
    sums_ = writer_.scratch(sumStride_ * slots, bytes);
    blockPeaks_ = writer_.scratch(kStripRows, bytes);
    peaks_ = writer_.scratch(slots, bytes);
    totals_ = writer_.scratch(slots, bytes);

    // Under a causal mask the task's last query is the last that sees any key.
    const Expr lastRows = floorDiv((taskStrips_.begin + taskStrips_.length) * queries_, strips_);
    const Expr seen = attention_.causal ? writer_.let(min(keys_, lastRows), keys_ + 1) : keys_;
    const Expr keyBlocks =
        provablyLessEqual(keys_, keysPerBlock_) ? 1 : max(ceilDiv(seen, keysPerBlock_), 1);
    const bool single = queries_ == 1 && rowVectors(depth_) > 0 && rowVectors(width_) > 0;
    writer_.loop(Span::whole(keyBlocks), [&](const Expr& block) {
      const Span keys = writer_.block(block, keysPerBlock_, keys_);
      single ? addKeysToOneQuery(keys) : addKeys(keys);
    });
    forEachStrip([&](const Span& rows, const Expr& slot) { writeEpilogue(rows, slot); });
  }

 private:
  static constexpr int64_t kScoreStride = 2 * kKeysPerBlock + 16;

  int64_t chooseKeysPerBlock() const {
    if (keys_.hint() <= kKeysPerBlock / 2) return kKeysPerBlock;
    return writer_.choose("keys", {kKeysPerBlock, kKeysPerBlock / 2, kKeysPerBlock * 2});
  }

  std::vector<Expr> at(const Expr& row, const Expr& column) const {
    std::vector<Expr> index = head_;
    index.insert(index.end(), {row, column});
    return index;
  }

  Reg real(double value) { return code_.constant(value, {dtype_}); }
  Reg element(Reg memory, const Expr& offset) { return writer_.advance(memory, offset, dtype_); }

  /// `slot` is the place of the strip's first row in the task's memory.
  void forEachStrip(const std::function<void(const Span& rows, const Expr& slot)>& body) {
    writer_.loop(taskStrips_, [&](const Expr& number) {
      body(writer_.part(number, strips_, queries_), (number - taskStrips_.begin) * kStripRows);
    });
  }

  void addKeys(const Span& keys) {
    Panels keyPanels(writer_, dtype_, depth_, keysPerBlock_);
    Panels valuePanels(writer_, dtype_, min(keys_, keysPerBlock_), width_);
    keyPanels.pack({node_->operands[1], head_, true}, Span::whole(depth_), keys);
    valuePanels.pack({node_->operands[2], head_}, keys, Span::whole(width_));
    std::optional<MaskedKeys> masked;
    if (node_->operands.size() == 4 && !provablyLessEqual(keys_, lanes_) &&
        writer_.chooseWhether("skip masked keys", true)) {
      masked.emplace(writer_, head_, keys);
    }
    forEachStrip([&](const Span& rows, const Expr& slot) {
      const Expr visible = clamp(rows.begin + rows.length - keys.begin, 0, keys.length);
      Expr count = attention_.causal ? writer_.let(visible, keysPerBlock_ + 1) : keys.length;
      if (masked) {
        count =
            writer_.bind(code_.min(writer_.scalar(count), masked->needed(rows)), keysPerBlock_ + 1);
      }
      scoreStrip(rows, count, keyPanels);
      // Two loops over the rows, so that one row's long chain of latencies overlaps the next one's.
      writer_.loop(rows, [&](const Expr& row) {
        const Reg peak = maskRow(scoresOf(row - rows.begin), row, keys.begin, count);
        code_.store(peak, element(blockPeaks_, row - rows.begin));
      });
      writer_.loop(Span{0, rows.length, kStripRows}, [&](const Expr& row) {
        weighRow(row, keys.begin, count, slot + row);
        setTableEntry(writer_, table_, 0, row, scoresOf(row));
      });
      multiplyStrip(
          writer_, {dtype_, dtype_},
          {rows.length, width_, 1, count, table_, valuePanels.memory(), valuePanels.stride(),
           element(sums_, slot * sumStride_), sumStride_, keys.begin});
    });
  }

  /// How many vectors make up a row of this length, or 0 if no few do.
  int64_t rowVectors(const Expr& length) const {
    const int64_t elements = length.constant().value_or(0);
    const int lanes = writer_.nativeLanes(dtype_);
    return elements % lanes == 0 && elements / lanes <= kMostRowVectors ? elements / lanes : 0;
  }

  Regs loadRow(int operand, const Expr& row) {
    const Type vector{dtype_, writer_.nativeLanes(dtype_)};
    const Value matrix = node_->operands[operand];
    const Reg first = writer_.address(writer_.plan.storageOf(matrix), at(row, 0));
    Regs parts;
    for (int64_t i = 0; i < rowVectors(matrix->size(-1)); ++i) {
      parts.push_back(code_.load(vector, element(first, i * vector.lanes)));
    }
    return parts;
  }

  void addKeysToOneQuery(const Span& keys) {
    const Type vector{dtype_, writer_.nativeLanes(dtype_)};
    const Span seen{keys.begin, attention_.causal ? min(keys.length, 1) : keys.length, keys.extent};
    const Regs query = loadRow(0, 0);
    writer_.loop(seen, [&](const Expr& key) {
      const Regs row = loadRow(1, key);
      Reg sum = code_.mul(query[0], row[0]);
      for (size_t i = 1; i < row.size(); ++i) sum = code_.fma(query[i], row[i], sum);
      code_.store(code_.reduce(ScalarOp::Add, sum), element(scores_, key - keys.begin));
    });
    code_.store(maskRow(scores_, 0, keys.begin, seen.length), blockPeaks_);
    weighRow(0, keys.begin, seen.length, 0);

    const Regs zeros(rowVectors(width_), code_.constant(0, vector));
    const Regs sums = writer_.loop(seen, zeros, [&](const Expr& key, const Regs& before) {
      const Reg weight = code_.load({dtype_}, element(scores_, key - keys.begin));
      Regs row = loadRow(2, key);
      for (size_t i = 0; i < row.size(); ++i) row[i] = code_.fma(row[i], weight, before[i]);
      return row;
    });
    const Reg isFirst = code_.equal(writer_.scalar(keys.begin), code_.integer(0));
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      const Reg place = element(sums_, i * vector.lanes);
      const Reg earlier = code_.select(isFirst, zeros[i], code_.load(vector, place));
      code_.store(code_.add(earlier, sums[i]), place);
    }
  }

  Reg scoresOf(const Expr& stripRow) { return element(scores_, stripRow * kScoreStride); }

  void scoreStrip(const Span& rows, const Expr& count, const Panels& keys) {
    writer_.loop(Span::whole(max(ceilDiv(depth_, kScoreDepth), 1)), [&](const Expr& part) {
      const Span depth = writer_.block(part, kScoreDepth, depth_);
      writer_.loop(rows, [&](const Expr& row) {
        const Storage& queries = writer_.plan.storageOf(node_->operands[0]);
        setTableEntry(writer_, table_, 0, row - rows.begin,
                      writer_.address(queries, at(row, depth.begin)));
      });
      const Reg panels = element(keys.memory(), depth.begin * panelLanes(dtype_));
      multiplyStrip(writer_, {dtype_, dtype_},
                    {rows.length, count, 1, depth.length, table_, panels, keys.stride(), scores_,
                     kScoreStride, part});
    });
  }

  /// A NaN is lost here, but not in the weights.
  Reg larger(Reg a, Reg b) { return code_.select(code_.less(a, b), b, a); }

  Reg maskedScore(Reg score, const Expr& row, const Expr& key) {
    score = code_.mul(score, real(attention_.scale));
    if (node_->operands.size() == 4) {
      const Reg mask = Elements(writer_).get(node_->operands[3], at(row, key));
      const bool boolean = mask.type.dtype == DType::Bool;
      score = code_.add(score, boolean ? code_.select(mask, real(0), real(-kInfinity)) : mask);
    }
    Reg open = writer_.lanes().mask;
    if (attention_.causal)
      open = code_.firstLanes(writer_.scalar(clamp(min(row + 1, keys_) - key, 0, lanes_)), lanes_);
    return open ? code_.select(open, score, real(-kInfinity)) : score;
  }

  /// Scales and masks a row of scores in place, and returns the largest.
  Reg maskRow(Reg scores, const Expr& row, const Expr& firstKey, const Expr& count) {
    const Type vector{dtype_, lanes_};
    const Regs lowest = {code_.constant(-kInfinity, vector)};
    const auto step = [&](const Expr& key, const Regs& peaks) {
      const Reg place = element(scores, key);
      const Reg score = maskedScore(code_.load(vector, place), row, firstKey + key);
      code_.store(score, place);
      return Regs{larger(peaks[0], score)};
    };
    Reg peak = writer_.vectorLoop(Span::whole(count), lanes_, lowest, step).front();
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
      std::vector<int64_t> partners(lanes_);
      for (int lane = 0; lane < lanes_; ++lane) partners[lane] = lane ^ distance;
      peak = larger(peak, code_.shuffle(peak, peak, partners));
    }
    return code_.extract(peak, 0);
  }

  /// Replaces each score by `exp(score - shift)`, and returns their sum.
  Reg exponentiateRow(Reg scores, const Expr& count, Reg shift) {
    const Type vector{dtype_, lanes_};
    const Span vectors = Span::whole(ceilDiv(count, lanes_));
    const Regs total =
        writer_.loop(vectors, {code_.constant(0, vector)}, [&](const Expr& i, const Regs& sum) {
          const Reg place = element(scores, i * lanes_);
          const Reg weight = expOfNonPositive(code_, writer_.context(),
                                              code_.sub(code_.load(vector, place), shift));
          code_.store(weight, place);
          return Regs{code_.add(sum[0], weight)};
        });
    return code_.reduce(ScalarOp::Add, total[0]);
  }

  void weighRow(const Expr& stripRow, const Expr& firstKey, const Expr& count, const Expr& slot) {
    const Reg isFirst = code_.equal(writer_.scalar(firstKey), code_.integer(0));
    const Reg peakPlace = element(peaks_, slot);
    const Reg totalPlace = element(totals_, slot);
    const Reg oldPeak = code_.select(isFirst, real(-kInfinity), code_.load({dtype_}, peakPlace));
    const Reg peak = larger(oldPeak, code_.load({dtype_}, element(blockPeaks_, stripRow)));
    const Reg shift = code_.select(code_.equal(peak, real(-kInfinity)), real(0), peak);
    const Reg total = exponentiateRow(scoresOf(stripRow), count, shift);
    code_.store(peak, peakPlace);
    const auto rescale = [&] {
      const Reg factor = expOfNonPositive(code_, writer_.context(), code_.sub(oldPeak, shift));
      code_.store(code_.fma(code_.load({dtype_}, totalPlace), factor, total), totalPlace);
      writer_.loop(Span::whole(floorDiv(sumStride_, lanes_)), [&](const Expr& i) {
        const Reg place = element(sums_, slot * sumStride_ + i * lanes_);
        code_.store(code_.mul(code_.load({dtype_, lanes_}, place), factor), place);
      });
    };
    code_.when(isFirst, [&] { code_.store(total, totalPlace); }, rescale);
  }

  void writeEpilogue(const Span& rows, const Expr& firstSlot) {
    writer_.loop(rows, [&](const Expr& row) {
      const Expr slot = firstSlot + row - rows.begin;
      const Reg total = code_.load({dtype_}, element(totals_, slot));
      const Reg factor =
          code_.select(code_.equal(total, real(0)), real(0), code_.div(real(1), total));
      const auto index = [&](const Expr& column) { return at(row, column); };
      finishRow(writer_, element(sums_, slot * sumStride_), Span::whole(width_), index, factor);
      if (!attention_.withTotals) return;
      const Reg logarithm = code_.add(code_.load({dtype_}, element(peaks_, slot)),
                                      applyMath(code_, writer_.context(), ScalarOp::Log, {total}));
      Elements(writer_).finishAnchor(at(row, width_),
                                     code_.select(code_.equal(total, real(0)), real(0), logarithm));
    });
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  const prim::Attention& attention_;
  DType dtype_;
  int lanes_;
  Expr queries_;
  Expr keys_;
  Expr depth_;
  Expr width_;
  Expr strips_;
  int64_t keysPerBlock_;
  Expr sumStride_;

  std::vector<Expr> head_;
  Span taskStrips_;
  Reg table_;
  Reg scores_;
  Reg sums_;
  Reg blockPeaks_;
  Reg peaks_;   ///< the largest score so far, by row
  Reg totals_;  ///< the sum of the weights so far
};

}  // namespace

void scheduleAttention(Writer& writer) { AttentionWriter(writer).write(); }

}  // namespace ferrule::kernel

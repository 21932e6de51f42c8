// The entries of a product that a compressed matrix names. Each is a dot product of two contiguous
// rows, with the lanes along the depth.
#include <algorithm>
#include <bit>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_batches.h"
#include "kernel/schedules/entry_folds.h"
#include "kernel/schedules/entry_prefetch.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

/// The partial sums of this many entries, or up to twice as many, are finished together.
constexpr int64_t kWindow = 128;
/// Independent sums, enough to hide the latency of an addition.
constexpr int kAccumulators = 8;

/// The greatest power of two, at most `limit`, that divides the size.
int evenPart(const Expr& size, int limit) {
  while (limit > 1 && !exactDiv(size, limit)) limit /= 2;
  return limit;
}

class Sampler {
 public:
  explicit Sampler(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(*writer.kernel.anchor),
        a_(node_.operands[2]),
        b_(node_.operands[3]),
        matrix_{node_.operands[0], node_.size(0), node_.as<prim::SampledMatmul>()->name,
                node_.operands[1], b_->size(0)},
        dtype_(node_.dtype()),
        depth_(a_->size(2)),
        lanes_(writer.nativeLanes(dtype_)) {}

  void run() {
    const Expr block = node_.size(1) * node_.size(2);
    const Reg partials =
        block == 1 ? writer_.scratch(2 * kWindow * lanes_, byteSize(dtype_)) : Reg{};
    forEachBatch(writer_, matrix_, 8 + floorDiv(block * depth_, 2), [&](const Batch& batch) {
      ahead_.emplace(writer_, matrix_, batch, b_);
      block == 1 ? sampleNumbers(batch, partials) : sampleBlocks(batch);
    });
  }

 private:
  void sampleNumbers(const Batch& batch, Reg partials) {
    const Reg window = code_.integer(kWindow);
    const auto eachRow = [&](Reg row, Range entries, const Regs& initial) {
      const auto piece = [&](Reg first, const Regs& waiting) {
        const Reg end = code_.min(code_.add(first, window), entries.end);
        writePartials(writer_.bind(row, matrix_.rows()), {first, end}, partials, waiting[0]);
        const auto finish = [&] {
          finishPartials(writer_, ScalarOp::Add, {waiting[0], end}, [&](Reg entry) {
            return code_.load({dtype_, lanes_}, slotOf(partials, entry, waiting[0]));
          });
          return Regs{end};
        };
        const Reg due = code_.min(code_.add(waiting[0], window), batch.entries.end);
        return code_.choose(code_.less(end, due), [&] { return waiting; }, finish);
      };
      return code_.loop(entries.begin, entries.end, window, initial, piece);
    };
    forEachRow(writer_, matrix_, batch, {batch.entries.begin}, eachRow);
  }

  /// Asks for the start of some rows of a later entry's block of `b`.
  void prefetch(Reg entry, const Expr& first, int count) {
    std::vector<std::vector<Expr>> starts;
    starts.reserve(count);
    for (int i = 0; i < count; ++i) starts.push_back({0, first + i, 0});
    ahead_->prefetch(entry, starts, std::clamp<int64_t>(depth_.hint(), 1, 8 * panelLanes(dtype_)));
  }

  /// The first of `partials` is that of entry `origin`.
  Reg slotOf(Reg partials, Reg entry, Reg origin) {
    const int64_t bytes = lanes_ * byteSize(dtype_);
    return code_.offset(code_.offset(partials, code_.apply(ScalarOp::Neg, {origin}), bytes), entry,
                        bytes);
  }

  void writePartials(const Expr& row, Range entries, Reg partials, Reg origin) {
    const Reg left = addressOf(writer_, a_, {row, 0, 0});
    const int64_t depth = depth_.constant().value_or(-1);
    const int registers = writer_.environment.target.vectorRegisters * 3 / 4;
    Regs held;
    for (int64_t k = 0; k < depth && depth <= registers * lanes_; k += lanes_) {
      held.push_back(loadAt(left, k));
    }
    code_.loop(entries.begin, entries.end, code_.integer(1), [&](Reg entry) {
      prefetch(entry, 0, 1);
      const Reg right = addressOf(writer_, b_, {matrix_.columnOf(writer_, entry), 0, 0});
      const Reg sum = held.empty() ? dotProducts({left}, {right}).front() : dotHeld(held, right);
      code_.store(sum, slotOf(partials, entry, origin));
    });
  }

  /// A vector of a row of constant depth, with zeros after the row's end.
  Reg loadAt(Reg row, int64_t k) {
    const Reg mask = code_.firstLanes(writer_.scalar(min(depth_ - k, lanes_)), lanes_);
    return code_.load({dtype_, lanes_}, writer_.advance(row, k, dtype_), mask);
  }

  Reg dotHeld(const Regs& left, Reg right) {
    Regs sums;
    for (size_t i = 0; i < left.size(); ++i) {
      const Reg other = loadAt(right, static_cast<int64_t>(i) * lanes_);
      if (i < 2) {
        sums.push_back(code_.mul(left[i], other));
      } else {
        sums[i % 2] = code_.fma(left[i], other, sums[i % 2]);
      }
    }
    return sums.size() == 1 ? sums[0] : code_.add(sums[0], sums[1]);
  }

  /// The partial sums of each left row with each right row.
  Regs dotProducts(const Regs& lefts, const Regs& rights) {
    const size_t count = lefts.size() * rights.size();
    const int vectors = count > 2 || depth_.hint() < 4 * lanes_ ? 1 : 4 / static_cast<int>(count);
    const int width = vectors * lanes_;
    const auto step = [&](const Expr& k, Regs sums) {
      const auto load = [&](const Regs& rows) {
        Regs loaded;
        for (const Reg row : rows) {
          const Reg place = writer_.advance(row, k, dtype_);
          loaded.push_back(code_.load({dtype_, width}, place, writer_.lanes().mask));
        }
        return loaded;
      };
      const Regs x = load(lefts);
      const Regs y = load(rights);
      for (size_t i = 0; i < count; ++i) {
        sums[i] = code_.fma(x[i / y.size()], y[i % y.size()], sums[i]);
      }
      return sums;
    };
    const Regs zeros(count, code_.constant(0, {dtype_, width}));
    Regs sums = writer_.vectorLoop(Span::whole(depth_), width, zeros, step);
    for (Reg& sum : sums) sum = foldTo(code_, ScalarOp::Add, sum, lanes_);
    return sums;
  }

  void sampleBlocks(const Batch& batch) {
    const int columns = evenPart(node_.size(2), std::min(lanes_, 4));
    const int rows = evenPart(node_.size(1), kAccumulators / columns);
    forEachRow(writer_, matrix_, batch, {}, [&](Reg row, Range entries, const Regs&) {
      code_.loop(entries.begin, entries.end, code_.integer(1), [&](Reg entry) {
        const Expr column = matrix_.columnOf(writer_, entry);
        writer_.loop(Span::whole(floorDiv(node_.size(2), columns)), [&](const Expr& n) {
          prefetch(entry, n * columns, columns);
          writer_.loop(Span::whole(floorDiv(node_.size(1), rows)), [&](const Expr& m) {
            const Regs sums =
                dotProducts(rowsOf(a_, writer_.bind(row, matrix_.rows()), m * rows, rows),
                            rowsOf(b_, column, n * columns, columns));
            finishTile(writer_.bind(entry, matrix_.entries), m * rows, n * columns, columns, sums);
          });
        });
      });
      return Regs{};
    });
  }

  Regs rowsOf(Value dense, const Expr& block, const Expr& first, int count) {
    Regs rows;
    for (int i = 0; i < count; ++i)
      rows.push_back(addressOf(writer_, dense, {block, first + i, 0}));
    return rows;
  }

  void finishTile(const Expr& entry, Expr m, const Expr& n, int columns, const Regs& sums) {
    for (auto first = sums.begin(); first != sums.end(); first += columns, m = m + 1) {
      const Reg results = foldEach(code_, ScalarOp::Add, {first, first + columns});
      writer_.onVector(n, node_.size(2), columns, [&](const Expr& column) {
        Elements(writer_).finishAnchor({entry, m, column}, results);
      });
    }
  }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  Value a_;
  Value b_;
  CompressedRows matrix_;
  DType dtype_;
  Expr depth_;
  int lanes_;
  std::optional<Lookahead> ahead_;  ///< of the current batch
};

}  // namespace

void scheduleSampledMatmul(Writer& writer) { Sampler(writer).run(); }

}  // namespace ferrule::kernel

// Compressed rows, of numbers or of blocks, times a dense matrix. A tile of one row's results stays
// in registers while the row's entries go by.
#include <algorithm>
#include <array>
#include <bit>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_folds.h"
#include "kernel/schedules/entry_prefetch.h"
#include "kernel/schedules/schedules.h"
#include "kernel/schedules/sparse_matvec.h"

namespace ferrule::kernel {
namespace {

/// A longer row is summed in runs, so that its rounding errors grow more slowly.
constexpr int64_t kLongestRun = 512;
constexpr int kMostLines = 6;
constexpr int kMostUnrolledDepth = 4;

/// The axes within one row and one entry.
enum Axis : uint8_t { H, M, K, N };
using Point = std::array<Expr, 4>;

/// The greatest divisor of a size that is at most `limit`, or 1 if the size is symbolic.
int divisorOf(const Expr& size, int limit) {
  const int64_t value = std::max<int64_t>(size.constant().value_or(1), 1);
  while (value % limit != 0) --limit;
  return limit;
}

/// A tile is `lines_` vectors. Their lanes run along the innermost axis whose size is not 1, and
/// the lines follow each other along M or H.
class Tiles {
 public:
  Tiles(Writer& writer, const CompressedRows& matrix)
      : writer_(writer),
        code_(writer.code),
        node_(*writer.kernel.anchor),
        matrix_(matrix),
        op_(node_.as<prim::SparseMatmul>()->op),
        dtype_(node_.dtype()),
        sizes_{node_.size(1), node_.size(2), node_.operands[1]->size(3), node_.size(3)} {
    while (along_ != H && sizes_[along_] == 1) along_ = static_cast<Axis>(along_ - 1);
    across_ = along_ != M && sizes_[M] != 1 ? M : H;
    lines_ = across_ == along_ ? 1 : divisorOf(sizes_[across_], kMostLines);
    lanes_ = chooseWidth();
    // The row's results wait in scratch memory, with room for whole vectors.
    padded_ = {sizes_[H], sizes_[M], 1, sizes_[N]};
    last_ = along_ != K ? along_ : sizes_[M] != 1 ? M : H;
    if (along_ != K) padded_[last_] = roundUp(padded_[last_], lanes_);
    results_ = writer.scratch(product(padded_) + panelLanes(dtype_), byteSize(dtype_));
  }

  void run() {
    const Expr work = 8 + floorDiv(product({sizes_.begin(), sizes_.end()}), 2);
    forEachBatch(writer_, matrix_, work, [&](const Batch& batch) {
      if (along_ == N) ahead_.emplace(writer_, matrix_, batch, node_.operands[3]);
      forEachRow(writer_, matrix_, batch, {}, [&](Reg row, Range entries, const Regs&) {
        forEachTile([&](const Point& at) { tile(at, entries); });
        finish(writer_.bind(row, matrix_.rows()));
        return Regs{};
      });
    });
  }

 private:
  int chooseWidth() const {
    const int native = partialLanes(writer_, dtype_);
    const int accumulators = writer_.environment.target.vectorRegisters * 3 / 4;
    const int64_t fitting =
        along_ == K ? 1 : std::bit_floor<unsigned>(std::min(accumulators / lines_, 8));
    const int64_t most = writer_.choose("tile vectors", {fitting, (fitting + 1) / 2});
    const int64_t typical =
        std::max<int64_t>(sizes_[along_].hint(), sizes_[along_].constant() ? 2 : native);
    const int64_t tiles = (typical - 1) / (most * native) + 1;
    const int64_t wanted = (typical - 1) / tiles + 1;
    // Only the lanes of the dense operand may be any number of vectors.
    if (along_ == N && wanted > native) return static_cast<int>((wanted - 1) / native + 1) * native;
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  }

  /// Gives the body each tile's first point. The lanes are set, unless they run along K.
  void forEachTile(const std::function<void(const Point&)>& body) {
    const auto count = [&](Axis axis) {
      return axis == along_ ? 1 : floorDiv(sizes_[axis], axis == across_ ? lines_ : 1);
    };
    writer_.loop(Span::whole(count(H)), [&](const Expr& head) {
      const auto blockRows = [&](const Expr& lane) {
        writer_.loop(Span::whole(count(M)), [&](const Expr& blockRow) {
          Point at = {head, blockRow, 0, 0};
          at[across_] = at[across_] * lines_;
          at[along_] = lane;
          body(at);
        });
      };
      if (along_ == K) return blockRows(0);
      writer_.vectorLoop(Span::whole(sizes_[along_]), lanes_, {}, [&](const Expr& i, const Regs&) {
        blockRows(i);
        return Regs{};
      });
    });
  }

  Point onLine(Point at, int line) const {
    at[across_] = at[across_] + line;
    return at;
  }

  Reg resultAt(const Point& at) {
    const Expr offset = dot({at[H], at[M], 0, at[N]}, denseStrides(padded_));
    return writer_.advance(results_, offset, dtype_);
  }

  void tile(const Point& at, Range entries) {
    Regs initial(lines_, code_.constant(identity(op_, dtype_), {dtype_, lanes_}));
    const Reg run = code_.integer(kLongestRun);
    const auto sumRun = [&](Reg first, const Regs& start) {
      const Reg end = code_.min(code_.add(first, run), entries.end);
      Regs totals =
          code_.loop(first, end, code_.integer(1), start,
                     [&](Reg entry, const Regs& now) { return addEntry(at, entry, now); });
      const auto setAside = [&] {
        keep(at, totals, code_.less(entries.begin, first));
        return initial;
      };
      return code_.choose(code_.less(end, entries.end), setAside, [&] { return totals; });
    };
    const Regs totals = code_.loop(entries.begin, entries.end, run, initial, sumRun);
    keep(at, totals, code_.less(run, code_.sub(entries.end, entries.begin)));
  }

  /// Writes a tile to the row's results, or folds it into them if it `continues` an earlier run.
  void keep(const Point& at, const Regs& totals, Reg continues) {
    const auto write = [&](bool folds) {
      for (int line = 0; line < lines_; ++line) {
        const Reg place = resultAt(onLine(at, line));
        const Reg total = along_ == K ? code_.reduce(op_, totals[line]) : totals[line];
        code_.store(folds ? code_.apply(op_, {code_.load(total.type, place), total}) : total,
                    place);
      }
    };
    code_.when(continues, [&] { write(true); }, [&] { write(false); });
  }

  Regs addEntry(const Point& tile, Reg number, const Regs& initial) {
    const Expr entry = writer_.bind(number, matrix_.entries);
    if (matrix_.coordinates == nullptr) return addTerms(tile, entry, 0, initial);
    const Expr column = matrix_.columnOf(writer_, number);
    const auto atDepth = [&](const Expr& k, const Regs& totals) {
      return addTerms({tile[H], tile[M], k, tile[N]}, entry, column, totals);
    };
    if (along_ == K) return writer_.vectorLoop(Span::whole(sizes_[K]), lanes_, initial, atDepth);
    const int unrolled = divisorOf(sizes_[K], kMostUnrolledDepth);
    const Span steps = Span::whole(floorDiv(sizes_[K], unrolled));
    return writer_.loop(steps, initial, [&](const Expr& step, Regs totals) {
      if (ahead_) prefetch({tile[H], tile[M], step * unrolled, tile[N]}, unrolled, number);
      for (int k = 0; k < unrolled; ++k) totals = atDepth(step * unrolled + k, totals);
      return totals;
    });
  }

  void prefetch(const Point& first, int depth, Reg entry) {
    std::vector<std::vector<Expr>> starts;
    for (int line = 0; line < (across_ == H ? lines_ : 1); ++line) {
      for (int k = 0; k < depth; ++k) {
        starts.push_back({0, onLine(first, line)[H], first[K] + k, first[N]});
      }
    }
    // The later tiles of a block read what its first one has read.
    const Reg leads = code_.equal(writer_.scalar(first[M]), code_.integer(0));
    code_.when(leads, [&] { ahead_->prefetch(entry, starts, lanes_); });
  }

  Regs addTerms(const Point& first, const Expr& entry, const Expr& column, Regs totals) {
    Elements elements(writer_);
    for (int line = 0; line < lines_; ++line) {
      const Point at = onLine(first, line);
      const Reg value = elements.get(node_.operands[1], {entry, at[H], at[M], at[K]});
      const Reg next =
          matrix_.coordinates == nullptr
              ? code_.apply(op_, {totals[line], value})
              : accumulate(code_, op_, totals[line], value,
                           elements.get(node_.operands[3], {column, at[H], at[K], at[N]}));
      const Reg mask = along_ == K ? writer_.lanes().mask : Reg{};
      totals[line] = mask ? code_.select(mask, next, totals[line]) : next;
    }
    return totals;
  }

  void finish(const Expr& row) {
    const auto outer = [&](Axis axis) { return Span::whole(axis == last_ ? 1 : sizes_[axis]); };
    writer_.loop(outer(H), [&](const Expr& head) {
      writer_.loop(outer(M), [&](const Expr& blockRow) {
        Point at = {head, blockRow, 0, 0};
        finishRow(writer_, resultAt(at), Span::whole(sizes_[last_]), [&](const Expr& i) {
          at[last_] = i;
          return std::vector<Expr>{row, at[H], at[M], at[N]};
        });
      });
    });
  }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  const CompressedRows& matrix_;
  ScalarOp op_;
  DType dtype_;
  Point sizes_;
  Axis along_ = N;
  Axis across_ = H;
  Axis last_ = N;  ///< the innermost axis of the result whose size is not 1
  int lines_ = 1;
  int lanes_ = 1;
  Shape padded_;
  Reg results_;
  std::optional<Lookahead> ahead_;  ///< of the current batch
};

}  // namespace

void scheduleSparseMatmul(Writer& writer) {
  const Node& node = *writer.kernel.anchor;
  const Value values = node.operands[1];
  CompressedRows matrix{node.operands[0], values->size(0), node.as<prim::SparseMatmul>()->name};
  if (node.operands.size() == 4) {
    matrix.coordinates = node.operands[2];
    matrix.columns = node.operands[3]->size(0);
  }
  if (node.size(1) * node.size(2) * node.size(3) * values->size(3) == 1) {
    scheduleSparseMatvec(writer, matrix);
  } else {
    Tiles(writer, matrix).run();
  }
}

}  // namespace ferrule::kernel

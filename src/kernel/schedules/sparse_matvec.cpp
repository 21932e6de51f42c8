// A SparseMatmul with one result per row: a matrix times a vector, or a fold of the values.
//
// A loop over one short row would end with a mispredicted branch. So one flat loop writes the terms
// of many rows to a window in scratch memory, and each row then folds a fixed number of masked
// lanes from there.
#include "kernel/schedules/sparse_matvec.h"

#include <algorithm>
#include <cmath>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_folds.h"
#include "kernel/schedules/entry_prefetch.h"

namespace ferrule::kernel {
namespace {

/// Terms in the window. A longer row is folded in pieces, and an F32 sum of those goes on in F64.
constexpr int64_t kWindow = 2048;
/// The most vectors that a row folds without a branch.
constexpr int kMostVectors = 6;

class Matvec {
 public:
  Matvec(Writer& writer, const CompressedRows& matrix)
      : writer_(writer),
        code_(writer.code),
        node_(*writer.kernel.anchor),
        matrix_(matrix),
        op_(node_.as<prim::SparseMatmul>()->op),
        dtype_(node_.dtype()),
        lanes_(partialLanes(writer, dtype_)),
        width_(chooseWidth()),
        terms_(writer.scratch(kWindow + width_, byteSize(dtype_))),
        partials_(writer.scratch(kBatchRows * lanes_, byteSize(dtype_))) {}

  void run() {
    forEachBatch(writer_, matrix_, 8, [&](const Batch& batch) {
      const auto rowsLeft = [&](const Regs& row) { return code_.less(row[0], batch.rows.end); };
      code_.loopWhile({batch.rows.begin}, rowsLeft,
                      [&](const Regs& row) { return Regs{foldWindow(batch, row[0])}; });
      finishPartials(writer_, op_, partials_, lanes_, batch.rows);
    });
  }

 private:
  /// Enough lanes for most rows, if their entries fell at random.
  int chooseWidth() const {
    const double mean = static_cast<double>(matrix_.entries.hint()) /
                        static_cast<double>(std::max<int64_t>(matrix_.rows().hint(), 1));
    const double vectors = std::ceil((mean + 1.6 * std::sqrt(mean)) / lanes_);
    return static_cast<int>(std::clamp<double>(vectors, 1, kMostVectors)) * lanes_;
  }

  Reg term(Reg position) { return code_.offset(terms_, position, byteSize(dtype_)); }
  Reg start(DType dtype) { return code_.constant(identity(op_, dtype), {dtype, lanes_}); }

  /// Folds a row, and those after it that end in the same window. Gives the next row.
  Reg foldWindow(const Batch& batch, Reg row) {
    const auto keep = [&](Reg number, Reg partial) {
      const Reg slot = code_.sub(number, batch.rows.begin);
      code_.store(partial, code_.offset(partials_, slot, lanes_ * byteSize(dtype_)));
    };
    const auto position = [&](Reg number) { return indexAt(writer_, matrix_.positions, number); };
    const Reg one = code_.integer(1);
    const Reg next = code_.add(row, one);
    const Regs moved = moveWindow({position(row), position(next)}, batch.entries.end);
    keep(row, moved[2]);

    const auto firstBeyond = [&] {
      return Regs{code_.search(next, batch.rows.end, [&](Reg number) {
        return code_.less(moved[1], position(code_.add(number, one)));
      })};
    };
    const Reg stop = code_.choose(code_.less(moved[1], batch.entries.end), firstBeyond,
                                  [&] { return Regs{batch.rows.end}; })[0];
    const Batch inside{{next, stop}, {position(next), position(stop)}};
    forEachRow(writer_, matrix_, inside, {}, [&](Reg number, Range entries, const Regs&) {
      keep(number,
           fold(term(code_.sub(entries.begin, moved[0])), code_.sub(entries.end, entries.begin)));
      return Regs{};
    });
    return stop;
  }

  /// Moves the window along a row and folds it. Gives the last window's ends and the partial
  /// result.
  Regs moveWindow(Range row, Reg limit) {
    const DType wide = op_ == ScalarOp::Add && dtype_ == DType::F32 ? DType::F64 : dtype_;
    const Reg size = code_.integer(kWindow);
    const auto piece = [&](Reg first, const Regs& carried) {
      const Reg filled = code_.min(code_.add(first, size), limit);
      fill({first, filled});
      const Reg part = fold(terms_, code_.sub(code_.min(filled, row.end), first));
      return Regs{first, filled, code_.apply(op_, {carried[2], code_.cast(part, wide)})};
    };
    const Reg end = code_.max(row.end, code_.add(row.begin, code_.integer(1)));
    Regs last = code_.loop(row.begin, end, size, {row.begin, row.begin, start(wide)}, piece);
    last[2] = code_.cast(last[2], dtype_);
    return last;
  }

  void fill(Range entries) {
    inRuns(code_, entries, 2 * lanes_, {}, [&](Reg first, int count, const Regs&) {
      if (count > 1) {
        prefetchRun(writer_, node_.operands[1], first, count);
        if (matrix_.coordinates != nullptr) prefetchRun(writer_, matrix_.coordinates, first, count);
      }
      Reg terms = readRun(writer_, node_.operands[1], first, count);
      if (matrix_.coordinates != nullptr) terms = multiply(code_, terms, gather(first, count));
      code_.store(terms, term(code_.sub(first, entries.begin)));
      return Regs{};
    });
  }

  /// Scalar loads, since gather instructions are slower on many processors.
  Reg gather(Reg first, int count) {
    Regs elements;
    for (int lane = 0; lane < count; ++lane) {
      const Expr column = matrix_.columnOf(writer_, code_.add(first, code_.integer(lane)));
      elements.push_back(Elements(writer_).get(node_.operands[3], {column, 0, 0, 0}));
    }
    return code_.pack(elements);
  }

  /// Folds `count` terms into one vector.
  Reg fold(Reg terms, Reg count) {
    const auto from = [&](Reg first) {
      const Reg run = code_.offset(terms, first, byteSize(dtype_));
      const Reg left = code_.cast(code_.sub(count, first), DType::I32);
      Reg total;
      for (int lane = 0; lane < width_; lane += lanes_) {
        const Reg numbers =
            code_.add(code_.iota({DType::I32, lanes_}), code_.constant(lane, {DType::I32}));
        const Reg loaded = code_.load({dtype_, lanes_}, writer_.advance(run, lane, dtype_));
        const Reg real = code_.select(code_.less(numbers, left), loaded, start(dtype_));
        total = total ? code_.apply(op_, {total, real}) : real;
      }
      return total;
    };
    const auto step = [&](Reg first, const Regs& total) {
      return Regs{code_.apply(op_, {total[0], from(first)})};
    };
    const Reg width = code_.integer(width_);
    return code_.loop(width, count, width, {from(code_.integer(0))}, step).front();
  }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  const CompressedRows& matrix_;
  ScalarOp op_;
  DType dtype_;
  int lanes_;
  int width_;
  Reg terms_;
  Reg partials_;
};

}  // namespace

void scheduleSparseMatvec(Writer& writer, const CompressedRows& matrix) {
  Matvec(writer, matrix).run();
}

}  // namespace ferrule::kernel

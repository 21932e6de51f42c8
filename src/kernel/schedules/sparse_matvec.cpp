// A SparseMatmul with one result per row: a matrix times a vector, or a fold of the values.
//
// A loop over one short row would end with a mispredicted branch. So one flat loop writes the terms
// of many rows to a window in scratch memory, and each row then folds a fixed number of masked
// lanes from there.
#include "kernel/schedules/sparse_matvec.h"

#include <algorithm>
#include <bit>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_folds.h"

namespace ferrule::kernel {
namespace {

/// Terms in the window. A longer row is folded in pieces, and an F32 sum of those goes on in F64.
constexpr int64_t kWindow = 2048;
/// The most vectors that a row folds without a branch.
constexpr int kMostVectors = 4;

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
      const Regs empty = {batch.entries.begin, batch.entries.begin};
      forEachRow(writer_, matrix_, batch, empty, [&](Reg row, Range entries, const Regs& window) {
        const auto inside = [&] {
          const Reg terms = term(code_.sub(entries.begin, window[0]));
          return Regs{window[0], window[1], fold(terms, code_.sub(entries.end, entries.begin))};
        };
        const auto beyond = [&] { return moveWindow(entries, batch.entries.end); };
        const Regs next = code_.choose(code_.less(window[1], entries.end), beyond, inside);
        const Reg slot = code_.sub(row, batch.rows.begin);
        code_.store(next[2], code_.offset(partials_, slot, lanes_ * byteSize(dtype_)));
        return Regs{next[0], next[1]};
      });
      finishPartials(writer_, op_, partials_, lanes_, batch.rows);
    });
  }

 private:
  /// Enough lanes for most rows.
  int chooseWidth() const {
    const int64_t mean = matrix_.entries.hint() / std::max<int64_t>(matrix_.rows().hint(), 1);
    const int64_t wanted = std::clamp<int64_t>(mean + mean / 2, lanes_, kMostVectors * lanes_);
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  }

  Reg term(Reg position) { return code_.offset(terms_, position, byteSize(dtype_)); }
  Reg start(DType dtype) { return code_.constant(identity(op_, dtype), {dtype, lanes_}); }

  /// Folds a row that ends beyond the window. Gives the new window's ends and the partial results.
  Regs moveWindow(Range row, Reg limit) {
    const DType wide = op_ == ScalarOp::Add && dtype_ == DType::F32 ? DType::F64 : dtype_;
    const Reg size = code_.integer(kWindow);
    const auto piece = [&](Reg first, const Regs& carried) {
      const Reg end = code_.min(code_.add(first, size), limit);
      fill({first, end});
      const Reg part = fold(terms_, code_.sub(code_.min(end, row.end), first));
      return Regs{first, end, code_.apply(op_, {carried[2], code_.cast(part, wide)})};
    };
    Regs last = code_.loop(row.begin, row.end, size, {row.begin, row.begin, start(wide)}, piece);
    last[2] = code_.cast(last[2], dtype_);
    return last;
  }

  void fill(Range entries) {
    inRuns(code_, entries, 2 * lanes_, {}, [&](Reg first, int count, const Regs&) {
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
      const Reg entry = code_.add(first, code_.integer(lane));
      const Expr column =
          writer_.bind(indexAt(writer_, matrix_.coordinates, entry), matrix_.columns);
      elements.push_back(Elements(writer_).get(node_.operands[3], {column, 0, 0, 0}));
    }
    return code_.pack(elements);
  }

  /// Folds `count` terms into one vector.
  Reg fold(Reg terms, Reg count) {
    const auto from = [&](Reg first) {
      const Reg run = code_.load({dtype_, width_}, code_.offset(terms, first, byteSize(dtype_)));
      const Reg left = code_.cast(code_.sub(count, first), DType::I32);
      const Reg real = code_.less(code_.iota({DType::I32, width_}), left);
      const Reg neutral = code_.constant(identity(op_, dtype_), {dtype_});
      return foldTo(code_, op_, code_.select(real, run, neutral), lanes_);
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

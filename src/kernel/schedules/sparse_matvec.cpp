// A SparseMatmul with one result per row: a matrix times a vector, or a fold of the values.
//
// A loop over one short row would end with a mispredicted branch. So one flat loop writes the terms
// of many rows to a window in scratch memory, and each row then folds a fixed number of masked
// lanes from there. The few longer rows are folded down to that many terms beforehand.
#include "kernel/schedules/sparse_matvec.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernel/schedules/entry_folds.h"
#include "kernel/schedules/entry_prefetch.h"

namespace ferrule::kernel {
namespace {

using enum ScalarOp;

/// Terms in the window. A longer row is folded in pieces, and an F32 sum of those goes on in F64.
constexpr int64_t kWindow = 2048;
/// The most vectors that a row folds without a branch.
constexpr int kMostVectors = 6;
/// The arrays of a smaller matrix are near enough that prefetching them only costs time.
constexpr int64_t kCachedEntries = 1 << 18;
/// Terms per step of the flat loop.
constexpr int kRun = 16;
/// Where all columns come in groups of this many neighbours, as in a matrix made of blocks, each
/// group is read as one vector.
constexpr int kNeighbours = 4;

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
        lengths_(writer.scratch(matrix.batchRows(), byteSize(DType::I32))) {}

  void run() {
    forEachBatch(writer_, matrix_, 8, [&](const Batch& batch) {
      const auto rowsLeft = [&](const Regs& row) { return code_.less(row[0], batch.rows.end); };
      code_.loopWhile({batch.rows.begin}, rowsLeft, [&](const Regs& row) {
        const Batch window = chooseWindow(batch, row[0]);
        foldWindow(window);
        return Regs{window.rows.end};
      });
    });
  }

 private:
  /// Enough lanes for nearly all rows, if their entries fell at random.
  int chooseWidth() const {
    const double mean = matrix_.meanLength();
    const double vectors = std::ceil((mean + 2.5 * std::sqrt(mean)) / lanes_);
    const auto near = [&](double step) {
      return static_cast<int64_t>(std::clamp<double>(vectors + step, 1, kMostVectors));
    };
    return static_cast<int>(writer_.choose("row vectors", {near(0), near(-1), near(1)})) * lanes_;
  }

  Reg plus(Reg index, int64_t step) { return code_.add(index, code_.integer(step)); }
  Reg position(Reg row) { return indexAt(writer_, matrix_.positions, row); }
  Reg term(Reg number) { return code_.offset(terms_, number, byteSize(dtype_)); }
  Reg start(DType dtype) { return code_.constant(identity(op_, dtype), {dtype, lanes_}); }

  /// The rows from `first` on that fit in the window, and at least one.
  Batch chooseWindow(const Batch& batch, Reg first) {
    const Reg limit = plus(position(first), kWindow);
    const auto firstBeyond = [&] {
      const auto endsBeyond = [&](Reg row) { return code_.less(limit, position(plus(row, 1))); };
      return Regs{code_.search(plus(first, 1), batch.rows.end, endsBeyond)};
    };
    const auto all = [&] { return Regs{batch.rows.end}; };
    const Reg stop = code_.choose(code_.less(limit, batch.entries.end), firstBeyond, all).front();
    return {{first, stop}, {position(first), position(stop)}};
  }

  void foldWindow(const Batch& window) {
    const auto [begin, end] = window.entries;
    const Reg size = code_.integer(kWindow);
    const Reg overflows = code_.less(size, code_.sub(end, begin));
    const DType wide = op_ == Add && dtype_ == DType::F32 ? DType::F64 : dtype_;
    const Regs total = code_.loop(begin, end, size, {start(wide)}, [&](Reg first, const Regs& sum) {
      const Reg last = code_.min(code_.add(first, size), end);
      fill({first, last});
      const auto addPiece = [&] {
        const Reg piece = foldAll(terms_, code_.sub(last, first));
        return Regs{code_.apply(op_, {sum[0], code_.cast(piece, wide)})};
      };
      return code_.choose(overflows, addPiece, [&] { return sum; });
    });
    const auto onlyRow = [&] { shorten(terms_, lengths_, code_.cast(total[0], dtype_)); };
    code_.when(overflows, onlyRow, [&] { measureRows(window); });
    finishPartials(writer_, op_, window.rows, [&](Reg row) {
      return foldFirst(termsOf(window, row), code_.load({DType::I32}, lengthOf(window, row)));
    });
  }

  Reg termsOf(const Batch& window, Reg row) {
    const Reg origin = term(code_.apply(Neg, {window.entries.begin}));
    return code_.offset(origin, position(row), byteSize(dtype_));
  }

  Reg lengthOf(const Batch& window, Reg row) {
    const Reg origin =
        code_.offset(lengths_, code_.apply(Neg, {window.rows.begin}), byteSize(DType::I32));
    return code_.offset(origin, row, byteSize(DType::I32));
  }

  /// Writes the rows' lengths, and shortens those that exceed the width.
  void measureRows(const Batch& window) {
    const Reg width = code_.constant(width_, {DType::I32});
    const auto measure = [&](Reg first, int count, const Regs& longest) {
      const Reg lengths =
          code_.cast(code_.sub(readRun(writer_, matrix_.positions, plus(first, 1), count),
                               readRun(writer_, matrix_.positions, first, count)),
                     DType::I32);
      code_.store(lengths, lengthOf(window, first));
      return Regs{code_.max(longest[0], lengths)};
    };
    const Reg longest =
        inRuns(code_, window.rows, lanes_, {code_.splat(width, lanes_)}, measure)[0];
    code_.when(code_.less(width, code_.reduce(Max, longest)), [&] {
      inRuns(code_, window.rows, lanes_, {}, [&](Reg first, int count, const Regs&) {
        const Reg lengths = code_.load({DType::I32, count}, lengthOf(window, first));
        code_.when(code_.reduce(Max, code_.less(width, lengths)), [&] {
          code_.loop(first, plus(first, count), code_.integer(1), [&](Reg row) {
            const Reg length = code_.load({DType::I32}, lengthOf(window, row));
            code_.when(code_.less(width, length), [&] {
              const Reg terms = termsOf(window, row);
              shorten(terms, lengthOf(window, row), foldAll(terms, code_.cast(length, DType::I64)));
            });
          });
        });
        return Regs{};
      });
    });
  }

  /// Replaces a row's terms by one vector of partial results.
  void shorten(Reg terms, Reg length, Reg partial) {
    code_.store(partial, terms);
    code_.store(code_.constant(lanes_, {DType::I32}), length);
  }

  /// Folds the first `count` terms, an I32, but no more than the width, into one vector.
  Reg foldFirst(Reg terms, Reg count) {
    Reg total;
    for (int lane = 0; lane < width_; lane += lanes_) {
      const Reg numbers =
          code_.add(code_.iota({DType::I32, lanes_}), code_.constant(lane, {DType::I32}));
      const Reg loaded = code_.load({dtype_, lanes_}, writer_.advance(terms, lane, dtype_));
      const Reg real = code_.select(code_.less(numbers, count), loaded, start(dtype_));
      total = total ? code_.apply(op_, {total, real}) : real;
    }
    return total;
  }

  Reg foldAll(Reg terms, Reg count) {
    const auto step = [&](Reg first, const Regs& total) {
      const Reg left = code_.cast(code_.sub(count, first), DType::I32);
      const Reg part = foldFirst(code_.offset(terms, first, byteSize(dtype_)), left);
      return Regs{code_.apply(op_, {total[0], part})};
    };
    return code_.loop(code_.integer(0), count, code_.integer(width_), {start(dtype_)}, step)[0];
  }

  void fill(Range entries) {
    if (matrix_.coordinates == nullptr) return fill(entries, 1);
    code_.when(
        comeInGroups(entries), [&] { fill(entries, kNeighbours); }, [&] { fill(entries, 1); });
  }

  void fill(Range entries, int group) {
    const Value values = node_.operands[1];
    inRuns(code_, entries, kRun, {}, [&](Reg first, int count, const Regs&) {
      if (count > 1) {
        code_.when(writer_.allNonNegative({matrix_.entries - kCachedEntries}), [&] {
          prefetchRun(writer_, values, first, count);
          if (matrix_.coordinates != nullptr)
            prefetchRun(writer_, matrix_.coordinates, first, count);
        });
      }
      Reg terms = readRun(writer_, values, first, count);
      if (matrix_.coordinates != nullptr) {
        terms = multiply(code_, terms, gather(first, count, std::min(group, count)));
      }
      code_.store(terms, term(code_.sub(first, entries.begin)));
      return Regs{};
    });
  }

  /// Whether each run of the entries is made of groups of neighbouring columns.
  Reg comeInGroups(Range entries) {
    const Value coordinates = matrix_.coordinates;
    const DType dtype = coordinates->dtype();
    const auto gaps = [&](Reg first, int count) {
      std::vector<int64_t> leaders(count);
      for (int lane = 0; lane < count; ++lane) leaders[lane] = lane - lane % kNeighbours;
      const Reg places =
          code_.apply(And, {code_.iota({dtype, count}), code_.constant(kNeighbours - 1, {dtype})});
      const Reg columns = readRun(writer_, coordinates, first, count);
      return code_.sub(code_.sub(columns, places), code_.shuffle(columns, columns, leaders));
    };
    const auto none = [&](Reg bits) { return Regs{code_.equal(bits, code_.constant(0, {dtype}))}; };
    const auto no = [&] { return Regs{code_.constant(0, {DType::Bool})}; };
    const auto all = [&] { return none(orOfRuns(writer_, entries, dtype, kRun, gaps)); };
    // For most matrices the first run settles it.
    const auto firstThenAll = [&] {
      return code_.choose(none(code_.reduce(Or, gaps(entries.begin, kRun)))[0], all, no);
    };
    return code_.choose(code_.less(plus(entries.begin, kRun), entries.end), firstThenAll, no)[0];
  }

  /// Plain loads, since gather instructions are slower on many processors.
  Reg gather(Reg first, int count, int group) {
    Regs parts;
    for (int lane = 0; lane < count; lane += group) {
      const Reg column = indexAt(writer_, matrix_.coordinates, plus(first, lane));
      parts.push_back(readRun(writer_, node_.operands[3], column, group));
    }
    if (group == 1) return code_.pack(parts);
    for (size_t i = 0; i + 1 < parts.size(); i += 2) {
      std::vector<int64_t> both(2 * parts[i].type.lanes);
      std::iota(both.begin(), both.end(), 0);
      parts.push_back(code_.shuffle(parts[i], parts[i + 1], both));
    }
    return parts.back();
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
  Reg lengths_;  ///< I32, of the window's rows
};

}  // namespace

void scheduleSparseMatvec(Writer& writer, const CompressedRows& matrix) {
  Matvec(writer, matrix).run();
}

}  // namespace ferrule::kernel

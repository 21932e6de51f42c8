// Recurrences over the rows of a matrix. A task copies one matrix at a time to its scratch memory
// and works there. The inner loop of each factorization takes multiples of some rows from another.
#include <limits>

#include "graph/recurrence.h"
#include "kernel/math.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

using prim::Recurrence;

constexpr Type kReal{DType::F64};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Steps are taken this many at a time, so that the rows that they use stay in cache.
constexpr int64_t kPanel = 32;

struct Range {
  Reg begin;
  Reg end;
};

/// The work on one matrix of the batch.
class Sweeper {
 public:
  Sweeper(Writer& writer, Reg memory, std::vector<Expr> batch)
      : writer_(writer),
        code_(writer.code),
        sweep_(writer.kernel.anchor),
        batch_(std::move(batch)),
        matrix_(memory),
        rows_(writer.scalar(sweep_->size(-2))),
        columns_(writer.scalar(sweep_->size(-1))),
        zero_(code_.integer(0)),
        one_(code_.integer(1)) {}

  void run(Recurrence recurrence) {
    eachElement([&](Reg i, Reg j) { set(i, j, operand(0, i, j)); });
    recur(recurrence);
    eachElement(
        [&](Reg i, Reg j) { Elements(writer_).finishAnchor(index(sweep_, i, j), get(i, j)); });
  }

 private:
  void recur(Recurrence recurrence) {
    const Reg last = code_.sub(rows_, one_);
    switch (recurrence) {
      case Recurrence::Lu:
        return inPanels(code_.min(last, columns_), [&](Range steps) { eliminate(steps, last); });
      case Recurrence::Qr:
        return each(zero_, code_.min(last, columns_), [&](Reg k) { reflect(k, last); });
      case Recurrence::Cholesky:
        return inPanels(rows_, [&](Range steps) { takeRoots(steps); });
      case Recurrence::Substitute:
        return inPanels(rows_, [&](Range steps) { substitute(steps); });
      case Recurrence::Exchange:
        return each(zero_, code_.min(rows_, writer_.scalar(sweep_->operands[1]->size(-1))),
                    [&](Reg k) { exchange(k, code_.max(code_.min(setting(k), last), zero_)); });
      case Recurrence::Square:
        return each(zero_, setting(zero_), [&](Reg) { square(); });
      case Recurrence::LogSum:
        return each(one_, rows_, [&](Reg i) { accumulate(i); });
      case Recurrence::Align:
        return each(one_, rows_, [&](Reg i) { align(i); });
    }
  }

  /// The first row from k on whose element in column k is largest in magnitude. NaN is largest.
  Reg largestBelow(Reg k, Reg end) {
    const auto compare = [&](Reg i, const Regs& best) {
      const Reg size = math(ScalarOp::Abs, {get(i, k)});
      const Reg wins = math(ScalarOp::Or, {code_.less(best[1], size), differ(size, size)});
      return Regs{code_.select(wins, i, best[0]), code_.select(wins, size, best[1])};
    };
    return code_.loop(k, end, one_, {k, real(0)}, compare).front();
  }

  /// Factors the panel's own columns, and then brings the later ones up to date.
  void eliminate(Range steps, Reg end) {
    each(steps.begin, steps.end, [&](Reg k) {
      const Reg chosen = largestBelow(k, end);
      set(end, k, code_.cast(chosen, DType::F64));
      exchange(k, chosen);
      const Reg pivot = get(k, k);
      const Reg divisor = code_.select(differ(pivot, real(0)), pivot, real(1));
      each(next(k), end, [&](Reg i) {
        const Reg factor = code_.div(get(i, k), divisor);
        set(i, k, factor);
        subtractRows(i, {k, next(k)}, {next(k), steps.end}, [&](Reg) { return factor; });
      });
    });
    each(steps.begin, end, [&](Reg i) {
      subtractRows(i, before(i, steps), from(steps.end), [&](Reg k) { return get(i, k); });
    });
  }

  void reflect(Reg k, Reg end) {
    const Reg first = get(k, k);
    // Scaled, since the squares may overflow.
    const Reg scale = math(ScalarOp::Abs, {get(largestBelow(k, end), k)});
    const Regs below =
        code_.loop(next(k), end, one_, {real(0), real(0)}, [&](Reg i, const Regs& sums) {
          const Reg part = code_.div(get(i, k), scale);
          return Regs{code_.fma(part, part, sums[0]),
                      code_.max(sums[1], math(ScalarOp::Abs, {get(i, k)}))};
        });
    set(end, k, real(0));
    code_.when(differ(below[1], real(0)), [&] {
      const Reg part = code_.div(first, scale);
      const Reg length = code_.mul(scale, math(ScalarOp::Sqrt, {code_.fma(part, part, below[0])}));
      const Reg diagonal = negative(math(ScalarOp::CopySign, {length, first}));
      const Reg gap = code_.sub(first, diagonal);
      each(next(k), end, [&](Reg i) { set(i, k, code_.div(get(i, k), gap)); });
      set(k, k, real(1));
      set(end, k, negative(code_.div(gap, diagonal)));
      applyReflector(k, end);
      set(k, k, diagonal);
    });
  }

  /// What is not yet used of the last row holds the products of the vector with the columns.
  void applyReflector(Reg k, Reg end) {
    each(next(k), columns_, [&](Reg j) { set(end, j, real(0)); });
    subtractRows(end, {k, end}, from(next(k)), [&](Reg i) { return negative(get(i, k)); });
    each(k, end, [&](Reg i) {
      const Reg factor = code_.mul(get(end, k), get(i, k));
      subtractRows(i, {end, next(end)}, from(next(k)), [&](Reg) { return factor; });
    });
  }

  void takeRoots(Range steps) {
    each(steps.begin, rows_, [&](Reg i) {
      subtractRows(i, before(i, steps), from(i), [&](Reg k) { return get(k, i); });
      code_.when(code_.less(i, steps.end), [&] {
        set(i, i, math(ScalarOp::Sqrt, {get(i, i)}));
        divide(i, get(i, i), next(i));
      });
    });
  }

  void substitute(Range steps) {
    each(steps.begin, rows_, [&](Reg i) {
      subtractRows(i, before(i, steps), from(zero_), [&](Reg k) { return operand(1, i, k); });
      code_.when(code_.less(i, steps.end), [&] { divide(i, operand(1, i, i), zero_); });
    });
  }

  void exchange(Reg a, Reg b) {
    each(zero_, columns_, [&](Reg j) {
      const Reg kept = get(a, j);
      set(a, j, get(b, j));
      set(b, j, kept);
    });
  }

  /// The operand moves to spare rows under the matrix.
  void square() {
    const auto spare = [&](Reg i) { return code_.add(i, rows_); };
    eachElement([&](Reg i, Reg j) {
      set(spare(i), j, get(i, j));
      set(i, j, real(0));
    });
    inPanels(rows_, [&](Range steps) {
      each(zero_, rows_, [&](Reg i) {
        subtractRows(i, {spare(steps.begin), spare(steps.end)}, from(zero_),
                     [&](Reg k) { return negative(get(spare(i), code_.sub(k, rows_))); });
      });
    });
  }

  void accumulate(Reg i) {
    each(zero_, columns_, [&](Reg j) { set(i, j, logAdd(get(code_.sub(i, one_), j), get(i, j))); });
  }

  void align(Reg i) {
    each(zero_, columns_, [&](Reg j) {
      const auto above = [&](int back) {
        const Reg column = code_.sub(j, code_.integer(back));
        const Reg value = get(code_.sub(i, one_), code_.max(column, zero_));
        return code_.select(code_.less(column, zero_), real(-kInfinity), value);
      };
      const Reg skipping = code_.add(above(2), operand(1, zero_, j));
      set(i, j, code_.add(get(i, j), logAdd(logAdd(above(0), above(1)), skipping)));
    });
  }

  Reg logAdd(Reg a, Reg b) {
    // Equal infinities have no difference.
    const Reg gap =
        code_.select(code_.equal(a, b), real(0), math(ScalarOp::Abs, {code_.sub(a, b)}));
    return code_.add(code_.max(a, b),
                     math(ScalarOp::Log1p, {math(ScalarOp::Exp, {negative(gap)})}));
  }

  /// Takes `factor(k)` times row k from row i, for each k of `sources`, keeping a run of row i in
  /// registers. Products are rounded, so that proportional rows cancel to exactly zero more often.
  void subtractRows(Reg i, Range sources, Range columns, const std::function<Reg(Reg)>& factor) {
    const int native = writer_.nativeLanes(DType::F64);
    for (const int lanes : {4 * native, native, 1}) {
      const Type type{DType::F64, lanes};
      const Reg step = code_.integer(lanes);
      const Reg left = math(ScalarOp::Rem, {code_.sub(columns.end, columns.begin), step});
      const Reg end = code_.sub(columns.end, left);
      code_.loop(columns.begin, end, step, [&](Reg j) {
        const auto subtract = [&](Reg k, const Regs& run) {
          return Regs{code_.sub(run[0], code_.mul(code_.load(type, at(k, j)), factor(k)))};
        };
        const Regs start = {code_.load(type, at(i, j))};
        code_.store(code_.loop(sources.begin, sources.end, one_, start, subtract)[0], at(i, j));
      });
      columns.begin = end;
    }
  }

  void divide(Reg i, Reg divisor, Reg begin) {
    each(begin, columns_, [&](Reg j) { set(i, j, code_.div(get(i, j), divisor)); });
  }

  Range from(Reg column) const { return {column, columns_}; }
  Range before(Reg i, Range steps) { return {steps.begin, code_.min(i, steps.end)}; }
  void inPanels(Reg count, const std::function<void(Range)>& body) {
    const Reg width = code_.integer(kPanel);
    code_.loop(zero_, count, width,
               [&](Reg first) { body({first, code_.min(code_.add(first, width), count)}); });
  }
  void each(Reg begin, Reg end, const std::function<void(Reg)>& body) {
    code_.loop(begin, end, one_, body);
  }
  void eachElement(const std::function<void(Reg, Reg)>& body) {
    each(zero_, rows_, [&](Reg i) { each(zero_, columns_, [&](Reg j) { body(i, j); }); });
  }

  std::vector<Expr> index(Value value, Reg i, Reg j) {
    std::vector<Expr> result = batch_;
    result.push_back(writer_.bind(i, value->size(-2)));
    result.push_back(writer_.bind(j, value->size(-1)));
    return result;
  }
  Reg operand(int position, Reg i, Reg j) {
    const Value value = sweep_->operands[position];
    return Elements(writer_).get(value, index(value, i, j));
  }
  /// An integer in the first row of the second operand.
  Reg setting(Reg j) { return code_.cast(operand(1, zero_, j), DType::I64); }

  Reg at(Reg i, Reg j) {
    return code_.offset(matrix_, code_.add(code_.mul(i, columns_), j), byteSize(DType::F64));
  }
  Reg get(Reg i, Reg j) { return code_.load(kReal, at(i, j)); }
  void set(Reg i, Reg j, Reg value) { code_.store(value, at(i, j)); }

  Reg next(Reg i) { return code_.add(i, one_); }
  Reg real(double value) { return code_.constant(value, kReal); }
  Reg negative(Reg x) { return math(ScalarOp::Neg, {x}); }
  Reg differ(Reg a, Reg b) { return math(ScalarOp::NotEqual, {a, b}); }
  Reg math(ScalarOp op, const Regs& operands) {
    return applyMath(code_, writer_.context(), op, operands);
  }

  Writer& writer_;
  Builder& code_;
  Value sweep_;
  std::vector<Expr> batch_;
  Reg matrix_;
  Reg rows_;
  Reg columns_;
  Reg zero_;
  Reg one_;
};

}  // namespace

void scheduleSweep(Writer& writer) {
  constexpr int64_t kCostPerElement = 32;
  const Value sweep = writer.kernel.anchor;
  const Recurrence recurrence = sweep->as<prim::Sweep>()->recurrence;
  const Expr rows = sweep->size(-2) * (recurrence == Recurrence::Square ? 2 : 1);
  const Reg memory = writer.scratch(rows * sweep->size(-1), byteSize(DType::F64));
  const Shape batch(sweep->sizes().begin(), sweep->sizes().end() - 2);
  writer.parallel(product(batch), product(sweep->sizes()) * kCostPerElement, [&](const Expr& item) {
    Sweeper(writer, memory, unflatten(item, batch)).run(recurrence);
  });
}

}  // namespace ferrule::kernel

// Sparse times sparse, row by row. A short row is made by sorting its terms, and a long one is
// added up in a table with a slot for every column, as in Gustavson's method. A row that repeats
// the pattern of the one before takes over its count and its order.
#include "graph/sparse_product.h"

#include <algorithm>
#include <bit>

#include "kernel/schedules/schedules.h"
#include "kernel/schedules/sparse_product_queue.h"
#include "kernel/schedules/sparse_product_sort.h"

namespace ferrule::kernel {
namespace {

constexpr DType kColumn = TermQueue::kColumn;
/// A row that has at least one in this many columns is read off the table instead of sorted.
constexpr int64_t kCrowded = 6;
constexpr int64_t kLeastTerms = 1 << 12;
constexpr int64_t kTasksPerThread = 8;
constexpr int kCacheLine = 64;
constexpr int kUnrolled = 4;

const Expr& columnsOf(const Writer& writer) {
  return writer.kernel.anchor->as<prim::SparseProduct>()->columns;
}

FlatArray resultOf(Writer& writer, size_t position) {
  return FlatArray::of(writer, writer.kernel.stages[position].value);
}

Reg plus(Builder& code, Reg value, int64_t amount) { return code.add(value, code.integer(amount)); }

Reg accumulate(Builder& code, Reg sum, Reg term) {
  return code.apply(sum.type.dtype == DType::Bool ? ScalarOp::Or : ScalarOp::Add, {sum, term});
}

/// `memory` is a whole number of cache lines.
void clear(Builder& code, Reg memory, Reg bytes) {
  code.loop(code.integer(0), bytes, code.integer(kCacheLine), [&](Reg byte) {
    code.store(code.constant(0, {DType::U8, kCacheLine}), code.offset(memory, byte, 1));
  });
}

/// Runs the step on each row of this task, with the row's first left entry and the end of those.
/// Tasks get nearly equal numbers of left entries and rows together. Each may clear a table, so it
/// should have as many terms as that has slots.
void forEachRow(Writer& writer, const Regs& initial,
                const std::function<Regs(Reg row, Reg first, Reg end, const Regs&)>& step) {
  Builder& code = writer.code;
  const std::vector<Value>& operands = writer.kernel.anchor->operands;
  const Expr rows = operands[0]->size(0) - 1;
  const Expr& entries = operands[1]->size(0);
  const Expr terms = entries * ceilDiv(operands[3]->size(0), max(operands[2]->size(0) - 1, 1));
  const int64_t each = writer.choose("tasks per thread", {kTasksPerThread, 2, 4 * kTasksPerThread});
  const Expr tasks = clamp(floorDiv(terms, max(columnsOf(writer), kLeastTerms)), 1,
                           writer.environment.threads * each);
  const FlatArray positions = FlatArray::of(writer, operands[0]);
  const auto firstRow = [&](const Expr& task) {
    const Reg goal = writer.scalar(floorDiv((entries + rows) * task, tasks));
    return code.search(code.integer(0), writer.scalar(rows), [&](Reg row) {
      return code.apply(ScalarOp::LessEqual, {goal, code.add(positions.index(row), row)});
    });
  };
  const Expr task = writer.task(tasks);
  const Reg begin = firstRow(task);
  code.loop(begin, firstRow(task + 1), code.integer(1), initial, [&](Reg row, const Regs& state) {
    return step(row, positions.index(row), positions.index(plus(code, row, 1)), state);
  });
}

/// A slot of the table holds 1 more than the last row that touched it.
void countEntries(Writer& writer) {
  Builder& code = writer.code;
  const Reg zero = code.integer(0);
  TermQueue queue(writer, false, code.integer(TermQueue::kCapacity));
  const FlatArray stamps = FlatArray::inScratch(writer, columnsOf(writer), kColumn);
  const FlatArray counts = resultOf(writer, 0);
  clear(code, stamps.pointer(), writer.scalar(columnsOf(writer) * byteSize(kColumn)));
  code.when(code.equal(code.parameter(2), zero), [&] { counts.store(zero, zero); });
  // The state is the number of terms in the pattern, and the count that they gave.
  forEachRow(writer, {zero, zero}, [&](Reg row, Reg first, Reg end, const Regs& state) {
    const Reg stamp = code.cast(plus(code, row, 1), kColumn);
    const TermQueue::Visit visit = [&](Reg column, Reg, Reg count) {
      const Reg fresh = code.apply(ScalarOp::NotEqual, {stamps.load(column), stamp});
      stamps.store(column, stamp);
      return code.add(count, code.cast(fresh, DType::I64));
    };
    const auto locate = [&](Reg column) { return stamps.at(column); };
    const TermQueue::Filled filled = queue.fill(first, end);
    const auto countAnew = [&] {
      queue.remember(filled.terms);
      return Regs{filled.terms, queue.drain(filled.terms, zero, visit)};
    };
    const auto countShort = [&] {
      return code.choose(queue.repeats(filled.terms, state[0]), [&] { return state; }, countAnew);
    };
    const auto countLong = [&] {
      return Regs{code.integer(-1), queue.visitAll(first, end, visit, locate)};
    };
    Regs next = code.choose(code.less(filled.next, end), countLong, countShort);
    counts.store(plus(code, row, 1), next[1]);
    return next;
  });
}

/// Where a row of the result goes.
struct Destination {
  Reg first;
  Reg count;
};

/// Stores entry `i` of a row, or a vector of entries from there on.
void emit(Writer& writer, const Destination& row, Reg i, Reg column, Reg value) {
  const Reg place = writer.code.add(row.first, i);
  resultOf(writer, 0).store(place, value);
  if (writer.kernel.stages.size() > 1) resultOf(writer, 1).store(place, column);
}

/// Rows of any length. A slot of the table holds a sum and a mark, which are 0 between rows.
class TableRows {
 public:
  explicit TableRows(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        columns_(columnsOf(writer)),
        sum_{writer.kernel.anchor->dtype()},
        slotBytes_(int64_t{2} * std::max(byteSize(kColumn), byteSize(sum_.dtype))),
        table_(writer.scratch(columns_, slotBytes_)),
        found_(FlatArray::inScratch(writer, columns_ + sortPadding(writer.environment.target),
                                    kColumn)) {}

  void prepare() { clear(code_, table_, writer_.scalar(columns_ * slotBytes_)); }

  void write(TermQueue& queue, Reg first, Reg end, const Destination& row) {
    const auto add = [&](Reg column, Reg value, Reg count) {
      const Reg marked = isMarked(column);
      code_.store(accumulate(code_, code_.load(sum_, sumAt(column)), value), sumAt(column));
      code_.store(code_.constant(1, {DType::U8}), markAt(column));
      found_.store(count, column);
      return code_.sub(plus(code_, count, 1), marked);
    };
    queue.visitAll(first, end, add, [&](Reg column) { return sumAt(column); });
    const int64_t crowded = writer_.choose("crowded", {kCrowded, kCrowded / 3, kCrowded * 4});
    code_.when(
        code_.less(writer_.scalar(floorDiv(columns_, crowded)), row.count), [&] { readOff(); },
        [&] { sortKeys(writer_, found_.pointer(), row.count); });
    const Type slot{DType::I64, static_cast<int>(slotBytes_ / byteSize(DType::I64))};
    code_.loop(code_.integer(0), row.count, code_.integer(1), [&](Reg i) {
      const Reg column = found_.index(i);
      emit(writer_, row, i, column, code_.load(sum_, sumAt(column)));
      code_.store(code_.constant(0, slot), sumAt(column));
    });
  }

 private:
  Reg sumAt(Reg column) { return code_.offset(table_, column, slotBytes_); }
  Reg markAt(Reg column) { return code_.offset(sumAt(column), code_.integer(slotBytes_ / 2), 1); }
  Reg isMarked(Reg column) {
    return code_.cast(code_.load({DType::U8}, markAt(column)), DType::I64);
  }

  void readOff() {
    const Reg zero = code_.integer(0);
    const auto step = [&](Reg column, const Regs& count) {
      found_.store(count[0], column);
      return Regs{code_.add(count[0], isMarked(column))};
    };
    code_.loop(zero, writer_.scalar(columns_), code_.integer(1), {zero}, step);
  }

  Writer& writer_;
  Builder& code_;
  Expr columns_;
  Type sum_;
  int64_t slotBytes_;
  Reg table_;
  FlatArray found_;
};

/// Rows that the queue holds whole. A key is a term's column above its place in the queue.
class SortedRows {
 public:
  explicit SortedRows(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        lanes_(writer.nativeLanes(kColumn)),
        placeBits_(code_.min(
            code_.sub(code_.integer(32), bitWidth(code_, writer.scalar(max(columnsOf(writer), 1)))),
            code_.integer(std::countr_zero(uint64_t{TermQueue::kCapacity})))),
        keys_(array(sortPadding(writer.environment.target), kColumn)),
        slots_(array(kUnrolled, kColumn)),
        columns_(array(0, kColumn)),
        sums_(array(1, writer.kernel.anchor->dtype())) {}

  /// The most terms whose places fit in a key.
  Reg capacity() { return code_.apply(ScalarOp::ShiftLeft, {code_.integer(1), placeBits_}); }

  void write(TermQueue& queue, Reg terms, Reg patternTerms, const Destination& row) {
    const Reg distinct = code_.equal(terms, row.count);
    code_.when(queue.repeats(terms, patternTerms), {}, [&] {
      queue.remember(terms);
      sort(queue, terms);
      code_.when(distinct, {}, [&] { assignSlots(terms); });
    });
    const Reg offset = code_.add(queue.shift(), middleColumn());
    code_.when(
        distinct, [&] { writeDistinct(queue, offset, row); },
        [&] { writeSums(queue, terms, offset, row); });
  }

 private:
  FlatArray array(int64_t extra, DType dtype) {
    return FlatArray::inScratch(writer_, TermQueue::kCapacity + extra, dtype);
  }

  Reg narrow(Reg value) { return code_.cast(value, kColumn); }
  /// Keys are signed, so they count columns from here.
  Reg middleColumn() {
    return narrow(code_.apply(ScalarOp::ShiftRight, {code_.integer(int64_t{1} << 31), placeBits_}));
  }
  Reg columnIn(Reg key) { return code_.apply(ScalarOp::ShiftRight, {key, narrow(placeBits_)}); }
  Reg placeIn(Reg key) {
    const Reg mask = narrow(plus(code_, capacity(), -1));
    return code_.cast(code_.apply(ScalarOp::And, {key, mask}), DType::I64);
  }

  void sort(const TermQueue& queue, Reg terms) {
    code_.loop(code_.integer(0), terms, code_.integer(lanes_), [&](Reg i) {
      const Reg column = code_.sub(queue.columns().load(i, lanes_), middleColumn());
      const Reg place = code_.add(code_.iota(column.type), narrow(i));
      keys_.store(i,
                  code_.add(code_.apply(ScalarOp::ShiftLeft, {column, narrow(placeBits_)}), place));
    });
    sortKeys(writer_, keys_.pointer(), terms);
  }

  /// Lists the distinct columns, and for each term which of them it adds to.
  void assignSlots(Reg terms) {
    const Reg zero = code_.integer(0);
    const auto step = [&](Reg i, const Regs& last) {
      const Reg key = keys_.load(i);
      const Reg fresh = code_.apply(ScalarOp::NotEqual, {columnIn(key), last[1]});
      const Reg slot = code_.add(last[0], code_.cast(fresh, DType::I64));
      columns_.store(slot, columnIn(key));
      slots_.store(placeIn(key), slot);
      return Regs{slot, columnIn(key)};
    };
    code_.loop(zero, terms, code_.integer(1), {zero, columnIn(keys_.load(zero))}, step);
    // What an unrolled loop reads past the last term goes to a sum that nothing reads.
    slots_.store(terms, code_.constant(TermQueue::kCapacity, {kColumn, kUnrolled}));
  }

  /// The last vector overlaps the one before it, since the next row may belong to another task.
  void coverRow(Reg count, const std::function<void(Reg i, int lanes)>& body) {
    const Reg last = plus(code_, count, -lanes_);
    const auto cover = [&](int lanes) {
      code_.loop(code_.integer(0), count, code_.integer(lanes),
                 [&](Reg i) { body(lanes == 1 ? i : code_.min(i, last), lanes); });
    };
    code_.when(code_.less(last, code_.integer(0)), [&] { cover(1); }, [&] { cover(lanes_); });
  }

  void writeDistinct(const TermQueue& queue, Reg offset, const Destination& row) {
    coverRow(row.count, [&](Reg i, int lanes) {
      Regs values;
      for (int lane = 0; lane < lanes; ++lane) {
        values.push_back(queue.values().load(placeIn(keys_.load(plus(code_, i, lane)))));
      }
      emit(writer_, row, i, code_.add(columnIn(keys_.load(i, lanes)), offset), code_.pack(values));
    });
  }

  void writeSums(const TermQueue& queue, Reg terms, Reg offset, const Destination& row) {
    const Reg bytes = code_.integer(byteSize(writer_.kernel.anchor->dtype()));
    clear(code_, sums_.pointer(), code_.mul(row.count, bytes));
    code_.loop(code_.integer(0), terms, code_.integer(kUnrolled), [&](Reg first) {
      for (int step = 0; step < kUnrolled; ++step) {
        const Reg i = plus(code_, first, step);
        const Reg slot = slots_.index(i);
        sums_.store(slot, accumulate(code_, sums_.load(slot), queue.values().load(i)));
      }
    });
    coverRow(row.count, [&](Reg i, int lanes) {
      emit(writer_, row, i, code_.add(columns_.load(i, lanes), offset), sums_.load(i, lanes));
    });
  }

  Writer& writer_;
  Builder& code_;
  int lanes_;
  Reg placeBits_;
  FlatArray keys_;
  FlatArray slots_;
  FlatArray columns_;
  FlatArray sums_;
};

void fillEntries(Writer& writer) {
  Builder& code = writer.code;
  SortedRows sorted(writer);
  TermQueue queue(writer, true, sorted.capacity());
  TableRows table(writer);
  const FlatArray positions = FlatArray::of(writer, writer.kernel.anchor->operands[6]);
  // The state is the number of terms in the pattern, and whether the table is ready.
  const Regs initial = {code.integer(0), code.constant(0, {DType::Bool})};
  forEachRow(writer, initial, [&](Reg number, Reg first, Reg end, const Regs& state) {
    const Reg start = positions.index(number);
    const Destination row{start, code.sub(positions.index(plus(code, number, 1)), start)};
    const auto write = [&] {
      const TermQueue::Filled filled = queue.fill(first, end);
      const auto writeLong = [&] {
        code.when(state[1], {}, [&] { table.prepare(); });
        table.write(queue, first, end, row);
        return Regs{state[0], code.constant(1, {DType::Bool})};
      };
      const auto writeShort = [&] {
        sorted.write(queue, filled.terms, state[0], row);
        return Regs{filled.terms, state[1]};
      };
      return code.choose(code.less(filled.next, end), writeLong, writeShort);
    };
    return code.choose(code.less(code.integer(0), row.count), write, [&] { return state; });
  });
}

}  // namespace

void scheduleSparseProduct(Writer& writer) {
  const prim::ProductPhase phase = writer.kernel.anchor->as<prim::SparseProduct>()->phase;
  phase == prim::ProductPhase::Count ? countEntries(writer) : fillEntries(writer);
}

}  // namespace ferrule::kernel

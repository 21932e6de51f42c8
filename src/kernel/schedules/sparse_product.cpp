// Sparse times sparse, by Gustavson's method: each row of the result is added up in a table with a
// slot for every column. The first phase only counts the slots that a row touches.
#include "graph/sparse_product.h"

#include <algorithm>

#include "kernel/schedules/schedules.h"
#include "kernel/schedules/sparse_product_sort.h"

namespace ferrule::kernel {
namespace {

constexpr DType kColumn = DType::I32;
/// This many entries of a right row are copied to the queue at once, whatever its length.
constexpr int kHead = 16;
/// The queue is emptied after this many left entries.
constexpr int64_t kBatch = 64;
/// In left entries, how far ahead right rows are prefetched. Their positions go twice as far.
constexpr int64_t kLookAhead = 8;
/// A row that has at least one in this many columns is read off the table instead of sorted.
constexpr int64_t kCrowded = 6;
constexpr int64_t kLeastProducts = 1 << 12;
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kCacheLine = 64;

/// Contiguous elements.
struct Array {
  Reg pointer;
  DType dtype = kColumn;
};

class ProductWriter {
 public:
  explicit ProductWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(*writer.kernel.anchor),
        columns_(node_.as<prim::SparseProduct>()->columns),
        fills_(node_.as<prim::SparseProduct>()->phase == prim::ProductPhase::Fill),
        rows_(node_.operands[0]->size(0) - 1),
        leftEntries_(node_.operands[1]->size(0)),
        rightEntries_(node_.operands[3]->size(0)),
        zero_(code_.integer(0)),
        one_(code_.integer(1)),
        left_{operand(0), operand(1), fills_ ? operand(4) : Array{}},
        right_{operand(2), operand(3), fills_ ? operand(5) : Array{}},
        queue_{scratch(kBatch * kHead, kColumn)},
        queuedValues_(fills_ ? scratch(kBatch * kHead, node_.dtype()) : Array{}),
        markBytes_(fills_ ? std::max(byteSize(kColumn), byteSize(node_.dtype())) : 0),
        slotBytes_(fills_ ? 2 * markBytes_ : byteSize(kColumn)),
        table_(writer.scratch(columns_, slotBytes_)) {}

  void write() {
    const Expr tasks = taskCount();
    const Expr task = writer_.task(tasks);
    const Reg first = firstRow(task, tasks);
    const Reg end = firstRow(task + 1, tasks);
    code_.when(code_.less(first, end), [&] { clearTable(); });
    if (fills_) {
      const Array found = scratch(columns_ + sortPadding(writer_.environment.target), kColumn);
      code_.loop(first, end, one_, [&](Reg row) { fillRow(row, found); });
    } else {
      code_.when(code_.equal(writer_.scalar(task), zero_), [&] { store(result(0), zero_, zero_); });
      code_.loop(first, end, one_, [&](Reg row) { countRow(row); });
    }
  }

 private:
  struct Matrix {
    Array positions;
    Array coordinates;
    Array values;
  };
  /// Takes the column and, if there are values, the value of one product. Returns the new count.
  using Visit = std::function<Reg(Reg column, Reg value, Reg count)>;

  Array scratch(const Expr& elements, DType dtype) {
    return {writer_.scratch(elements, byteSize(dtype)), dtype};
  }

  Array operand(size_t position) {
    const Value value = node_.operands[position];
    // An array that is known to be empty has no storage, and is never read.
    if (!writer_.plan.isStored(value)) return scratch(0, value->dtype());
    return {writer_.address(writer_.plan.storageOf(value), {0}), value->dtype()};
  }

  Array result(size_t position) {
    const Stage& stage = writer_.kernel.stages[position];
    return {writer_.address(stage.destination, {0}), stage.value->dtype()};
  }

  Reg at(const Array& array, Reg i) {
    return code_.offset(array.pointer, i, byteSize(array.dtype));
  }
  Reg load(const Array& array, Reg i, int lanes = 1) {
    return code_.load({array.dtype, lanes}, at(array, i));
  }
  Reg index(const Array& array, Reg i) { return code_.cast(load(array, i), DType::I64); }
  void store(const Array& array, Reg i, Reg value) {
    code_.store(code_.cast(value, array.dtype), at(array, i));
  }
  Reg plus(Reg value, int64_t amount) { return code_.add(value, code_.integer(amount)); }

  Reg sumAt(Reg column) { return code_.offset(table_, column, slotBytes_); }
  Reg markAt(Reg column) { return code_.offset(sumAt(column), code_.integer(markBytes_), 1); }

  /// Each task clears a table, so it should have at least as many products as that has slots.
  Expr taskCount() const {
    const Expr products = leftEntries_ * ceilDiv(rightEntries_, depth());
    return clamp(floorDiv(products, max(columns_, kLeastProducts)), 1,
                 writer_.environment.threads * kTasksPerThread);
  }

  Expr depth() const { return max(node_.operands[2]->size(0) - 1, 1); }

  /// Tasks get nearly equal numbers of left entries and rows together.
  Reg firstRow(const Expr& task, const Expr& tasks) {
    const Reg goal = writer_.scalar(floorDiv((leftEntries_ + rows_) * task, tasks));
    return code_.search(zero_, writer_.scalar(rows_), [&](Reg row) {
      return code_.apply(ScalarOp::LessEqual, {goal, code_.add(index(left_.positions, row), row)});
    });
  }

  void clearTable() {
    code_.loop(
        zero_, writer_.scalar(columns_ * slotBytes_), code_.integer(kCacheLine), [&](Reg byte) {
          code_.store(code_.constant(0, {DType::U8, kCacheLine}), code_.offset(table_, byte, 1));
        });
  }

  void prefetchAfter(Reg entry) {
    const Reg last = writer_.scalar(leftEntries_ - 1);
    const auto ahead = [&](int64_t distance) {
      return index(left_.coordinates, code_.min(plus(entry, distance), last));
    };
    code_.prefetch(at(right_.positions, ahead(2 * kLookAhead)), 1);
    const Reg first = index(right_.positions, ahead(kLookAhead));
    for (const Array& array : {right_.coordinates, right_.values}) {
      if (!array.pointer) continue;
      for (const int64_t step : {0, kHead - 1}) code_.prefetch(at(array, plus(first, step)), 1);
    }
  }

  /// The products of a left value with the right ones from `entry` on, if there are values.
  Reg times(Reg factor, Reg entry, int lanes) {
    if (!fills_) return {};
    const ScalarOp op = node_.dtype() == DType::Bool ? ScalarOp::And : ScalarOp::Mul;
    return code_.apply(op, {factor, load(right_.values, entry, lanes)});
  }

  /// Queues the first products of a left entry, and visits the rest. `state` is the length of the
  /// queue and the count.
  Regs expand(Reg entry, const Regs& state, const Visit& visit) {
    prefetchAfter(entry);
    const Reg row = index(left_.coordinates, entry);
    const Reg factor = fills_ ? load(left_.values, entry) : Reg{};
    const Reg first = index(right_.positions, row);
    const Reg end = index(right_.positions, plus(row, 1));
    const auto enqueue = [&] {
      store(queue_, state[0], load(right_.coordinates, first, kHead));
      if (fills_) store(queuedValues_, state[0], times(factor, first, kHead));
      return Regs{code_.min(end, plus(first, kHead))};
    };
    const Reg rest = code_.choose(code_.less(first, writer_.scalar(rightEntries_ - kHead)), enqueue,
                                  [&] { return Regs{first}; })[0];
    const Regs count = code_.loop(rest, end, one_, {state[1]}, [&](Reg i, const Regs& carried) {
      return Regs{visit(index(right_.coordinates, i), times(factor, i, 1), carried[0])};
    });
    return {code_.add(state[0], code_.sub(rest, first)), count[0]};
  }

  /// Visits the products of a row and returns the count. They pass through a queue, since a loop
  /// over each short right row would end in a mispredicted branch.
  Reg visitProducts(Reg row, const Visit& visit) {
    const Reg end = index(left_.positions, plus(row, 1));
    const auto batch = [&](Reg first, const Regs& count) {
      const Regs state =
          code_.loop(first, code_.min(plus(first, kBatch), end), one_, {zero_, count[0]},
                     [&](Reg entry, const Regs& carried) { return expand(entry, carried, visit); });
      return code_.loop(zero_, state[0], one_, {state[1]}, [&](Reg i, const Regs& carried) {
        return Regs{visit(index(queue_, i), fills_ ? load(queuedValues_, i) : Reg{}, carried[0])};
      });
    };
    return code_.loop(index(left_.positions, row), end, code_.integer(kBatch), {zero_}, batch)[0];
  }

  /// A slot holds 1 more than the last row that touched it.
  void countRow(Reg row) {
    const Reg stamp = code_.cast(plus(row, 1), kColumn);
    const Reg total = visitProducts(row, [&](Reg column, Reg, Reg count) {
      const Reg fresh =
          code_.apply(ScalarOp::NotEqual, {code_.load({kColumn}, markAt(column)), stamp});
      code_.store(stamp, markAt(column));
      return code_.add(count, code_.cast(fresh, DType::I64));
    });
    store(result(0), plus(row, 1), total);
  }

  Reg isMarked(Reg column) {
    return code_.cast(code_.load({DType::U8}, markAt(column)), DType::I64);
  }

  /// A slot holds a sum and a mark. Both are 0 between rows.
  void fillRow(Reg row, const Array& found) {
    const Type type{node_.dtype()};
    const Reg total = visitProducts(row, [&](Reg column, Reg value, Reg count) {
      const ScalarOp op = type.dtype == DType::Bool ? ScalarOp::Or : ScalarOp::Add;
      const Reg marked = isMarked(column);
      code_.store(code_.apply(op, {code_.load(type, sumAt(column)), value}), sumAt(column));
      code_.store(code_.constant(1, {DType::U8}), markAt(column));
      store(found, count, column);
      return code_.sub(plus(count, 1), marked);
    });
    putInOrder(found, total);
    const Reg first = index(operand(6), row);
    code_.loop(zero_, total, one_, [&](Reg i) {
      const Reg column = index(found, i);
      store(result(0), code_.add(first, i), code_.load(type, sumAt(column)));
      if (writer_.kernel.stages.size() > 1) store(result(1), code_.add(first, i), column);
      code_.store(code_.constant(0, {DType::I64, slotBytes_ / byteSize(DType::I64)}),
                  sumAt(column));
    });
  }

  void putInOrder(const Array& found, Reg total) {
    const auto readOff = [&] {
      code_.loop(zero_, writer_.scalar(columns_), one_, {zero_},
                 [&](Reg column, const Regs& count) {
                   store(found, count[0], column);
                   return Regs{code_.add(count[0], isMarked(column))};
                 });
    };
    code_.when(code_.less(one_, total), [&] {
      code_.when(code_.less(writer_.scalar(floorDiv(columns_, kCrowded)), total), readOff,
                 [&] { sortKeys(writer_, found.pointer, total); });
    });
  }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  Expr columns_;
  bool fills_;
  Expr rows_;
  Expr leftEntries_;
  Expr rightEntries_;
  Reg zero_;
  Reg one_;
  Matrix left_;
  Matrix right_;
  Array queue_;
  Array queuedValues_;
  int markBytes_;  ///< where the mark lies in a slot
  int slotBytes_;
  Reg table_;
};

}  // namespace

void scheduleSparseProduct(Writer& writer) { ProductWriter(writer).write(); }

}  // namespace ferrule::kernel

#include "kernel/schedules/entry_batches.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/malformed.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_folds.h"

namespace ferrule::kernel {
namespace {

using enum ScalarOp;

/// The arrays of a typical batch fit in the level 1 cache together.
constexpr double kBatchEntries = 1024;

Reg both(Builder& code, Reg a, Reg b) { return code.apply(And, {a, b}); }

/// Whether `margin` is negative nowhere in the range. It gives vectors of the dtype.
Reg neverNegative(Writer& writer, Range range, DType dtype,
                  const std::function<Reg(Reg first, int count)>& margin) {
  Builder& code = writer.code;
  const Reg bits = orOfRuns(writer, range, dtype, 2 * panelLanes(dtype), margin);
  return code.apply(LessEqual, {code.constant(0, {dtype}), bits});
}

Reg positionsRise(Writer& writer, const CompressedRows& matrix, const Batch& batch) {
  Builder& code = writer.code;
  const auto margin = [&](Reg row, int count) {
    const Reg begin = readRun(writer, matrix.positions, row, count);
    const Reg end = readRun(writer, matrix.positions, code.add(row, code.integer(1)), count);
    // The difference wraps only if one of the two is negative.
    return code.apply(Or, {code.apply(Or, {begin, end}), code.sub(end, begin)});
  };
  return both(code, neverNegative(writer, batch.rows, matrix.positions->dtype(), margin),
              code.apply(LessEqual, {batch.entries.end, writer.scalar(matrix.entries)}));
}

Reg coordinatesFit(Writer& writer, const CompressedRows& matrix, Range entries) {
  Builder& code = writer.code;
  const DType dtype = matrix.coordinates->dtype();
  Reg last = writer.scalar(matrix.columns - 1);
  if (dtype == DType::I32) {
    last = code.cast(code.min(last, code.integer(std::numeric_limits<int32_t>::max())), dtype);
  }
  return neverNegative(writer, entries, dtype, [&](Reg entry, int count) {
    const Reg column = readRun(writer, matrix.coordinates, entry, count);
    return code.apply(Or, {column, code.sub(last, column)});
  });
}

/// Runs `then`, which says whether all is still well, or else fails the call.
Reg provided(Writer& writer, Reg condition, const std::string& message,
             const std::function<Reg()>& then) {
  const auto fail = [&] {
    const Reg no = writer.code.constant(0, {DType::Bool});
    writer.require(no, message);
    return Regs{no};
  };
  return writer.code.choose(condition, [&] { return Regs{then()}; }, fail).front();
}

}  // namespace

double CompressedRows::meanLength() const {
  return static_cast<double>(std::max<int64_t>(entries.hint(), 1)) /
         static_cast<double>(std::max<int64_t>(rows().hint(), 1));
}

int64_t CompressedRows::batchRows() const {
  constexpr int64_t kUnit = 32;
  return std::lround(std::clamp(kBatchEntries / kUnit / meanLength(), 1.0, 8.0)) * kUnit;
}

void forEachBatch(Writer& writer, const CompressedRows& matrix, const Expr& workPerEntry,
                  const std::function<void(const Batch&)>& body) {
  Builder& code = writer.code;
  const auto position = [&](Reg row) { return indexAt(writer, matrix.positions, row); };
  const Range share = shareRows(writer, matrix.positions, matrix.entries, workPerEntry);
  const Reg spans =
      both(code, code.equal(position(code.integer(0)), code.integer(0)),
           code.equal(position(writer.scalar(matrix.rows())), writer.scalar(matrix.entries)));
  writer.require(spans, badPositions(matrix.name));

  const Reg size = code.integer(matrix.batchRows());
  code.loop(share.begin, share.end, size, {spans}, [&](Reg first, const Regs& well) {
    const Reg last = code.min(code.add(first, size), share.end);
    const Batch batch{{first, last}, {position(first), position(last)}};
    const auto run = [&] {
      body(batch);
      return well[0];
    };
    const auto checkCoordinates = [&] {
      if (matrix.coordinates == nullptr) return run();
      const Reg fit = coordinatesFit(writer, matrix, batch.entries);
      return provided(writer, fit, badCoordinate(matrix.name), run);
    };
    const auto checkPositions = [&] {
      const Reg rise = positionsRise(writer, matrix, batch);
      return Regs{provided(writer, rise, badPositions(matrix.name), checkCoordinates)};
    };
    return code.choose(well[0], checkPositions, [&] { return well; });
  });
}

Regs forEachRow(Writer& writer, const CompressedRows& matrix, const Batch& batch,
                const Regs& initial, const std::function<Regs(Reg, Range, const Regs&)>& step) {
  Builder& code = writer.code;
  const Reg one = code.integer(1);
  Regs state = initial;
  state.push_back(batch.entries.begin);
  state = code.loop(batch.rows.begin, batch.rows.end, one, state, [&](Reg row, const Regs& now) {
    const Range entries{now.back(), indexAt(writer, matrix.positions, code.add(row, one))};
    Regs next = step(row, entries, {now.begin(), now.end() - 1});
    next.push_back(entries.end);
    return next;
  });
  state.pop_back();
  return state;
}

Regs inRuns(Builder& code, Range range, int count, const Regs& initial,
            const std::function<Regs(Reg first, int count, const Regs&)>& step) {
  const Reg last = code.sub(range.end, code.integer(count));
  const auto singly = [&] {
    return code.loop(range.begin, range.end, code.integer(1), initial,
                     [&](Reg i, const Regs& now) { return step(i, 1, now); });
  };
  return code.choose(code.less(last, range.begin), singly, [&] {
    return code.loop(range.begin, range.end, code.integer(count), initial,
                     [&](Reg i, const Regs& now) { return step(code.min(i, last), count, now); });
  });
}

Reg orOfRuns(Writer& writer, Range range, DType dtype, int count,
             const std::function<Reg(Reg first, int count)>& bits) {
  Builder& code = writer.code;
  const Reg none = code.constant(0, {dtype, partialLanes(writer, dtype)});
  const auto step = [&](Reg first, int length, const Regs& gathered) {
    return Regs{
        code.apply(Or, {gathered[0], foldTo(code, Or, bits(first, length), none.type.lanes)})};
  };
  return code.reduce(Or, inRuns(code, range, count, {none}, step).front());
}

Reg readRun(Writer& writer, Value value, Reg first, int count) {
  Reg run;
  writer.onVector(writer.bind(first, value->size(0)), value->size(0), count, [&](const Expr& i) {
    std::vector<Expr> index(value->rank(), 0);
    index[0] = i;
    run = Elements(writer).get(value, index);
  });
  return writer.code.splat(run, count);
}

}  // namespace ferrule::kernel

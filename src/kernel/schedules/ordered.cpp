// Kernels whose elements have to be visited in order: scatters, scans and sorts.
#include "graph/analysis.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/radix_sort.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kCostPerElement = 4;

/// Calls the body, perhaps on several threads, with the index of each row along the last axis.
void forEachRow(Writer& writer, const Shape& sizes, bool parallel,
                const std::function<void(std::vector<Expr>)>& body) {
  const Shape outer(sizes.begin(), sizes.end() - (sizes.empty() ? 0 : 1));
  const Expr work = parallel ? product(sizes) * kCostPerElement : 0;
  writer.parallel(product(outer), work, [&](const Expr& row) { body(unflatten(row, outer)); });
}

/// Whether the updates of one row go to different places, whatever the data.
bool rowHasNoRepeats(Value scatter) {
  const int last = scatter->operands[1]->rank() - 1;
  for (int axis = 0; axis < scatter->rank(); ++axis) {
    const std::optional<Expr> index = asIndex(scatter->operands[axis + 2]);
    if (index && index->stride(last) == Expr(1)) return true;
  }
  return false;
}

Reg slot(Builder& code, Reg positions, Reg i) {
  return code.offset(positions, i, byteSize(DType::I64));
}

/// Merges each two neighbouring runs of `width` positions, which are in the order of their keys.
void mergeRuns(Builder& code, const Node& sort, Reg keys, Reg from, Reg to, Reg length, Reg width) {
  const DType dtype = sort.operands[0]->dtype();
  const Reg one = code.integer(1);
  const auto key = [&](Reg position) {
    return code.load({dtype}, code.offset(keys, position, byteSize(dtype)));
  };
  code.loop(code.integer(0), length, code.add(width, width), [&](Reg begin) {
    const Reg middle = code.min(code.add(begin, width), length);
    const Reg end = code.min(code.add(middle, width), length);
    code.loop(begin, end, one, {begin, middle}, [&](Reg out, const Regs& next) {
      const Reg left =
          code.load(Type{}, slot(code, from, code.min(next[0], code.sub(middle, one))));
      const Reg right = code.load(Type{}, slot(code, from, code.min(next[1], code.sub(end, one))));
      const Reg ahead = precedes(code, key(right), key(left), sort.as<prim::Sort>()->descending);
      const Reg wins = code.apply(ScalarOp::Or, {code.equal(next[0], middle), ahead});
      const Reg takesRight = code.apply(ScalarOp::And, {code.less(next[1], end), wins});
      code.store(code.select(takesRight, right, left), slot(code, to, out));
      const Reg step = code.cast(takesRight, DType::I64);
      return Regs{code.add(next[0], code.sub(one, step)), code.add(next[1], step)};
    });
  });
}

}  // namespace

Reg precedes(Builder& code, Reg a, Reg b, bool descending) {
  if (descending) std::swap(a, b);
  const Reg onlyBIsNan =
      code.apply(ScalarOp::And, {code.equal(a, a), code.apply(ScalarOp::NotEqual, {b, b})});
  return code.apply(ScalarOp::Or, {code.less(a, b), onlyBIsNan});
}

void scheduleSort(Writer& writer) {
  constexpr int64_t kMostRounds = 62;
  const Value sort = writer.kernel.anchor;
  const DType dtype = sort->operands[0]->dtype();
  const Expr& length = sort->size(-1);
  Builder& code = writer.code;
  const Reg keys = writer.scratch(length, byteSize(dtype));
  const Regs start = {writer.scratch(length, byteSize(DType::I64)),
                      writer.scratch(length, byteSize(DType::I64))};
  forEachRow(writer, sort->sizes(), true, [&](const std::vector<Expr>& row) {
    const auto at = [&](const Expr& position) {
      std::vector<Expr> index = row;
      index.push_back(position);
      return index;
    };
    writer.loop(Span::whole(length), [&](const Expr& i) {
      code.store(Elements(writer).get(sort->operands[0], at(i)), writer.advance(keys, i, dtype));
      code.store(writer.scalar(i), slot(code, start[0], writer.scalar(i)));
    });
    const auto round = [&](const Expr& number, const Regs& lists) {
      const Reg width = code.apply(ScalarOp::ShiftLeft, {code.integer(1), writer.scalar(number)});
      const auto merge = [&] {
        mergeRuns(code, *sort, keys, lists[0], lists[1], writer.scalar(length), width);
        return Regs{lists[1], lists[0]};
      };
      return code.choose(code.less(width, writer.scalar(length)), merge, [&] { return lists; });
    };
    const auto byMerging = [&] {
      return Regs{writer.loop(Span::whole(kMostRounds), start, round)[0]};
    };
    const auto byDigits = [&] {
      const bool descending = sort->as<prim::Sort>()->descending;
      return Regs{radixSort(writer, keys, dtype, descending, start, writer.scalar(length))};
    };
    const Reg isShort = code.less(writer.scalar(length), code.integer(kLeastRadixSort));
    const Reg sorted =
        (isFloat(dtype) ? byMerging() : code.choose(isShort, byMerging, byDigits))[0];
    writer.loop(Span::whole(length), [&](const Expr& i) {
      Elements(writer).finishAnchor(at(i), code.load(Type{}, slot(code, sorted, writer.scalar(i))));
    });
  });
}

void scheduleScatter(Writer& writer) {
  const Value scatter = writer.kernel.anchor;
  const prim::Scatter& how = *scatter->as<prim::Scatter>();
  const Stage& stage = writer.kernel.stages.front();
  const Shape& sizes = stage.value->sizes();
  const Expr length = sizes.empty() ? 1 : sizes.back();
  const int lanes = how.unique || rowHasNoRepeats(scatter) ? chooseLanes(writer, length, 1) : 1;
  forEachRow(writer, sizes, how.unique, [&](const std::vector<Expr>& row) {
    writer.vectorLoop(Span::whole(length), lanes, [&](const Expr& position) {
      std::vector<Expr> index = row;
      if (!sizes.empty()) index.push_back(position);
      Elements elements(writer);
      Reg value = elements.get(stage.value, index);
      const std::vector<Expr> target = elements.indirectIndex(scatter, index);
      if (how.combine) {
        value = writer.code.apply(*how.combine, {writer.load(stage.destination, target), value});
      }
      writer.store(stage.destination, target, value);
    });
  });
}

void scheduleScan(Writer& writer) {
  const Value scan = writer.kernel.anchor;
  const ScalarOp op = scan->as<prim::Scan>()->op;
  Builder& code = writer.code;
  // Eager carries a running F32 sum or product in F64.
  const DType wide = isFloat(scan->dtype()) ? DType::F64 : scan->dtype();
  forEachRow(writer, scan->sizes(), true, [&](const std::vector<Expr>& row) {
    const Reg start = code.constant(identity(op, wide), {wide});
    writer.loop(Span::whole(scan->size(-1)), {start}, [&](const Expr& position, const Regs& total) {
      std::vector<Expr> index = row;
      index.push_back(position);
      Elements elements(writer);
      const Reg next =
          code.apply(op, {total[0], code.cast(elements.get(scan->operands[0], index), wide)});
      elements.finishAnchor(index, code.cast(next, scan->dtype()));
      return Regs{next};
    });
  });
}

}  // namespace ferrule::kernel

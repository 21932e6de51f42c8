#include "graph/sparse_product.h"

#include <limits>

#include "graph/malformed.h"

namespace ferrule {
namespace {

constexpr int64_t kLargestI32 = std::numeric_limits<int32_t>::max();

Value contiguous(GraphBuilder& builder, Value array) {
  return builder.add(prim::Copy{.rowsOnly = true}, {array}, array->type);
}

Value element(GraphBuilder& builder, Value array, const Expr& position) {
  return builder.cast(builder.view(array, {}, {position}), DType::I64);
}

Value atMost(GraphBuilder& builder, Value value, const Expr& limit) {
  return builder.map(ScalarOp::LessEqual, {value, builder.index(limit, {})});
}

Value positionsAreValid(GraphBuilder& builder, const CompressedRows& matrix) {
  const Value positions = matrix.positions;
  const Expr rows = positions->size(0) - 1;
  const auto holds = [&](const Expr& row, const Expr& value) {
    return builder.map(ScalarOp::Equal,
                       {element(builder, positions, row), builder.index(value, {})});
  };
  const Value rises = builder.map(ScalarOp::LessEqual, {builder.slice(positions, 0, 0, rows),
                                                        builder.slice(positions, 0, 1, rows)});
  const Value ends =
      builder.map(ScalarOp::And, {holds(0, 0), holds(rows, matrix.coordinates->size(0))});
  return builder.map(ScalarOp::And, {ends, builder.reduce(ScalarOp::Min, rises, {0})});
}

Value coordinatesAreValid(GraphBuilder& builder, Value coordinates, const Expr& columns) {
  // A negative coordinate counts as the largest of all, so one maximum finds both faults.
  const DType dtype = coordinates->dtype();
  const Shape& sizes = coordinates->sizes();
  const Value negative =
      builder.map(ScalarOp::Less, {coordinates, builder.constant(0, dtype, sizes)});
  const Value largest = builder.constant(identity(ScalarOp::Min, dtype), dtype, sizes);
  const Value worst = builder.reduce(
      ScalarOp::Max, builder.map(ScalarOp::Select, {negative, largest, coordinates}), {0});
  return atMost(builder, builder.cast(worst, DType::I64), min(columns, kLargestI32) - 1);
}

/// `token`, which cannot be used unless the matrix is well formed.
Value checked(GraphBuilder& builder, Value token, const CompressedRows& matrix,
              const Expr& columns) {
  token = builder.check(token, positionsAreValid(builder, matrix), badPositions(matrix.name));
  return builder.check(token, coordinatesAreValid(builder, matrix.coordinates, columns),
                       badCoordinate(matrix.name));
}

}  // namespace

CompressedRows multiplyRows(GraphBuilder& builder, const CompressedRows& left,
                            const CompressedRows& right, const Expr& columns, DType indexType,
                            const std::function<Expr(Value)>& measure) {
  const std::string name = "the product of " + left.name + " and " + right.name;
  const Expr rows = left.positions->size(0) - 1;
  const Expr depth = right.positions->size(0) - 1;
  Value token = builder.constant(0, DType::I64, {});
  if (const Expr longest = max(rows, max(depth, columns));
      !provablyLessEqual(longest, kLargestI32)) {
    token = builder.check(token, atMost(builder, builder.index(longest, {}), kLargestI32),
                          name + " has an operand of 2^31 rows or columns, or more; split it");
  }
  token = checked(builder, checked(builder, token, left, depth), right, columns);

  const auto phase = [&](prim::ProductPhase which, const std::vector<Value>& more,
                         TensorType type) {
    std::vector<Value> operands = {
        contiguous(builder, left.positions), contiguous(builder, left.coordinates),
        contiguous(builder, right.positions), contiguous(builder, right.coordinates)};
    operands.insert(operands.end(), more.begin(), more.end());
    return builder.add(prim::SparseProduct{which, columns, left.name, right.name},
                       std::move(operands), std::move(type));
  };
  const Value counts =
      phase(prim::ProductPhase::Count, {builder.copy(token)}, {DType::I64, {rows + 1}});
  const Value positions = builder.scan(ScalarOp::Add, counts, 0);
  Value total = element(builder, positions, rows);
  if (indexType == DType::I32) {
    total = builder.check(total, atMost(builder, total, kLargestI32),
                          name + " has too many entries for int32 indices; use int64 indices");
  }
  const Expr entries = measure(total);
  const Value values = phase(prim::ProductPhase::Fill,
                             {contiguous(builder, left.values), contiguous(builder, right.values),
                              contiguous(builder, positions)},
                             {left.values->dtype(), {entries}});
  const Value coordinates = builder.add(prim::Byproduct{}, {values}, {indexType, {entries}});
  return {builder.cast(positions, indexType), coordinates, values, name};
}

}  // namespace ferrule

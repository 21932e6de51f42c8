#include "graph/coiteration.h"

#include <algorithm>

#include "support/error.h"

namespace ferrule {
namespace {

/// Finding the ends of a piece takes some hundreds of steps.
constexpr int64_t kLeastPiece = 1 << 14;
/// In a product, each entry of the outer loops meets many others.
constexpr int64_t kLeastPieceOfProduct = 1 << 11;
constexpr int64_t kMostPieces = 256;

void verifyTensor(const Walked& tensor, const Shape& extents, bool unites) {
  const std::vector<Layout::Level>& levels = tensor.layout.levels;
  const int dense = leadingDenseLevels(tensor.layout);
  FERRULE_CHECK(!tensor.coordinates.empty() && dense + tensor.coordinates.size() == levels.size(),
                "one array of coordinates for each sparse level of ", tensor.layout);
  FERRULE_CHECK(!unites || levels.size() == extents.size(), "a union over different loops");
  Expr rows = 1;
  for (int i = 0; i < std::ssize(levels); ++i) {
    const auto [format, loop, block] = levels[i];
    const bool rises = loop > (i == 0 ? -1 : levels[i - 1].axis) && loop < std::ssize(extents);
    FERRULE_CHECK(rises && block == 1 && (format == Layout::Format::Singleton) == (i > dense),
                  "cannot walk ", tensor.layout);
    if (i < dense) rows = rows * extents[loop];
  }
  const auto verifyArray = [](Value array, const Expr& length) {
    const bool isIndex = array->dtype() == DType::I32 || array->dtype() == DType::I64;
    FERRULE_CHECK(isIndex && array->rank() == 1 && mayEqual(array->size(0), length),
                  "a walk needs ", length, " indices, not ", array->type);
  };
  verifyArray(tensor.positions, rows + 1);
  for (const Value array : tensor.coordinates) verifyArray(array, tensor.coordinates[0]->size(0));
}

Value row(GraphBuilder& builder, Value table, int64_t number) {
  return builder.view(table, {table->size(1)}, {number, Expr::variable(0, table->size(1))});
}

/// Only the coordinates of the dense levels are not in the arrays already.
Visits visitEntries(GraphBuilder& builder, const Walked& tensor, const Shape& extents) {
  const Expr count = tensor.coordinates[0]->size(0);
  Visits visits{count, {}, {builder.index(Expr::variable(0, count), {count})}};
  if (const int dense = leadingDenseLevels(tensor.layout); dense > 0) {
    const Layout outer{{tensor.layout.levels.begin(), tensor.layout.levels.begin() + dense + 1}};
    const prim::Coiterate walk{
        {outer}, {extents.begin(), extents.begin() + dense + 1}, false, false};
    const Value table =
        builder.add(walk, {tensor.positions, tensor.coordinates[0]}, {DType::I64, {dense, count}});
    for (int loop = 0; loop < dense; ++loop)
      visits.coordinates.push_back(row(builder, table, loop));
  }
  for (const Value array : tensor.coordinates) {
    visits.coordinates.push_back(builder.cast(array, DType::I64));
  }
  return visits;
}

}  // namespace

int leadingDenseLevels(const Layout& layout) {
  const auto isSparse = [](const Layout::Level& level) {
    return level.format != Layout::Format::Dense;
  };
  return static_cast<int>(std::ranges::find_if(layout.levels, isSparse) - layout.levels.begin());
}

Expr pieceCount(const std::vector<Walked>& tensors, const Shape& extents) {
  Expr work;
  int64_t least = kLeastPiece;
  for (const Walked& tensor : tensors) {
    if (tensor.layout.levels.size() < extents.size()) least = kLeastPieceOfProduct;
    if (tensor.layout.levels[0].axis != 0) continue;
    work = work + tensor.positions->size(0) + tensor.coordinates[0]->size(0);
  }
  return clamp(floorDiv(work, least), 1, kMostPieces);
}

std::vector<Walked> walkedBy(const Node& node) {
  std::vector<Walked> tensors;
  size_t next = 0;
  for (const Layout& layout : std::get<prim::Coiterate>(node.primitive).layouts) {
    Walked& tensor = tensors.emplace_back(Walked{layout, node.operands.at(next++), {}});
    for (int level = leadingDenseLevels(layout); level < std::ssize(layout.levels); ++level) {
      tensor.coordinates.push_back(node.operands.at(next++));
    }
  }
  return tensors;
}

Visits coiterate(GraphBuilder& builder, const std::vector<Walked>& tensors, const Shape& extents,
                 bool unites, const std::function<Expr(Value)>& measure) {
  prim::Coiterate walk{{}, extents, unites, true};
  std::vector<Value> operands;
  std::set<int> loops;
  int64_t hint = 0;
  for (const Walked& tensor : tensors) {
    verifyTensor(tensor, extents, unites);
    walk.layouts.push_back(tensor.layout);
    operands.push_back(tensor.positions);
    operands.insert(operands.end(), tensor.coordinates.begin(), tensor.coordinates.end());
    for (const Layout::Level& level : tensor.layout.levels) loops.insert(level.axis);
    hint = std::max(hint, tensor.coordinates[0]->size(0).hint());
  }
  FERRULE_CHECK(!loops.empty() && loops.size() == extents.size(), "a loop is in no tensor");
  if (tensors.size() == 1) return visitEntries(builder, tensors[0], extents);

  const Expr pieces = pieceCount(tensors, extents);
  const Value counts = builder.add(walk, operands, {DType::I64, {pieces}});
  const Value ends = builder.scan(ScalarOp::Add, counts, 0);
  const Value total = builder.view(ends, {}, {pieces - 1});
  Visits visits{measure ? measure(total) : builder.measure(total, hint), {}, {}};
  walk.counts = false;
  operands.push_back(ends);
  const int64_t rows = std::ssize(extents) + std::ssize(tensors);
  const Value table = builder.add(walk, operands, {DType::I64, {rows, visits.count}});
  for (int64_t i = 0; i < rows; ++i) {
    (i < std::ssize(extents) ? visits.coordinates : visits.entries)
        .push_back(row(builder, table, i));
  }
  return visits;
}

}  // namespace ferrule

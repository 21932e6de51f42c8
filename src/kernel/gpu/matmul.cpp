// Matmul: in tiles, or straight from memory if it has only a few rows.
#include <algorithm>

#include "kernel/gpu/schedules.h"
#include "kernel/gpu/tiles.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {
namespace {

std::vector<Expr> at(std::vector<Expr> batch, const Expr& row, const Expr& column) {
  batch.insert(batch.end(), {row, column});
  return batch;
}

/// Several threads share the depth of each column. Neighbours lie along the contiguous axis of the
/// right operand, which is read once. On a CPU, the lanes of one thread lie along it instead.
class ThinProduct {
 public:
  explicit ThinProduct(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        depth_(node_->operands[0]->size(-1)),
        alongDepth_(liesInColumns(writer.plan, node_->operands[1])) {}

  void runInLanes() {
    Shape sizes(node_->sizes().begin(), node_->sizes().end() - 2);
    sizes.push_back(node_->size(-1));
    const int lanes = chooseLanes(writer_, alongDepth_ ? depth_ : sizes.back(), 2);
    forEachVector(writer_, sizes, alongDepth_ ? 1 : lanes, [&](std::vector<Expr> batch) {
      const Expr column = batch.back();
      batch.pop_back();
      const auto step = [&](const Expr& k, const Regs& sums) {
        return add(sums, batch, k, column);
      };
      Regs sums =
          writer_.vectorLoop(Span::whole(depth_), alongDepth_ ? lanes : 1, zeros(lanes), step);
      for (int row = 0; row < std::ssize(sums); ++row) {
        const Reg sum = alongDepth_ ? code_.reduce(ScalarOp::Add, sums[row]) : sums[row];
        Elements(writer_).finishAnchor(at(batch, row, column), sum);
      }
    });
  }

  void runInGroups() {
    const DType dtype = node_->dtype();
    const int64_t rows = node_->size(-2).offset();
    const int64_t columns = product(node_->sizes()).hint() / std::max<int64_t>(rows, 1);
    const bool few = columns < 32 * writer_.gpu()->units;
    int64_t across =
        writer_.choose("columns", alongDepth_ ? std::vector<int64_t>{8, 2}
                                              : std::vector<int64_t>{few ? 8 : 32, 16});
    int64_t slices = writer_.choose("threads", {few ? 512 : 256, 1024, 256}) / across;
    while (slices > 1 && slices >= 2 * generousHint(depth_, 64)) slices /= 2;
    while (across * slices > writer_.gpu()->threads ||
           across * slices * rows * byteSize(dtype) > writer_.gpu()->localBytes) {
      (slices > 1 ? slices : across) /= 2;
    }
    Shape blocks(node_->sizes().begin(), node_->sizes().end() - 2);
    blocks.push_back(ceilDiv(node_->size(-1), across));
    std::vector<Expr> batch =
        unflatten(writer_.group(product(blocks), static_cast<int>(across * slices)), blocks);
    const Expr thread = writer_.thread();
    const Expr slice = alongDepth_ ? mod(thread, slices) : floorDiv(thread, across);
    const Expr own = alongDepth_ ? floorDiv(thread, slices) : mod(thread, across);
    const Reg position = writer_.scalar(batch.back() * across + own);
    batch.pop_back();
    const auto inside = [&](const Regs& initial, const Writer::Step& step) {
      return writer_.onLanes(position, node_->size(-1), 1, across, initial, step);
    };

    const Regs parts = inside(zeros(1), [&](const Expr& column, const Regs& initial) {
      return code_.loop(writer_.scalar(slice), writer_.scalar(depth_), code_.integer(slices),
                        initial, [&](Reg k, const Regs& sums) {
                          return add(sums, batch, writer_.bind(k, depth_), column);
                        });
    });
    const Reg memory = writer_.local(rows * slices * across, dtype);
    const auto slot = [&](const Expr& row, const Expr& number) {
      return writer_.advance(memory, (row * slices + number) * across + own, dtype);
    };
    for (int row = 0; row < rows; ++row) code_.store(parts[row], slot(row, slice));
    code_.barrier();
    inside({}, [&](const Expr& column, const Regs&) {
      code_.loop(writer_.scalar(slice), code_.integer(rows), code_.integer(slices),
                 [&](Reg number) {
                   const Expr row = writer_.bind(number, rows);
                   const auto gather = [&](const Expr& other, const Regs& sum) {
                     return Regs{code_.add(sum[0], code_.load({dtype}, slot(row, other)))};
                   };
                   const Regs sum =
                       writer_.loop(Span::whole(slices), {code_.constant(0, {dtype})}, gather);
                   Elements(writer_).finishAnchor(at(batch, row, column), sum[0]);
                 });
      return Regs{};
    });
  }

 private:
  Regs zeros(int lanes) {
    return {static_cast<size_t>(node_->size(-2).offset()),
            code_.constant(0, {node_->dtype(), lanes})};
  }

  Regs add(Regs sums, const std::vector<Expr>& batch, const Expr& k, const Expr& column) {
    Elements elements(writer_);
    const Reg right = elements.get(node_->operands[1], at(batch, k, column));
    const Reg mask = writer_.lanes().mask;
    for (int row = 0; row < std::ssize(sums); ++row) {
      const Reg next =
          code_.fma(elements.get(node_->operands[0], at(batch, row, k)), right, sums[row]);
      sums[row] = mask ? code_.select(mask, next, sums[row]) : next;
    }
    return sums;
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  Expr depth_;
  bool alongDepth_;
};

}  // namespace

void scheduleThinMatmul(Writer& writer) {
  ThinProduct thin(writer);
  writer.gpu()->lanes > 1 ? thin.runInLanes() : thin.runInGroups();
}

void scheduleMatmul(Writer& writer) {
  const Value node = writer.kernel.anchor;
  const Value a = node->operands[0];
  const Value b = node->operands[1];
  const Expr& depth = a->size(-1);
  Shape blocks(node->sizes().begin(), node->sizes().end() - 2);
  const TileShape shape =
      chooseTile(writer, node->dtype(), {product(blocks), node->size(-2), node->size(-1), depth});
  // Groups that run at the same time share their columns, which are usually the weights.
  blocks.insert(blocks.end(),
                {ceilDiv(node->size(-1), shape.columns()), ceilDiv(node->size(-2), shape.rows())});
  std::vector<Expr> batch = unflatten(writer.group(product(blocks), shape.threads()), blocks);
  for (size_t axis = 0; axis < batch.size(); ++axis)
    batch[axis] = writer.let(batch[axis], blocks[axis]);

  const Side left{
      batch.back() * shape.rows(), node->size(-2), !liesInColumns(writer.plan, a),
      [&](const Expr& row, const Expr& k) { return Elements(writer).get(a, at(batch, row, k)); }};
  batch.pop_back();
  const Side right{batch.back() * shape.columns(), node->size(-1), liesInColumns(writer.plan, b),
                   [&](const Expr& column, const Expr& k) {
                     return Elements(writer).get(b, at(batch, k, column));
                   }};
  batch.pop_back();
  Tiles tiles(writer, node->dtype(), shape);
  const Regs sums = tiles.multiply(left, right, ceilDiv(depth, shape.depth),
                                   [&](const Expr& step) { return DepthBlock{step, depth}; });
  tiles.finish(sums, left, right,
               [&](const Expr& row, const Expr& column) { return at(batch, row, column); });
}

}  // namespace ferrule::kernel::gpu

// Matmul as a product with one segment.
#include "kernel/schedules/product.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {

void scheduleMatmul(Writer& writer) {
  const Value node = writer.kernel.anchor;
  Product product;
  product.batches = {node->sizes().begin(), node->sizes().end() - 2};
  product.rows = node->size(-2);
  product.columns = node->size(-1);
  product.depth = floorDiv(node->operands[0]->size(-1), wordElements(node->operands[1]->dtype()));
  product.packed = node->as<prim::Matmul>()->packed;
  const Storage& left = writer.plan.storageOf(node->operands[0]);
  product.transposed = product.depth != 1 && left.offset.stride(node->rank() - 1) != Expr(1);
  product.result = [](std::vector<Expr> index, const Expr& row, const Expr& column) {
    index.insert(index.end(), {row, column});
    return index;
  };
  product.left = [&](const std::vector<Expr>& batch, const Expr& row, const Expr&) {
    return Product::Run{product.result(batch, row, 0)};
  };
  scheduleProduct(writer, product);
}

}  // namespace ferrule::kernel

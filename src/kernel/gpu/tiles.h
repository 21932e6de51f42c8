// The tiled product that matmul, convolution and attention share.
//
// A group computes one tile of the result. It copies a block of each operand's depth to local
// memory, and each thread then multiplies a few rows by a few vectors of columns in registers.
#pragma once

#include "kernel/gpu/panel_copy.h"

namespace ferrule::kernel::gpu {

class Tiles {
 public:
  using Index = std::function<std::vector<Expr>(const Expr& row, const Expr& column)>;

  /// The groups must be set already.
  Tiles(Writer& writer, DType dtype, const TileShape& shape);

  /// A thread's sums, row by row.
  Regs zeros() const;
  /// Within the tile: one of the thread's rows, and the start of one of its vectors.
  Expr row(const Expr& number) const { return down_ * shape_.rowsEach + number; }
  Expr column(const Expr& vector) const {
    return (vector * shape_.threadsAcross + across_) * shape_.lanes;
  }
  const Expr& across() const { return across_; }

  /// The product over so many blocks. `blockOf` is called before the sides are read for a step.
  Regs multiply(const Side& left, const Side& right, const Expr& steps,
                const std::function<DepthBlock(const Expr& step)>& blockOf);
  /// Adds the product over one block.
  Regs add(const Regs& sums, const Side& left, const Side& right, const DepthBlock& block);
  /// The same, with a left operand that the group has just written.
  Regs add(const Regs& sums, const Panel& left, const Side& right, const DepthBlock& block);

  /// Runs the kernel's epilogue on the sums that lie inside the result.
  void finish(const Regs& sums, const Side& rows, const Side& columns, const Index& index);

 private:
  Panel leftPanel(const Side& left) const;
  PanelCopy leftCopy(const Side& left) const;
  PanelCopy rightCopy(const Side& right) const;
  Regs addPanels(const Regs& sums, const Panel& left, const Expr& depth);
  std::vector<Regs> readFactors(Reg first, const Panel& left, int steps);
  Expr usedDepth(const DepthBlock& block);

  Writer& writer_;
  Builder& code_;
  DType dtype_;
  TileShape shape_;
  Expr slice_;
  Expr down_;
  Expr across_;
  Reg memory_;
  Panel right_;
};

/// The sums take turns in the first register, so that an epilogue is written only once.
void forEachSum(Writer& writer, const Regs& sums,
                const std::function<void(const Expr& number, Reg sum)>& body);

/// Runs the kernel's epilogue on what lies inside the result, of one vector of a tile's sums.
void finishVector(Writer& writer, const TileShape& shape, const Side& rows, const Side& columns,
                  const Tiles::Index& index, const Expr& down, const Expr& across, Reg sum);

}  // namespace ferrule::kernel::gpu

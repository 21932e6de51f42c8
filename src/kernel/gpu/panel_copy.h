// Brings a block of a product's operand into local memory. What lies outside it becomes zeros.
#pragma once

#include "kernel/gpu/tile_shapes.h"

namespace ferrule::kernel::gpu {

/// The rows of the left operand, or the columns of the right one, that a tile needs.
struct Side {
  Expr first;
  Expr extent;
  bool alongDepth = true;  ///< which way its memory is contiguous
  std::function<Reg(const Expr& position, const Expr& depth)> element = {};
};

/// Block number `number` of a depth of this extent.
struct DepthBlock {
  Expr number;
  Expr extent;
};

/// A block of an operand in local memory.
struct Panel {
  Reg memory;
  int64_t positionStride = 1;
  int64_t depthStride = 1;
};

class PanelCopy {
 public:
  /// `length` is the tile's along this side.
  PanelCopy(Writer& writer, DType dtype, const TileShape& shape, const Side& side, int64_t length,
            const Panel& panel);

  void copy(const DepthBlock& block);

  /// Whether a thread's share is small enough for the three methods below.
  bool fitsRegisters() const;
  Regs zeros() const;
  /// Reads the thread's share, which `stash` writes. The loads take their time in between.
  Regs fetch(const DepthBlock& block);
  void stash(std::span<const Reg> share);

 private:
  /// Of one vector: the line that it lies in, and its start there.
  struct Spot {
    Expr line;
    Expr first;
  };

  int64_t turns() const;
  Regs onTurn(int64_t turn, const Regs& otherwise, const std::function<Regs(const Spot&)>& body);
  Spot spotOf(Reg number);
  Reg read(const Spot& spot, const DepthBlock& block);
  void write(const Spot& spot, Reg value);

  Writer& writer_;
  Builder& code_;
  DType dtype_;
  const TileShape& shape_;
  const Side& side_;
  Panel panel_;
  int64_t lineLength_;
  int64_t lines_;
  int lanes_;
  int64_t vectors_;
};

}  // namespace ferrule::kernel::gpu

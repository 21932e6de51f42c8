// What writes the loops that walk sparse tensors together. `codegen/sparse` implements it.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "kernel/builder.h"

namespace ferrule::kernel {

/// The memory under the loops, and their body. Every register is a scalar I64.
class Walk {
 public:
  virtual ~Walk() = default;

  virtual Reg extent(int loop) = 0;
  /// `row` is the row-major number of a point of the tensor's dense levels.
  virtual Reg position(int tensor, Reg row) = 0;
  virtual Reg coordinate(int tensor, int level, Reg entry) = 0;
  /// Returns the next state. A tensor's entry is -1 where it has none.
  virtual Reg visit(const Regs& coordinates, const Regs& entries, Reg state) = 0;
  /// No loop over ordered arrays runs more often. Over others, some would never end without it.
  /// It may be none, unless the walk unites dense levels with sparse ones.
  virtual Reg mostTrips() = 0;
};

class Sparsifier {
 public:
  virtual ~Sparsifier() = default;

  /// Writes loops that visit the points that `graph/coiteration.h` describes, and returns the last
  /// state.
  virtual Reg write(Builder& code, const std::vector<Layout>& layouts, bool unites, Walk& walk,
                    Reg state) = 0;
};

}  // namespace ferrule::kernel

// The plan of a graph: which values are stored, where, and which kernel computes each.
// Every other value is computed, element by element, inside the kernel that uses it.
#pragma once

#include <iosfwd>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace ferrule::kernel {

struct Buffer {
  enum class Space : uint8_t { Input, Output, Temporary, Prepared };
  Space space = Space::Temporary;
  int position = 0;  ///< among the graph's inputs or outputs
  DType dtype = DType::F32;
  Expr elements;
  std::string key = {};   ///< what a Prepared buffer holds
  int cell = -1;          ///< the buffers of one cell are the same memory, seen with other sizes
  bool measured = false;  ///< its size is known only during the call
  bool isWeight = false;  ///< an Input that is bound once, and not passed at each call
};

struct Storage {
  int buffer = 0;
  Expr offset;  ///< in elements, written in the axis variables of the value that is stored

  Expr at(const std::vector<Expr>& index) const { return atIndex({offset}, index).front(); }
};

/// Writes each element of a value to its destination.
struct Stage {
  Value value = nullptr;
  Storage destination;
  /// The destination is the value's own storage, so the value is computed here, not loaded.
  bool defines = false;
};

struct Kernel {
  /// A contraction, Scan, Sort or Scatter that has a schedule of its own, or null for plain loops.
  /// Or an effect other than Assign, whose one stage stores its operand for the runtime to act on.
  Value anchor = nullptr;
  /// With an anchor, one stage: its epilogue. That of a Scatter holds the updates and the storage
  /// of the Scatter. Without one, the stages run one after another on each of `rows` rows.
  std::vector<Stage> stages;
  /// The element of the epilogue's value that uses a given element of the anchor.
  std::vector<Expr> epilogueIndex = {};
  Expr rows = 1;
  /// Buffers that never leave the kernel, and take no memory beyond one row.
  std::set<int> local = {};
  /// Runs once, when the weights are bound.
  bool prepares = false;
  /// Its stage copies a stored value over the whole of an input.
  bool updates = false;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<std::optional<Storage>> storage;  ///< by node id
  std::vector<Kernel> kernels;

  bool isStored(Value value) const { return storage[value->id].has_value(); }
  const Storage& storageOf(Value value) const;
};

/// What a GPU's kernels cannot exceed.
struct Limits {
  /// A kernel's arguments share one kilobyte.
  std::optional<size_t> buffers = std::nullopt;
  /// One row of all its local buffers. Their sizes must then be constants.
  std::optional<int64_t> localBytes = std::nullopt;
  /// A launch costs more than the lanes that short rows leave idle.
  bool fusesShortRows = false;

  bool allows(const Plan& plan, const Kernel& kernel) const;
};

/// The graph must have been through the passes, and must outlive the plan.
Plan makePlan(const Graph& graph, const Limits& limits = {});

/// The buffers that a kernel reads, in an order that depends only on the kernel's structure.
std::vector<int> buffersRead(const Plan& plan, const Kernel& kernel);
/// Those that it reads or writes, less its local ones.
std::vector<int> buffersUsed(const Plan& plan, const Kernel& kernel);

/// Whether the call may end with this kernel, or go on elsewhere.
bool mayFail(const Plan& plan, const Kernel& kernel);

/// What the kernel computes and for which line, such as "matmul+add f32[128, 768] model.py:41".
std::string describe(const Plan& plan, const Kernel& kernel);
std::ostream& operator<<(std::ostream& out, const Plan& plan);

}  // namespace ferrule::kernel

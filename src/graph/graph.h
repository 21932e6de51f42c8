// The graph IR: a functional program over a few tensor primitives.
#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/dtype.h"
#include "graph/expr.h"
#include "graph/narrow.h"
#include "graph/scalar_op.h"

namespace ferrule {

/// How a tensor is stored, level by level. No levels means dense; the strides of a dense tensor
/// are the scheduler's choice and no part of its type. docs/sparse.md describes the levels.
struct Layout {
  enum class Format : uint8_t { Dense, Compressed, Singleton };
  struct Level {
    Format format = Format::Dense;
    int axis = 0;
    /// The level counts blocks of this length. A later dense level runs within the block.
    int64_t block = 1;
    bool operator==(const Level&) const = default;
  };
  std::vector<Level> levels;
  /// The entries are in the order of the levels, and no two have the same coordinates.
  bool ordered = true;

  bool isDense() const { return levels.empty(); }
  bool operator==(const Layout&) const = default;
};

struct TensorType {
  DType dtype = DType::F32;
  Shape sizes;
  Layout layout = {};

  bool operator==(const TensorType&) const = default;
};

/// The width of a panel of packed weights: one cache line, on every instruction set.
inline int panelLanes(DType dtype) { return 64 / byteSize(dtype); }

/// The primitives. In the expressions of a node, variable `i` is the index along its axis `i`.
namespace prim {

/// `Graph::inputs[position]`.
struct Input {
  int position;
};
/// The same value everywhere.
struct Constant {
  Scalar value;
};
/// Elements that are never read.
struct Undefined {};
/// An I64 function of the position.
struct Index {
  Expr value;
};
/// Element by element, over operands of the result's sizes.
struct Map {
  ScalarOp op;
};
/// (value, Bool condition): the value. The call fails if an element whose condition is false is
/// used.
struct Check {
  std::string message;
};
/// (source): `source[index...]`, always in range. Reshapes, permutes, slices, broadcasts, windows.
struct View {
  std::vector<Expr> index;
};
/// (source, one I64 tensor of the result's sizes per source axis). Indices are clamped into range.
struct Gather {};
/// (base, updates, one I64 tensor of the updates' sizes per base axis): the base with each update
/// written, or combined, at its clamped index, in row-major order.
struct Scatter {
  std::optional<ScalarOp> combine;
  bool unique;  ///< no two updates share an index
};
/// (source): folds the last `axes` axes away with Add, Mul, Min or Max.
struct Reduce {
  ScalarOp op;
  int axes;
};
/// (source): the inclusive running Add, Mul, Min or Max along the last axis.
struct Scan {
  ScalarOp op;
};
/// (source): the I64 positions that put the last axis in order. It is stable, and NaN is largest.
struct Sort {
  bool descending;
};
enum class Recurrence : uint8_t;
/// (matrices [batch..., M, N], perhaps further matrices of that batch), in F64: the first operand
/// after a recurrence has gone down its rows. `graph/recurrence.h` lists them.
struct Sweep {
  Recurrence recurrence;
};
/// (source): the same elements, stored row-major in memory of their own.
struct Copy {
  /// Only the last axis has to be contiguous, and a source that is stored so is not copied.
  bool rowsOnly = false;
  /// With `rowsOnly`: the axis before the last may be the contiguous one instead.
  bool orColumns = false;
};
/// (a [batch..., M, K], b [batch..., K, N]), F32 or F64, or as in `graph/narrow.h`.
/// Once `packed`, b is [panels, K, lanes] and is shared by the whole batch. A narrow one has a word
/// in each lane: [panels, K / elements, lanes * elements].
struct Matmul {
  bool packed = false;
};
/// (input [N, spatial..., groups * C], weight [groups, taps..., C, O]) gives
/// [N, spatial..., groups * O], in F32 or F64. Positions outside the input are zero.
/// Once `packed`, the weight is [groups, panels, taps * C, lanes], or [taps, groups] if
/// `depthwise`. The operands may be narrow, as those of a Matmul. A packed 3x3 one may have a third
/// operand [16, panels, C, lanes]: the same weight, transformed for Winograd's method.
struct Convolution {
  std::vector<int64_t> taps;
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;  ///< before each spatial axis; the result's sizes imply the rest
  std::vector<int64_t> dilation;
  bool packed = false;
  bool depthwise = false;
};
/// (q [batch..., L, E], k [batch..., S, E], v [batch..., S, V], optional mask [batch..., L, S])
/// gives `softmax(q k' * scale + mask) v`, in F32 or F64. A Bool mask is 0 where true and -inf
/// where false. A row whose scores are all -inf gives zeros.
struct Attention {
  double scale;
  bool causal;  ///< query i sees keys 0..i
  /// The result has one more column: the log of each softmax's denominator, or 0 beside zeros.
  bool withTotals = false;
};

// Sparse tensors are their arrays. `positions` is I32 or I64 [R + 1]: row r owns the entries from
// `positions[r]` up to `positions[r + 1]`. `coordinates` is I32 or I64 [entries]. These primitives
// never leave their operands, whatever those hold, and any of their sizes may be 0. Those with a
// `name` fail the call, with the messages of `graph/malformed.h`, unless the positions rise from 0
// to the number of entries and the coordinates are in range.

/// (positions): I64 [entries], the row that owns each entry.
struct Owners {
  std::string name;
};
/// (positions, values [entries, H, M, K], coordinates, dense [C, H, K, N]) gives [R, H, M, N]: over
/// each row's entries e and over k, the fold of `values[e, h, m, k] * dense[coordinates[e], h, k,
/// n]`. Without the last two operands it folds the values alone, and K and N are 1. An empty row
/// gives the identity of `op`, which is Add, Mul, Min or Max.
struct SparseMatmul {
  ScalarOp op;
  std::string name;
};
/// (positions, coordinates, a [R, M, K], b [C, N, K]) gives [entries, M, N], in F32 or F64: for
/// entry e of row r, `a[r]` times the transpose of `b[coordinates[e]]`.
struct SampledMatmul {
  std::string name;
};
enum class ProductPhase : uint8_t;
/// One phase of the product of two matrices with compressed rows; see `graph/sparse_product.h`.
struct SparseProduct {
  ProductPhase phase;
  Expr columns;
  std::string leftName;
  std::string rightName;
};
/// (node): a second result that the kernel of that node writes.
struct Byproduct {};
/// Walks ordered sparse tensors together, in loops that MLIR's Sparsifier writes. The `axis` of a
/// level is its loop. `graph/coiteration.h` describes the operands and results.
struct Coiterate {
  std::vector<Layout> layouts;
  Shape extents;  ///< of the loops
  bool unites;    ///< visits the entries of any tensor, not only those of all
  bool counts;    ///< only counts the visits
};

// Effects. They happen in the order of the nodes, and nothing uses their results. All but Assign
// take one I64 of rank 0.

/// Computes its operand for the sake of the checks in it.
struct Assert {};
/// Sets a measured symbol, which the later nodes of its region may use.
struct Measure {
  int symbol;
};
/// Opens a region, which is skipped if the operand is 0. Only cells carry values out of it.
struct Begin {};
/// Closes the region, and runs it again unless the operand is 0.
struct End {};
/// (value): replaces the contents of a cell.
struct Assign {
  int cell;
};
/// The contents of a cell. Its one user is the Copy that follows it.
struct Cell {
  int cell;
};

}  // namespace prim

using Primitive =
    std::variant<prim::Input, prim::Constant, prim::Undefined, prim::Index, prim::Map, prim::Check,
                 prim::View, prim::Gather, prim::Scatter, prim::Reduce, prim::Scan, prim::Sort,
                 prim::Sweep, prim::Copy, prim::Matmul, prim::Convolution, prim::Attention,
                 prim::Owners, prim::SparseMatmul, prim::SampledMatmul, prim::SparseProduct,
                 prim::Byproduct, prim::Coiterate, prim::Assert, prim::Measure, prim::Begin,
                 prim::End, prim::Assign, prim::Cell>;

struct Node;
/// A node is its one result. The graph owns it.
using Value = const Node*;

struct Node {
  int id = 0;  ///< position in `Graph::nodes`
  Primitive primitive;
  std::vector<Value> operands;
  TensorType type;
  std::string source;  ///< the user's line, such as "model.py:41"

  template <typename P>
  const P* as() const {
    return std::get_if<P>(&primitive);
  }
  template <typename... P>
  bool is() const {
    return (std::holds_alternative<P>(primitive) || ...);
  }
  DType dtype() const { return type.dtype; }
  const Shape& sizes() const { return type.sizes; }
  const Expr& size(int axis) const { return type.sizes.at(axis < 0 ? axis + rank() : axis); }
  int rank() const { return static_cast<int>(type.sizes.size()); }
};

/// What a graph takes and assumes. Passes leave it as it is.
struct Signature {
  struct Symbol {
    std::string name;
    Expr value;  ///< `Expr::symbol` with this symbol's position as id
    /// Set by a Measure during the call, and not by the sizes of the inputs.
    bool measured = false;
  };
  struct Guard {
    Expr condition;  ///< holds if at least 0
    std::string text;
  };
  struct Input {
    std::string name;
    TensorType type;
    Shape strides;
    /// Bound by name before any call, so work that depends only on weights is done once.
    bool weight = false;
  };
  std::vector<Symbol> symbols;
  std::vector<Guard> guards;
  std::vector<Input> inputs;
  /// The positions of the inputs and outputs that the caller sees as complex. Inside the graph
  /// they have a last axis of 2.
  std::vector<size_t> complexInputs;
  std::vector<size_t> complexOutputs;
  Precision precision = Precision::Model;
};

struct Graph : Signature {
  /// A fresh tensor with these strides, which are dense in some order of the axes.
  struct Output {
    Value value;
    Shape strides;
  };
  /// The contents of an input after the call.
  struct Update {
    int input;
    Value value;
  };
  std::vector<std::unique_ptr<Node>> nodes;  ///< operands come before their users
  std::vector<Output> outputs;
  std::vector<Update> updates;
};

std::ostream& operator<<(std::ostream& out, const Layout& layout);
std::ostream& operator<<(std::ostream& out, const TensorType& type);
std::ostream& operator<<(std::ostream& out, const Graph& graph);
namespace prim {
std::ostream& operator<<(std::ostream& out, const Primitive& primitive);
}  // namespace prim

/// Throws InternalError if the node's operands and type break its primitive's rules.
void verify(const Node& node);
void verify(const Graph& graph);

}  // namespace ferrule

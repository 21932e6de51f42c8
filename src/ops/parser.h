// Parses graph text (docs/graph-format.md) into statements. It knows no operator.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/graph.h"

namespace ferrule::ops {

inline constexpr size_t kMaxTextBytes = size_t{64} << 20;
inline constexpr size_t kMaxRank = 16;
/// Of lists and of the parentheses in a size.
inline constexpr int kMaxNesting = 32;
/// Symbols and operations in one size, once it is multiplied out.
inline constexpr int kMaxSizeAtoms = 512;

/// A position in `ParsedGraph::tensors`.
struct TensorId {
  size_t position;
};

/// The value of an argument. `std::monostate` is `none`.
struct Literal {
  using List = std::vector<Literal>;
  std::variant<std::monostate, TensorId, Expr, double, bool, std::string, List> value;

  template <typename T>
  const T* as() const {
    return std::get_if<T>(&value);
  }
};

struct ParsedGraph {
  struct Tensor {
    std::string dtypeName;  ///< as written: it may be one that Ferrule lacks
    Shape sizes;
    bool used = true;  ///< false for `_`
    Layout layout = {};
    Expr entries = {};  ///< of a sparse tensor, in each matrix of its batch
  };
  struct Input {
    TensorId tensor;
    std::string name;
    Shape strides;
    bool weight;
  };
  struct Argument {
    std::string name;
    bool isDefault;
    Literal value;
  };
  struct Call {
    int line = 0;
    std::vector<std::optional<TensorId>> results;
    std::string op;
    std::vector<Argument> arguments;
    std::string source;
  };
  struct ChangedSchema {
    std::string known;
    std::string installed;
  };
  struct Update {
    int input;
    TensorId tensor;
  };
  struct Output {
    TensorId tensor;
    Shape strides;
  };

  std::vector<Signature::Symbol> symbols;
  std::vector<Signature::Guard> guards;
  std::vector<Tensor> tensors;
  std::vector<Input> inputs;
  std::map<std::string, ChangedSchema, std::less<>> changedSchemas;  ///< by operator
  std::vector<Call> calls;
  std::vector<Update> updates;
  std::vector<Output> outputs;
  Precision precision = Precision::Model;
  /// For F32 arithmetic that eager widens. It is the target's, and not in the text.
  DType wideFloat = DType::F64;

  const Tensor& operator[](TensorId id) const { return tensors[id.position]; }
};

/// Throws InvalidInput, with the line's number, if the text is malformed or past a limit.
ParsedGraph parseGraph(std::string_view text);

}  // namespace ferrule::ops

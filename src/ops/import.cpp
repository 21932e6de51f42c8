#include "ops/import.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "graph/scopes.h"
#include "ops/complex/complex_tensors.h"
#include "ops/drift.h"
#include "ops/parser.h"
#include "ops/scanner.h"
#include "ops/sparse/declared.h"
#include "ops/table.h"

namespace ferrule {
namespace ops {
namespace {

/// Tabs and newlines separate the fields and lines of the list of refusals.
std::string asField(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == '\t' || c == '\n'; }, ' ');
  return text;
}

/// Each further line of a reason is a further field.
std::string asFields(std::string text) {
  std::ranges::replace(text, '\t', ' ');
  std::ranges::replace(text, '\n', '\t');
  return text;
}

class Importer {
 public:
  Importer(ParsedGraph& parsed, Graph& graph)
      : parsed_(parsed),
        complex_(parsed),
        graph_(graph),
        builder_(graph),
        values_(parsed.tensors.size()) {}

  void run() {
    graph_.symbols = parsed_.symbols;
    graph_.guards = parsed_.guards;
    graph_.precision = parsed_.precision;
    complex_.declare(parsed_, graph_);
    for (const auto& [op, schemas] : parsed_.changedSchemas) drifts_.emplace(op, Drift(schemas));
    for (const auto& input : parsed_.inputs) importInput(input);
    for (const auto& call : parsed_.calls) onLine(call.line, [&] { importCall(call); });
    if (refusals_.empty()) refuseUnusedInputs();
    if (!refusals_.empty()) throw Unsupported(join(refusals_, "\n"));
    builder_.setSource("");
    sparse_.finish();
    for (const auto& [input, tensor] : parsed_.updates) {
      const Tensor contents(builder_, values_[tensor.position]);
      graph_.updates.push_back(
          {input, contents.broadcast(graph_.inputs[input].type.sizes).value()});
    }
    for (const auto& [tensor, strides] : parsed_.outputs) {
      graph_.outputs.push_back({values_[tensor.position], strides});
    }
    if (const auto problem = findScopeProblem(graph_)) throw InvalidInput(*problem);
  }

 private:
  /// The declared dtype, or any other if Ferrule lacks it and the graph is going to be refused.
  DType dtypeOf(TensorId id) const {
    return parseDType(parsed_[id].dtypeName).value_or(DType::F32);
  }

  void importInput(const ParsedGraph::Input& input) {
    const TensorType type{dtypeOf(input.tensor), parsed_[input.tensor].sizes};
    graph_.inputs.push_back({input.name, type, input.strides, input.weight});
    values_[input.tensor.position] = builder_.input(static_cast<int>(graph_.inputs.size()) - 1);
  }

  /// An input of an unknown dtype is reported at the operators that read it, if any does.
  void refuseUnusedInputs() {
    for (const auto& input : parsed_.inputs) {
      const std::string& dtype = parsed_[input.tensor].dtypeName;
      if (!parseDType(dtype)) record("input", input.name, dtype + " input is not supported");
    }
  }

  void record(const std::string& op, const std::string& source, const std::string& reason) {
    std::string line = concat(op, '\t', asField(source), '\t', asFields(reason));
    if (reported_.insert(line).second) refusals_.push_back(std::move(line));
  }

  void importCall(const ParsedGraph::Call& text) {
    builder_.setSource(text.source);
    Call call(builder_, parsed_, text, values_, complex_.occurIn(text) ? nullptr : &sparse_);
    try {
      const auto lost = [&](const auto& argument) { return hasRefusedSparse(argument.value); };
      if (std::ranges::none_of(text.arguments, lost)) lower(text, call);
    } catch (const Unsupported& refusal) {
      record(text.op, text.source, refusal.what());
    } catch (const std::logic_error& error) {
      // The builder verifies each node, so this is where sizes that do not fit together surface.
      call.require(false, concat("the arguments and results do not fit together: ", error.what()));
    }
    for (const auto& id : text.results) {
      if (!id || !parsed_[*id].used || isSparse(id) || values_[id->position] != nullptr) continue;
      values_[id->position] = builder_.undefined(dtypeOf(*id), parsed_[*id].sizes);
    }
  }

  void lower(const ParsedGraph::Call& text, Call& call) {
    if (const auto drift = drifts_.find(text.op); drift != drifts_.end()) drift->second.check(text);
    const auto row = operatorTable().rows().find(text.op);
    if (row == operatorTable().rows().end()) refuse("no lowering");
    for (const auto& argument : text.arguments) refuseUnknownDTypes(argument.value);
    bool anyNeeded = text.results.empty();
    for (size_t result = 0; result < text.results.size(); ++result) {
      if (call.isUsed(result)) call.dtype(result);  // refuses an unknown one
      anyNeeded = anyNeeded || hasElements(call, result) || measures(text.results[result]) ||
                  isSparse(text.results[result]);
    }
    if (!anyNeeded) return call.readTensorOptions();

    const std::vector<Tensor> results =
        (complex_.occurIn(text) ? lowerComplex(call, text, complex_) : row->second(call)).tensors;
    call.refuseUnreadArguments();
    for (size_t result = 0; result < text.results.size(); ++result) {
      const auto& id = text.results[result];
      if (isSparse(id) && sparse_.find(*id) == nullptr) refuse("a sparse result is not supported");
      if (!id || isSparse(id) || !hasElements(call, result)) continue;
      if (result >= results.size()) refuse("result ", result, " is not supported");
      values_[id->position] = asDeclared(call, result, results[result]).value();
    }
  }

  bool isSparse(const std::optional<TensorId>& id) const {
    return id && !parsed_[*id].layout.isDense();
  }

  /// Such a tensor has no stand-in, and the refusal of its maker says all.
  bool hasRefusedSparse(const Literal& literal) const {
    if (const auto* id = literal.as<TensorId>())
      return isSparse(*id) && sparse_.find(*id) == nullptr;
    const auto* list = literal.as<Literal::List>();
    return list != nullptr &&
           std::ranges::any_of(*list, [&](const Literal& item) { return hasRefusedSparse(item); });
  }

  /// Whether the call that makes this tensor also finds one of its sizes.
  bool measures(const std::optional<TensorId>& id) const {
    const auto unmeasured = [&](const Expr& size) { return builder_.isUnmeasured(size); };
    return id && std::ranges::any_of(parsed_[*id].sizes, unmeasured);
  }

  static bool hasElements(const Call& call, size_t result) {
    return call.isUsed(result) && std::ranges::count(call.sizes(result), 0) == 0;
  }

  void refuseUnknownDTypes(const Literal& literal) const {
    if (const auto* id = literal.as<TensorId>()) {
      const std::string& dtype = parsed_[*id].dtypeName;
      if (!parseDType(dtype)) refuse(dtype, " input is not supported");
    } else if (const auto* list = literal.as<Literal::List>()) {
      for (const Literal& item : *list) refuseUnknownDTypes(item);
    }
  }

  /// Rounds a result to its half type, and gives it the declared spelling of its sizes.
  static Tensor asDeclared(const Call& call, size_t result, const Tensor& value) {
    const TensorType declared{call.dtype(result), call.sizes(result)};

    const bool fits =
        value.dtype() == declared.dtype || value.dtype() == computeType(declared.dtype);
    if (!fits || !std::ranges::equal(value.sizes(), declared.sizes, mayEqual)) {
      call.require(false, concat("result ", result, " is declared as ", declared, " but is ",
                                 value.value()->type));
    }
    return value.cast(declared.dtype).broadcast(declared.sizes);
  }

  const ParsedGraph& parsed_;
  ComplexTensors complex_;
  Graph& graph_;
  GraphBuilder builder_;
  std::vector<Value> values_;
  SparseTensors sparse_;
  std::map<std::string, Drift> drifts_;
  std::vector<std::string> refusals_;
  std::set<std::string> reported_;
};

}  // namespace
}  // namespace ops

Graph importGraph(std::string_view text, bool hasFloat64) {
  ops::ParsedGraph parsed = ops::parseGraph(text);
  if (!hasFloat64) parsed.wideFloat = DType::F32;
  Graph graph;
  ops::Importer(parsed, graph).run();
  return graph;
}

std::vector<std::string> supportedOperators() {
  std::vector<std::string> names;
  for (const auto& [name, lowering] : ops::operatorTable().rows()) names.push_back(name);
  return names;
}

}  // namespace ferrule

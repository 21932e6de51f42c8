#include "graph/scopes.h"

#include <algorithm>

#include "graph/analysis.h"
#include "support/text.h"

namespace ferrule {
namespace {

class Scopes {
 public:
  explicit Scopes(const Graph& graph)
      : graph_(graph), region_(regions(graph)), measures_(graph.symbols.size(), nullptr) {}

  std::optional<std::string> run() {
    for (const Graph::Input& input : graph_.inputs) {
      use(input.type.sizes);
      use(input.strides);
    }
    for (const Graph::Guard& guard : graph_.guards) use({guard.condition});
    for (const auto& node : graph_.nodes) visit(node.get());
    if (open_.size() != 1) report("a region has no end");
    for (const Graph::Update& update : graph_.updates) use(update.value);
    for (const Graph::Output& output : graph_.outputs) {
      use(output.value);
      use(output.strides);
    }
    return problem_;
  }

 private:
  void visit(Value value) {
    for (const Value operand : value->operands) use(operand);
    use(value->sizes());
    use(positionExprs(value));
    if (const auto* measure = value->as<prim::Measure>()) {
      Value& earlier = measures_.at(measure->symbol);
      if (earlier != nullptr) report(graph_.symbols[measure->symbol].name, " is measured twice");
      earlier = value;
    } else if (value->is<prim::Begin>()) {
      open_.push_back(value->id);
    } else if (value->is<prim::End>()) {
      open_.size() > 1 ? open_.pop_back() : report("a region has no beginning");
    }
  }

  bool exists(Value value) const { return std::ranges::count(open_, region_[value->id]) != 0; }

  void use(Value value) {
    if (!exists(value)) report("a value is used after the end of its region");
  }

  void use(const std::vector<Expr>& exprs) {
    for (const Expr& expr : exprs) {
      for (const int id : measuredSymbols(graph_, expr)) {
        if (measures_[id] != nullptr && exists(measures_[id])) continue;
        report(graph_.symbols[id].name, " is used where it has not been measured");
      }
    }
  }

  void report(const auto&... parts) {
    if (!problem_) problem_ = concat(parts...);
  }

  const Graph& graph_;
  std::vector<int> region_;
  std::vector<Value> measures_;
  std::vector<int> open_ = {-1};
  std::optional<std::string> problem_;
};

}  // namespace

std::optional<std::string> findScopeProblem(const Graph& graph) { return Scopes(graph).run(); }

}  // namespace ferrule

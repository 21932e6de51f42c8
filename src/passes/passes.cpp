#include "passes/passes.h"

#include "passes/rewrite.h"

namespace ferrule::passes {

Graph removeDeadNodes(const Graph& graph) {
  return rewrite(graph, [](GraphBuilder&, const Node&, const auto&) -> Value { return nullptr; });
}

namespace {

struct Runner {
  Graph& graph;
  const Observer& observe;

  void operator()(std::string_view name, const auto& pass) const {
    graph = pass(graph);
    verify(graph);
    if (observe) observe(name, graph);
  }
};

}  // namespace

Graph runAll(Graph graph, const Observer& observe, const NarrowLeft& left) {
  const Runner run{graph, observe};
  run("narrow-broadcasts", narrowBroadcasts);
  run("simplify-convolutions", simplifyConvolutions);
  run("narrow-products", [&](const Graph& before) { return narrowProducts(before, left); });
  run("split-reductions", splitReductions);
  run("pack-operands", packOperands);
  run("separate-updates", separateUpdates);
  return graph;
}

Graph runAllForGpu(Graph graph, const Observer& observe, bool packsWeights) {
  const Runner run{graph, observe};
  run("narrow-broadcasts", narrowBroadcasts);
  run("simplify-convolutions", simplifyConvolutions);
  run("split-reductions", splitReductions);
  run("split-long-rows", splitLongRows);
  run("arrange-operands",
      [&](const Graph& before) { return arrangeOperands(before, packsWeights); });
  run("separate-updates", separateUpdates);
  return graph;
}

}  // namespace ferrule::passes

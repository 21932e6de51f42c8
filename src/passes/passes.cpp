#include "passes/passes.h"

#include "passes/rewrite.h"

namespace ferrule::passes {

Graph removeDeadNodes(const Graph& graph) {
  return rewrite(graph, [](GraphBuilder&, const Node&, const auto&) -> Value { return nullptr; });
}

Graph runAll(Graph graph, const Observer& observe, const NarrowLeft& left) {
  const auto run = [&](std::string_view name, const auto& pass) {
    graph = pass(graph);
    verify(graph);
    if (observe) observe(name, graph);
  };
  run("narrow-broadcasts", narrowBroadcasts);
  run("simplify-convolutions", simplifyConvolutions);
  run("narrow-products", [&](const Graph& before) { return narrowProducts(before, left); });
  run("split-reductions", splitReductions);
  run("pack-operands", packOperands);
  run("separate-updates", separateUpdates);
  return graph;
}

}  // namespace ferrule::passes

#include "passes/rewrite.h"

#include <ranges>

#include "graph/analysis.h"

namespace ferrule::passes {
namespace {

std::vector<bool> liveNodes(const Graph& graph) {
  std::vector<bool> live(graph.nodes.size(), false);
  for (const Graph::Output& output : graph.outputs) live[output.value->id] = true;
  for (const Graph::Update& update : graph.updates) live[update.value->id] = true;
  for (const auto& node : std::views::reverse(graph.nodes)) {
    if (isEffect(node.get())) live[node->id] = true;
    if (!live[node->id]) continue;
    for (const Value operand : node->operands) live[operand->id] = true;
  }
  return live;
}

}  // namespace

Graph rewrite(const Graph& graph, const Rule& rule) {
  Graph result;
  static_cast<Signature&>(result) = graph;
  GraphBuilder builder(result);
  const std::vector<bool> live = liveNodes(graph);
  std::vector<Value> renamed(graph.nodes.size(), nullptr);
  for (const auto& node : graph.nodes) {
    if (!live[node->id]) continue;
    std::vector<Value> operands;
    operands.reserve(node->operands.size());
    for (const Value operand : node->operands) operands.push_back(renamed[operand->id]);
    builder.setSource(node->source);
    const Value replacement = rule(builder, *node, operands);
    renamed[node->id] =
        replacement != nullptr ? replacement : builder.add(node->primitive, operands, node->type);
  }
  for (const auto& [value, strides] : graph.outputs) {
    result.outputs.push_back({renamed[value->id], strides});
  }
  for (const auto& [input, value] : graph.updates) {
    result.updates.push_back({input, renamed[value->id]});
  }
  return result;
}

}  // namespace ferrule::passes

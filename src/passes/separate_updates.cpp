#include "graph/builder.h"
#include "passes/passes.h"

namespace ferrule::passes {

Graph separateUpdates(const Graph& graph) {
  Graph result = removeDeadNodes(graph);
  GraphBuilder builder(result);
  for (Graph::Update& update : result.updates) {
    if (update.value->is<prim::Input>()) update.value = builder.copy(update.value);
  }
  return result;
}

}  // namespace ferrule::passes

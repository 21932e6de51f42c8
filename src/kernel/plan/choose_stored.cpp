// Walks from the results to the inputs, tracking the contexts in which each value is needed. A
// context is one loop nest and one way of indexing; a value with one context is computed in it.
#include <algorithm>
#include <map>
#include <ranges>

#include "kernel/plan/steps.h"

namespace ferrule::kernel {
namespace {

/// Longer chains are cut, which bounds the size of a kernel and the depth of recursion.
constexpr int kLongestChain = 200;

struct Context {
  /// Elements are needed more than once, or ahead of the loop that uses them.
  bool needsMemory = false;
  /// Inside another reduction, which has taken the vector lanes.
  bool nested = false;
  bool atCall = false;
};

class Chooser {
 public:
  Chooser(const Graph& graph, const std::vector<Known>& known)
      : graph_(graph),
        known_(known),
        region_(regions(graph)),
        stored_(graph.nodes.size(), false),
        uses_(graph.nodes.size()),
        depth_(graph.nodes.size(), 0) {}

  std::vector<bool> run() {
    for (const Graph::Output& output : graph_.outputs) stored_[output.value->id] = true;
    for (const Graph::Update& update : graph_.updates) stored_[update.value->id] = true;
    const std::vector<bool> free = freeNodes();
    for (const auto& node : std::views::reverse(graph_.nodes)) {
      if (!free[node->id] && mustStore(node.get())) stored_[node->id] = true;
      if (stored_[node->id]) {
        uses_[node->id] = {add({.atCall = known_[node->id] == Known::AtCall})};
        depth_[node->id] = 0;
      }
      passToOperands(node.get());
    }
    return stored_;
  }

 private:
  /// Views, indices, and short computations that are the same everywhere and load nothing.
  std::vector<bool> freeNodes() const {
    std::vector<bool> free;
    std::vector<int> uniformDepth;
    for (const auto& node : graph_.nodes) {
      const auto* index = node->as<prim::Index>();
      const bool leaf = node->is<prim::Constant, prim::Undefined>() ||
                        (index != nullptr && !index->value.hasVariables());
      int depth = leaf || node->is<prim::Map, prim::View>() ? 0 : kLongestChain;
      for (const Value operand : node->operands)
        depth = std::max(depth, uniformDepth[operand->id] + 1);
      uniformDepth.push_back(depth);
      free.push_back(depth < kLongestChain || node->is<prim::View, prim::Index>());
    }
    return free;
  }

  bool mustStore(Value value) const {
    if (!value->is<prim::Map, prim::Check, prim::Gather, prim::Reduce>()) return true;
    const std::set<int>& uses = uses_[value->id];
    if (uses.size() != 1 || depth_[value->id] > kLongestChain) return true;
    const Context& context = contexts_[*uses.begin()];
    if (context.atCall && known_[value->id] == Known::WithWeights) return true;
    return context.needsMemory || (context.nested && value->is<prim::Reduce>());
  }

  void passToOperands(Value value) {
    for (const int use : uses_[value->id]) {
      for (size_t i = 0; i < value->operands.size(); ++i) {
        const int operand = value->operands[i]->id;
        int context = operandContext(value, i, use);
        // A region may run any number of times.
        if (region_[operand] != region_[value->id]) {
          context = add({.needsMemory = true, .atCall = contexts_[context].atCall});
        }
        uses_[operand].insert(context);
        depth_[operand] = std::max(depth_[operand], depth_[value->id] + 1);
      }
    }
  }

  int operandContext(Value value, size_t position, int use) {
    const bool gathered = value->is<prim::Gather>() && position == 0;
    if (!gathered && value->is<prim::Map, prim::Check, prim::Copy, prim::Gather>()) return use;
    if (isEffect(value)) return use;
    Context context = contexts_[use];
    if (gathered || value->is<prim::View>()) {
      const bool repeats =
          product(value->sizes()).hint() > product(value->operands[0]->sizes()).hint();
      context.needsMemory |= repeats;
    } else if (value->is<prim::Scatter>()) {
      // Indices are checked, by a kernel of their own, before anything is written.
      context.needsMemory = position >= 2;
    } else {
      context.nested = true;
      context.needsMemory |= value->is<prim::Attention>();
    }
    return add(context);
  }

  int add(const Context& context) {
    contexts_.push_back(context);
    return static_cast<int>(contexts_.size()) - 1;
  }

  const Graph& graph_;
  const std::vector<Known>& known_;
  std::vector<int> region_;
  std::vector<bool> stored_;
  std::vector<Context> contexts_;
  std::vector<std::set<int>> uses_;
  std::vector<int> depth_;
};

}  // namespace

std::vector<bool> chooseStored(const Graph& graph, const std::vector<Known>& known) {
  return Chooser(graph, known).run();
}

void limitReads(const Graph& graph, size_t most, std::vector<bool>& stored) {
  std::vector<std::set<int>> reads(graph.nodes.size());
  for (const auto& node : graph.nodes) {
    std::set<int>& own = reads[node->id];
    for (;;) {
      own.clear();
      for (const Value operand : node->operands) {
        if (stored[operand->id]) own.insert(operand->id);
        if (!stored[operand->id]) own.insert(reads[operand->id].begin(), reads[operand->id].end());
      }
      if (own.size() <= most) break;
      const auto saving = [&](Value value) {
        return stored[value->id] ? 0 : reads[value->id].size();
      };
      const Value widest = std::ranges::max(node->operands, {}, saving);
      if (saving(widest) <= 1) break;
      stored[widest->id] = true;
    }
  }
}

}  // namespace ferrule::kernel

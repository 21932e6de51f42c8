#include "kernel/plan/plan.h"

#include <algorithm>
#include <ostream>

#include "kernel/plan/arena.h"
#include "kernel/plan/steps.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

template <typename T>
void addOnce(std::vector<T>& list, const T& item) {
  if (std::ranges::find(list, item) == list.end()) list.push_back(item);
}

/// The nodes that a kernel computes and those that it loads, operands first.
class Contents {
 public:
  Contents(const Plan& plan, const Kernel& kernel) : plan_(plan) {
    if (kernel.anchor != nullptr) visit(kernel.anchor, true);
    for (const Stage& stage : kernel.stages) visit(stage.value, stage.defines);
  }

  std::vector<Value> computed;
  std::vector<Value> loaded;

 private:
  void visit(Value value, bool defined) {
    if (!seen_.insert(value->id).second) return;
    if (!defined && plan_.isStored(value)) {
      loaded.push_back(value);
      return;
    }
    // A scatter's base is in its buffer already.
    const size_t first = value->is<prim::Scatter>() ? 1 : 0;
    for (size_t i = first; i < value->operands.size(); ++i) visit(value->operands[i], false);
    computed.push_back(value);
  }

  const Plan& plan_;
  std::set<int> seen_;
};

/// What the prepare entry computes and the main one reads has to outlive both.
void keepPrepared(const Graph& graph, Plan& plan) {
  std::set<int> needed;
  for (const Kernel& kernel : plan.kernels) {
    if (kernel.prepares) continue;
    for (const int buffer : buffersRead(plan, kernel)) needed.insert(buffer);
  }
  const std::vector<Known> known = whenKnown(graph);
  const std::vector<std::string> prints = fingerprints(graph);
  for (const auto& node : graph.nodes) {
    if (known[node->id] == Known::AtCall || !plan.isStored(node.get())) continue;
    const Storage& storage = plan.storageOf(node.get());
    Buffer& buffer = plan.buffers[storage.buffer];
    if (buffer.space == Buffer::Space::Input || !needed.contains(storage.buffer)) continue;
    buffer.space = Buffer::Space::Prepared;
    buffer.key += concat(prints[node->id], '@', storage.offset);
  }
}

/// The lines that a kernel computes, and the buffers in memory that it reads and writes.
void printUses(std::ostream& out, const Plan& plan, const Kernel& kernel) {
  std::vector<std::string> sources;
  for (const Value value : Contents(plan, kernel).computed) {
    // These are shared between lines, or only say how another line's result is laid out.
    if (value->is<prim::View, prim::Constant, prim::Index, prim::Copy>()) continue;
    if (!value->source.empty()) addOnce(sources, value->source);
  }
  for (const std::string& source : sources) out << "  source " << source << '\n';
  const auto print = [&](std::string_view verb, const std::vector<int>& buffers) {
    for (const int id : buffers) {
      if (kernel.local.contains(id)) continue;
      const Buffer& buffer = plan.buffers[id];
      out << "  " << verb << " b" << id << ' ' << buffer.elements.hint() * byteSize(buffer.dtype);
      if (buffer.space == Buffer::Space::Input) out << " input " << buffer.position;
      if (buffer.space == Buffer::Space::Output) out << " output " << buffer.position;
      out << '\n';
    }
  };
  std::vector<int> written;
  for (const Stage& stage : kernel.stages) addOnce(written, stage.destination.buffer);
  print("reads", buffersRead(plan, kernel));
  print("writes", written);
}

int64_t typicalArenaBytes(const Plan& plan) {
  int64_t bytes = 0;
  for (const Arena::Slot& slot : planArena(plan, false).slots) bytes += slot.typicalBytes();
  return bytes;
}

}  // namespace

const Storage& Plan::storageOf(Value value) const {
  const std::optional<Storage>& found = storage[value->id];
  FERRULE_CHECK(found.has_value(), "%", value->id, " is not stored");
  return *found;
}

bool Limits::allows(const Plan& plan, const Kernel& kernel) const {
  return !buffers || buffersUsed(plan, kernel).size() <= *buffers;
}

Plan makePlan(const Graph& graph, const Limits& limits) {
  const std::vector<Known> known = whenKnown(graph);
  std::vector<bool> stored = chooseStored(graph, known);
  if (limits.buffers) limitReads(graph, *limits.buffers - 1, stored);
  Plan plan = assignStorage(graph, known, stored);
  keepPrepared(graph, plan);
  std::ranges::stable_partition(plan.kernels, &Kernel::prepares);
  fuseEpilogues(plan, limits);
  fuseRows(plan, limits);
  writeInPlace(plan);
  return plan;
}

std::vector<int> buffersRead(const Plan& plan, const Kernel& kernel) {
  std::vector<int> buffers;
  for (const Value value : Contents(plan, kernel).loaded) {
    addOnce(buffers, plan.storageOf(value).buffer);
  }
  return buffers;
}

std::vector<int> buffersUsed(const Plan& plan, const Kernel& kernel) {
  std::vector<int> buffers = buffersRead(plan, kernel);
  for (const Stage& stage : kernel.stages) addOnce(buffers, stage.destination.buffer);
  std::erase_if(buffers, [&](int buffer) { return kernel.local.contains(buffer); });
  return buffers;
}

bool mayFail(const Plan& plan, const Kernel& kernel) {
  return std::ranges::any_of(Contents(plan, kernel).computed, [](Value value) {
    return value->is<prim::Check>() || isEffect(value) || isSparse(value);
  });
}

std::string describe(const Plan& plan, const Kernel& kernel) {
  std::vector<std::string> names;
  for (const Value value : Contents(plan, kernel).computed) {
    if (value->is<prim::View, prim::Constant, prim::Index, prim::Copy>()) continue;
    const std::string text = concat(value->primitive);
    std::string word = text.substr(0, text.find(' '));
    if (value->is<prim::Matmul, prim::Convolution>() && isNarrow(value->operands[1]->dtype())) {
      word += value->operands[1]->dtype() == DType::I8 ? "_int8" : "_bf16";
    }
    addOnce(names, word);
  }
  const Value main = kernel.anchor != nullptr ? kernel.anchor : kernel.stages.back().value;
  std::string text = concat(names.empty() ? "copy" : join(names, "+"), ' ', main->type);
  if (isContraction(main)) text += concat(" from [", join(main->operands[0]->sizes()), ']');
  return main->source.empty() ? text : concat(text, ' ', main->source);
}

// python/ferrule/_plan.py reads this text. Sizes are in bytes, at the symbols' hints.
std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  out << "arena " << typicalArenaBytes(plan) << '\n';
  for (const Kernel& kernel : plan.kernels) {
    out << (kernel.prepares ? "prepare " : "kernel ") << describe(plan, kernel) << '\n';
    if (kernel.anchor == nullptr && kernel.stages.size() > 1)
      out << "  rows " << kernel.rows << '\n';
    for (const Stage& stage : kernel.stages) {
      const int buffer = stage.destination.buffer;
      out << (kernel.local.contains(buffer) ? "  local b" : "  b") << buffer << '['
          << stage.destination.offset << "] = %" << stage.value->id << '\n';
    }
    printUses(out, plan, kernel);
  }
  return out;
}

}  // namespace ferrule::kernel

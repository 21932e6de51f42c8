#include <algorithm>
#include <map>
#include <ranges>

#include "kernel/plan/accesses.h"
#include "kernel/plan/steps.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

constexpr int kNone = -1;

std::vector<int> rowMajor(Value value) { return axisRange(0, value->rank()); }

bool hasOwnSchedule(Value value) {
  return isContraction(value) || isSparse(value) ||
         value->is<prim::Scan, prim::Sort, prim::Sweep>();
}

/// The offset of each element when the axes are nested in this order.
Expr denseOffset(Value value, const std::vector<int>& order) {
  Expr offset;
  for (const int axis : order) {
    offset = offset * value->size(axis) + Expr::variable(axis, value->size(axis));
  }
  return offset;
}

/// By node id, whether a Scatter is the last reader of its base and reads it only as its base.
std::vector<bool> lastReaders(const Graph& graph, const std::vector<bool>& stored) {
  const int end = static_cast<int>(graph.nodes.size());
  std::vector<int> lastRead(end, kNone);
  std::vector<int> lastAsBase(end, kNone);
  for (const Graph::Output& output : graph.outputs) lastRead[output.value->id] = end;
  for (const Graph::Update& update : graph.updates) lastRead[update.value->id] = end;
  for (const auto& node : std::views::reverse(graph.nodes)) {
    // A copy of rows may turn out to be its source's memory.
    const bool readsLater = !stored[node->id] || node->is<prim::Copy>();
    const int time =
        readsLater ? std::max({node->id, lastRead[node->id], lastAsBase[node->id]}) : node->id;
    for (size_t i = 0; i < node->operands.size(); ++i) {
      int& last =
          (i == 0 && node->is<prim::Scatter>() ? lastAsBase : lastRead)[node->operands[i]->id];
      last = std::max(last, time);
    }
  }
  const std::vector<int> region = regions(graph);
  std::vector<bool> result(end, false);
  for (const auto& node : graph.nodes) {
    if (!node->is<prim::Scatter>()) continue;
    const int base = node->operands[0]->id;
    result[node->id] = stored[base] && lastRead[base] < node->id && lastAsBase[base] == node->id &&
                       region[base] == region[node->id];
  }
  return result;
}

class Assigner {
 public:
  Assigner(const Graph& graph, const std::vector<Known>& known, const std::vector<bool>& stored)
      : graph_(graph),
        known_(known),
        stored_(stored),
        inPlace_(lastReaders(graph, stored)),
        output_(graph.nodes.size(), kNone) {}

  Plan run() {
    plan_.storage.resize(graph_.nodes.size());
    for (const Graph::Input& input : graph_.inputs) {
      inputs_.push_back(external(Buffer::Space::Input, inputs_.size(), input.type, input.strides));
      plan_.buffers[inputs_.back().buffer].isWeight = input.weight;
    }
    for (const auto& [value, strides] : graph_.outputs) {
      outputs_.push_back(external(Buffer::Space::Output, outputs_.size(), value->type, strides));
    }
    chooseDestinations();
    for (const auto& node : graph_.nodes) {
      if (stored_[node->id]) place(node.get());
    }
    for (size_t i = 0; i < outputs_.size(); ++i) copy(graph_.outputs[i].value, outputs_[i]);
    for (const Graph::Update& update : graph_.updates) copy(update.value, inputs_[update.input]);
    return std::move(plan_);
  }

 private:
  Storage external(Buffer::Space space, size_t position, const TensorType& type,
                   const Shape& strides) {
    plan_.buffers.push_back({space, static_cast<int>(position), type.dtype, product(type.sizes)});
    return {static_cast<int>(plan_.buffers.size()) - 1, dot(axisVariables(type.sizes), strides)};
  }

  Storage temporary(Value value, const std::vector<int>& order) {
    const Expr elements = product(value->sizes());
    plan_.buffers.push_back({.dtype = value->dtype(),
                             .elements = elements,
                             .measured = !measuredSymbols(graph_, elements).empty()});
    return {static_cast<int>(plan_.buffers.size()) - 1, denseOffset(value, order)};
  }

  Storage cell(int number, Value value) {
    Storage storage = temporary(value, rowMajor(value));
    plan_.buffers[storage.buffer].cell = number;
    return storage;
  }

  /// Returns the storage that the effect writes.
  Storage perform(Value effect) {
    const Value operand = effect->operands[0];
    const auto* assign = effect->as<prim::Assign>();
    const Storage storage = assign != nullptr ? cell(assign->cell, effect) : temporary(effect, {});
    if (assign == nullptr || !operand->is<prim::Undefined>()) {
      add({assign != nullptr ? nullptr : effect, {{operand, storage}}}, effect);
    }
    return storage;
  }

  bool prepares(Value value) const { return known_[value->id] != Known::AtCall; }

  /// The first of a chain of scatters that write in place, or the value that they start from.
  Value chainStart(Value value) const {
    while (inPlace_[value->id]) value = value->operands[0];
    return value;
  }

  /// Decides which scatters write in place and which values are computed straight into an output.
  void chooseDestinations() {
    std::vector<bool> updatesItsBase(graph_.nodes.size(), false);
    for (const Graph::Update& update : graph_.updates) {
      const auto* input = chainStart(update.value)->as<prim::Input>();
      if (input == nullptr || input->position != update.input) continue;
      updatesItsBase[chainStart(update.value)->id] = true;
    }
    for (const auto& node : graph_.nodes) {
      if (!inPlace_[node->id]) continue;
      const Value base = node->operands[0];
      const bool writable = !base->is<prim::Input>() || updatesItsBase[base->id];
      inPlace_[node->id] = writable && prepares(base) == prepares(node.get());
    }
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      const Value start = chainStart(graph_.outputs[i].value);
      if (!prepares(start)) output_[start->id] = static_cast<int>(i);
    }
    for (const auto& node : graph_.nodes) {
      if (!isOutputOfItsSource(node.get())) continue;
      const Storage& output = outputs_[output_[node->id]];
      const Value source = node->operands[0];
      insideOutput_.emplace(source, Storage{output.buffer, denseOffset(source, rowMajor(source))});
    }
  }

  /// Whether an output is a view that holds just the memory of its source, stored row-major.
  bool isOutputOfItsSource(Value value) const {
    const auto* view = value->as<prim::View>();
    const int output = output_[value->id];
    if (view == nullptr || output == kNone || graph_.outputs[output].value != value) return false;
    const Value source = value->operands[0];
    const bool movable = stored_[source->id] && !prepares(source) && output_[source->id] == kNone &&
                         (isContraction(source) || source->is<prim::Map>()) &&
                         !isOverwritten(source);
    return movable && product(source->sizes()) == product(value->sizes()) &&
           dot(view->index, denseStrides(source->sizes())) == outputs_[output].offset;
  }

  bool isOverwritten(Value value) const {
    return std::ranges::any_of(graph_.nodes, [&](const auto& node) {
      return inPlace_[node->id] && node->operands[0] == value;
    });
  }

  /// Follows the layout of what the value mostly reads, so that its loop runs along memory.
  std::vector<int> naturalOrder(Value value, bool defines) {
    const std::vector<Expr> axes = axisVariables(value->sizes());
    return orderByStep(axes, Accesses(plan_, names_, value, axes, defines).mainOffset());
  }

  std::vector<int> chooseOrder(Value value) {
    if (hasOwnSchedule(value)) return rowMajor(value);
    if (value->is<prim::Scatter>()) {
      const bool filled = value->operands[0]->is<prim::Constant, prim::Undefined>();
      const Value model = value->operands[filled ? 1 : 0];
      return model->rank() == value->rank() ? naturalOrder(model, false) : rowMajor(value);
    }
    const auto* copy = value->as<prim::Copy>();
    if (copy != nullptr && !copy->rowsOnly) return rowMajor(value);
    std::vector<int> order = naturalOrder(value, true);
    if (copy != nullptr && !(copy->orColumns && order.back() == value->rank() - 2)) {
      std::ranges::stable_partition(order, [&](int axis) { return axis != value->rank() - 1; });
    }
    return order;
  }

  /// Where the source of a copy of rows already lies, if its rows are contiguous there.
  std::optional<Storage> contiguousSource(Value value) const {
    const auto* copy = value->as<prim::Copy>();
    if (copy == nullptr || !copy->rowsOnly) return std::nullopt;
    Value source = value->operands[0];
    std::vector<Expr> index = axisVariables(value->sizes());
    if (const auto* view = source->as<prim::View>(); view != nullptr && !plan_.isStored(source)) {
      index = view->index;
      source = source->operands[0];
    }
    if (!plan_.isStored(source)) return std::nullopt;
    const Storage& storage = plan_.storageOf(source);
    const Storage seen{storage.buffer, storage.at(index)};
    const bool contiguous = value->size(-1) == 1 ||
                            seen.offset.stride(value->rank() - 1) == Expr(1) ||
                            (copy->orColumns && seen.offset.stride(value->rank() - 2) == Expr(1));
    return contiguous ? std::optional(seen) : std::nullopt;
  }

  Storage chooseStorage(Value value) {
    if (inPlace_[value->id]) return plan_.storageOf(value->operands[0]);
    if (output_[value->id] != kNone) return outputs_[output_[value->id]];
    const auto inside = insideOutput_.find(value);
    return inside != insideOutput_.end() ? inside->second : temporary(value, chooseOrder(value));
  }

  void place(Value value) {
    std::optional<Storage>& storage = plan_.storage[value->id];
    if (const auto* input = value->as<prim::Input>()) {
      storage = inputs_[input->position];
      return;
    }
    if (const auto* contents = value->as<prim::Cell>()) storage = cell(contents->cell, value);
    if (isEffect(value)) storage = perform(value);
    if (!storage) storage = contiguousSource(value);
    if (storage) return;
    const Storage chosen = chooseStorage(value);
    storage = chosen;
    if (value->is<prim::View>() && plan_.isStored(value->operands[0]) &&
        plan_.storageOf(value->operands[0]).buffer == chosen.buffer) {
      return;
    }
    if (value->is<prim::Scatter>()) {
      scatter(value, chosen);
    } else if (value->is<prim::Byproduct>()) {
      const auto kernel = std::ranges::find(plan_.kernels, value->operands[0], &Kernel::anchor);
      FERRULE_CHECK(kernel != plan_.kernels.end(), "%", value->id, " is a byproduct of no kernel");
      kernel->stages.push_back({value, chosen, true});
    } else if (hasOwnSchedule(value)) {
      add({value, {{value, chosen, true}}, axisVariables(value->sizes())}, value);
    } else if (!value->is<prim::Undefined>()) {
      add({nullptr, {{value, chosen, true}}}, value);
    }
  }

  void scatter(Value value, const Storage& storage) {
    const Value base = value->operands[0];
    const Value updates = value->operands[1];
    if (!inPlace_[value->id] && !base->is<prim::Undefined>())
      add({nullptr, {{base, storage}}}, value);
    const prim::Scatter& how = *value->as<prim::Scatter>();
    std::vector<Expr> index;
    for (int axis = 0; axis < value->rank(); ++axis) {
      const auto position = staticIndex(value->operands[axis + 2], axisVariables(updates->sizes()),
                                        value->size(axis));
      if (position) index.push_back(*position);
    }
    if (how.unique && !how.combine && index.size() == value->sizes().size()) {
      add({nullptr, {{updates, {storage.buffer, storage.at(index)}}}}, value);
    } else {
      add({value, {{updates, storage}}}, value);
    }
  }

  void add(Kernel kernel, Value result) {
    kernel.prepares = prepares(result);
    plan_.kernels.push_back(std::move(kernel));
  }

  void copy(Value value, const Storage& destination) {
    if (value->is<prim::Undefined>() || plan_.storageOf(value).buffer == destination.buffer) return;
    const bool updates = plan_.buffers[destination.buffer].space == Buffer::Space::Input;
    plan_.kernels.push_back({.stages = {{value, destination}}, .updates = updates});
  }

  const Graph& graph_;
  const std::vector<Known>& known_;
  const std::vector<bool>& stored_;
  std::vector<bool> inPlace_;
  std::vector<int> output_;
  std::map<Value, Storage> insideOutput_;
  std::vector<Storage> inputs_;
  std::vector<Storage> outputs_;
  Variables names_;
  Plan plan_;
};

}  // namespace

Plan assignStorage(const Graph& graph, const std::vector<Known>& known,
                   const std::vector<bool>& stored) {
  return Assigner(graph, known, stored).run();
}

}  // namespace ferrule::kernel

#include <algorithm>
#include <map>

#include "kernel/plan/accesses.h"
#include "kernel/plan/steps.h"

namespace ferrule::kernel {
namespace {

/// Given the element of `anchor` that each element of a stage reads, the reverse mapping. There is
/// one if the stage sees the anchor through reshapes and permutations.
std::optional<std::vector<Expr>> invert(Value anchor, const std::vector<Expr>& variables,
                                        const std::vector<Expr>& read, Variables& names) {
  const Shape strides = denseStrides(anchor->sizes());
  Domain domain(variables, variables, {dot(read, strides)});
  domain.splitDivisions(names);
  const Expr flat = domain.offsets.front();
  std::vector<Expr> nested;
  Shape extents;
  for (const int position : orderByStep(domain.loops, flat)) {
    nested.push_back(domain.loops[position]);
    extents.push_back(extentOf(nested.back()));
  }
  const bool bijective =
      flat == dot(nested, denseStrides(extents)) && product(extents) == product(anchor->sizes());
  if (!bijective) return std::nullopt;
  const std::vector<Expr> parts = unflatten(dot(axisVariables(anchor->sizes()), strides), extents);
  std::map<int, Expr> values;
  for (size_t i = 0; i < nested.size(); ++i) values.emplace(idOf(nested[i]), parts[i]);
  for (Expr& expr : domain.index) expr = expr.substitute(values);
  return domain.index;
}

class Fuser {
 public:
  Fuser(Plan& plan, const Limits& limits)
      : plan_(plan), limits_(limits), readers_(plan.buffers.size(), 0) {
    for (const Kernel& kernel : plan.kernels) {
      for (const int buffer : buffersRead(plan, kernel)) ++readers_[buffer];
    }
  }

  void run() {
    for (size_t i = 0; i < plan_.kernels.size(); ++i) {
      const Value anchor = plan_.kernels[i].anchor;
      if (anchor == nullptr) {
        absorbProducer(i);
      } else if (isContraction(anchor)) {
        producers_.emplace(anchor, i);
      } else if (anchor->is<prim::Begin, prim::End>()) {
        producers_.clear();
      }
    }
    std::erase_if(plan_.kernels, [](const Kernel& kernel) { return kernel.stages.empty(); });
  }

 private:
  /// Whether the producer can wait until the consumer runs, and nothing else needs its result.
  bool movable(size_t producer, size_t consumer) const {
    const int result = plan_.kernels[producer].stages.front().destination.buffer;
    if (readers_[result] != 1 || plan_.buffers[result].space != Buffer::Space::Temporary)
      return false;
    std::vector<int> needed = buffersRead(plan_, plan_.kernels[producer]);
    needed.push_back(result);
    for (size_t i = producer + 1; i < plan_.kernels.size(); ++i) {
      for (const Stage& stage : plan_.kernels[i].stages) {
        const int written = stage.destination.buffer;
        const bool clobbers =
            i <= consumer ? std::ranges::count(needed, written) != 0 : written == result;
        if (clobbers) return false;
      }
    }
    return true;
  }

  void absorbProducer(size_t position) {
    Kernel& kernel = plan_.kernels[position];
    const Stage& stage = kernel.stages.front();
    const std::vector<Expr> variables = names_.fresh(stage.value->sizes());
    Accesses accesses(plan_, names_, stage.value, variables, stage.defines);
    if (accesses.reduces()) return;
    // The latest contraction is tried first, since that delays it least.
    std::ranges::sort(accesses.reads, std::greater(),
                      [](const auto& read) { return read.value->id; });
    for (const Accesses::Read& read : accesses.reads) {
      const auto producer = producers_.find(read.value);
      if (producer == producers_.end() || !movable(producer->second, position)) continue;
      const int result = plan_.storageOf(read.value).buffer;
      const auto sameBuffer = [&](const auto& other) {
        return plan_.storageOf(other.value).buffer == result;
      };
      if (std::ranges::count_if(accesses.reads, sameBuffer) != 1) continue;
      if (!limits_.allows(plan_, {read.value, kernel.stages})) continue;
      if (auto index = invert(read.value, variables, read.index, names_)) {
        kernel.anchor = read.value;
        kernel.epilogueIndex = std::move(*index);
        plan_.kernels[producer->second].stages.clear();
        producers_.erase(producer);
        return;
      }
    }
  }

  Plan& plan_;
  const Limits& limits_;
  std::vector<int> readers_;
  std::map<Value, size_t> producers_;
  Variables names_;
};

}  // namespace

void fuseEpilogues(Plan& plan, const Limits& limits) { Fuser(plan, limits).run(); }

}  // namespace ferrule::kernel

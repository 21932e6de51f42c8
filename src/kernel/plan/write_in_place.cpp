// The new contents of an input start out in a temporary, and a last kernel copies them. Where that
// makes no difference, they are computed straight into the input.
#include <algorithm>

#include "kernel/plan/accesses.h"
#include "kernel/plan/steps.h"

namespace ferrule::kernel {
namespace {

bool holds(const std::vector<int>& buffers, int buffer) {
  return std::ranges::find(buffers, buffer) != buffers.end();
}

/// Whether the kernel reads each element of the input only just before stage `writer` replaces it.
bool readsOnlyWhatItReplaces(const Plan& plan, const Kernel& kernel, size_t writer,
                             const Storage& input) {
  if (!holds(buffersRead(plan, kernel), input.buffer)) return true;
  // An epilogue may run twice on one element.
  if (kernel.anchor != nullptr) return false;
  const Stage& written = kernel.stages[writer];
  Variables names;
  for (size_t i = 0; i < kernel.stages.size(); ++i) {
    const Stage& stage = kernel.stages[i];
    const std::vector<Expr> index = names.fresh(stage.value->sizes());
    const bool alike = i <= writer && stage.value->sizes() == written.value->sizes() &&
                       stage.destination.offset == written.destination.offset;
    for (const auto& read : Accesses(plan, names, stage.value, index, stage.defines).reads) {
      if (plan.storageOf(read.value).buffer != input.buffer) continue;
      if (!alike || read.offset != input.at(index)) return false;
    }
  }
  return true;
}

/// Tries to do without the kernel at `position`, which copies a temporary to an input.
bool dropCopy(Plan& plan, size_t position) {
  const Value value = plan.kernels[position].stages.front().value;
  const Storage input = plan.kernels[position].stages.front().destination;
  const Storage temporary = plan.storageOf(value);
  const auto sharesBuffer = [&](const std::optional<Storage>& other) {
    return other && other->buffer == temporary.buffer;
  };
  if (plan.buffers[temporary.buffer].space != Buffer::Space::Temporary ||
      std::ranges::count_if(plan.storage, sharesBuffer) != 1) {
    return false;
  }
  // The schedules of other readers, and the rows of a kernel, rely on the layout.
  const bool sameLayout = temporary.offset == input.offset;
  for (size_t i = plan.kernels.size(); i-- > 0;) {
    if (i == position) continue;
    Kernel& kernel = plan.kernels[i];
    // A call that fails leaves its inputs as they were.
    if (mayFail(plan, kernel)) return false;
    const auto stage = std::ranges::find_if(kernel.stages, [&](const Stage& candidate) {
      return candidate.destination.buffer == temporary.buffer;
    });
    if (stage == kernel.stages.end()) {
      const std::vector<int> used = buffersUsed(plan, kernel);
      if (holds(used, input.buffer) || (!sameLayout && holds(used, temporary.buffer))) return false;
      continue;
    }
    const bool plain = kernel.anchor == nullptr || isContraction(kernel.anchor);
    const bool alone = kernel.anchor == nullptr && kernel.stages.size() == 1;
    if (!plain || kernel.prepares || stage->value != value || !(sameLayout || alone) ||
        !readsOnlyWhatItReplaces(plan, kernel, stage - kernel.stages.begin(), input)) {
      return false;
    }
    plan.storage[value->id] = stage->destination = input;
    return true;
  }
  return false;
}

}  // namespace

void writeInPlace(Plan& plan) {
  for (size_t i = plan.kernels.size(); i-- > 0;) {
    const Kernel& kernel = plan.kernels[i];
    if (kernel.updates && kernel.anchor == nullptr && dropCopy(plan, i)) {
      plan.kernels.erase(plan.kernels.begin() + static_cast<ptrdiff_t>(i));
    }
  }
}

}  // namespace ferrule::kernel

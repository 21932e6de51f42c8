#include <algorithm>
#include <map>

#include "kernel/plan/accesses.h"
#include "kernel/plan/rows.h"
#include "kernel/plan/steps.h"

namespace ferrule::kernel {
namespace {

constexpr size_t kMostStages = 12;
/// Shorter rows leave vector lanes idle, and longer ones leave the cache.
constexpr int64_t kShortestRow = 16;
constexpr int64_t kLongestRow = 1 << 16;
/// Fewer rows leave threads idle, which matters only above `kSmallWork`.
constexpr int64_t kFewestRows = 16;
constexpr int64_t kSmallWork = 1 << 16;

bool isPlainLoop(const Kernel& kernel) {
  return kernel.anchor == nullptr && kernel.stages.front().defines;
}

/// Whether the stages can run row by row, and gain from it.
bool fitsRows(const Plan& plan, const Limits& limits, const std::vector<Stage>& stages,
              const Expr& rows) {
  Variables names;
  const Expr row = names.fresh(rows);
  std::map<int, Expr> rowSizes;
  Expr work;
  int64_t longest = 0;
  for (const Stage& stage : stages) {
    const std::optional<Row> elements = rowOf(stage, row, rows, names);
    if (!elements) return false;
    const Accesses accesses(plan, names, stage.value, elements->index, stage.defines);
    for (const Accesses::Read& read : accesses.reads) {
      const auto written = rowSizes.find(plan.storageOf(read.value).buffer);
      // An offset that is in bounds for every row, and moves with the row, stays within it.
      if (written == rowSizes.end() || rows == 1) continue;
      if (read.offset.stride(idOf(row)) != written->second) return false;
    }
    const int64_t size = elements->size.hint();
    const bool lanesAlongRow = accesses.reduces() && !accesses.reducesAlongMemory();
    if (size > kLongestRow || (lanesAlongRow && size < kShortestRow)) return false;
    rowSizes.emplace(stage.destination.buffer, elements->size);
    work = work + elements->size * accesses.cost();
    longest =
        std::max(longest, accesses.reduces() ? (elements->size * accesses.cost()).hint() : size);
  }
  if (provablyLessEqual(rows * work, kSmallWork)) return true;
  return (longest >= kShortestRow || limits.fusesShortRows) &&
         !provablyLessEqual(rows + 1, kFewestRows);
}

bool tryToAppend(const Plan& plan, const Limits& limits, Kernel& group, const Kernel& next) {
  if (!isPlainLoop(group) || !isPlainLoop(next) || group.prepares != next.prepares) return false;
  if (group.stages.size() >= kMostStages) return false;
  const std::vector<int> read = buffersRead(plan, next);
  const auto feedsNext = [&](const Stage& stage) {
    return std::ranges::count(read, stage.destination.buffer) != 0;
  };
  if (std::ranges::none_of(group.stages, feedsNext)) return false;
  std::vector<Stage> stages = group.stages;
  stages.push_back(next.stages.front());
  if (!limits.allows(plan, {nullptr, stages})) return false;
  for (const Expr& rows : rowCounts(stages.back())) {
    if (!fitsRows(plan, limits, stages, rows)) continue;
    group.stages = std::move(stages);
    group.rows = rows;
    return true;
  }
  return false;
}

void findLocalBuffers(Plan& plan, const Limits& limits) {
  std::vector<int> users(plan.buffers.size(), 0);
  for (const Kernel& kernel : plan.kernels) {
    for (const int buffer : buffersUsed(plan, kernel)) ++users[buffer];
  }
  for (Kernel& kernel : plan.kernels) {
    if (kernel.stages.size() == 1) continue;
    std::optional<int64_t> room = limits.localBytes;
    for (const Stage& stage : kernel.stages) {
      const int buffer = stage.destination.buffer;
      const bool temporary = plan.buffers[buffer].space == Buffer::Space::Temporary;
      if (!temporary || users[buffer] != 1) continue;
      if (room) {
        const auto row = exactDiv(plan.buffers[buffer].elements, kernel.rows);
        const int64_t bytes =
            row && row->constant() ? row->offset() * byteSize(stage.value->dtype()) : *room + 1;
        if (kernel.anchor != nullptr || bytes > *room) continue;
        *room -= bytes;
      }
      kernel.local.insert(buffer);
    }
  }
}

}  // namespace

void fuseRows(Plan& plan, const Limits& limits) {
  std::vector<Kernel> fused;
  for (Kernel& kernel : plan.kernels) {
    if (fused.empty() || !tryToAppend(plan, limits, fused.back(), kernel))
      fused.push_back(std::move(kernel));
  }
  plan.kernels = std::move(fused);
  findLocalBuffers(plan, limits);
}

}  // namespace ferrule::kernel

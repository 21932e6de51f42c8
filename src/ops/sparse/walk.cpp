#include "ops/sparse/walk.h"

#include <algorithm>

#include "ops/lower/positions.h"
#include "ops/sparse/rearrange.h"

namespace ferrule::ops {
namespace {

/// Sorted in this order, and otherwise as near to its own format as may be.
Sparse inOrder(const Sparse& x, const std::vector<int>& order, const Shape& block) {
  const int denseLevels = x.format.order == order ? x.format.denseLevels : 0;
  return ordered(x, {order, denseLevels, block}, anyCount(x.count()));
}

bool samePattern(const Sparse& a, const Sparse& b) {
  return a.format == b.format && a.positions.value() == b.positions.value() &&
         std::ranges::equal(a.coordinates, b.coordinates, {}, &Tensor::value, &Tensor::value);
}

}  // namespace

Walked walked(const Sparse& x, const std::vector<int>& loops) {
  using enum Layout::Format;
  Walked result{{}, x.positions.value(), {}};
  for (int level = 0; level < x.format.rank(); ++level) {
    const int first = x.format.denseLevels;
    result.layout.levels.push_back(
        {level < first ? Dense : (level == first ? Compressed : Singleton), loops.at(level)});
  }
  for (const Tensor& coordinate : x.coordinates) result.coordinates.push_back(coordinate.value());
  return result;
}

std::pair<Sparse, Sparse> aligned(const Sparse& a, const Sparse& b, const Format& format,
                                  bool unites, const Measurer& measure) {
  const Sparse left = inOrder(a, format.order, format.block);
  const Sparse right = inOrder(b, format.order, format.block);
  if (samePattern(left, right)) return {left, right};
  const std::vector<int> loops = axisRange(0, format.rank());
  const Visits visits = coiterate(a.values.builder(), {walked(left, loops), walked(right, loops)},
                                  left.levelExtents(), unites,
                                  [&](Value count) { return measure(a.values.with(count)); });
  std::vector<Tensor> coordinates;
  coordinates.reserve(visits.coordinates.size());
  for (const Value coordinate : visits.coordinates)
    coordinates.push_back(a.values.with(coordinate));
  const auto onVisits = [&](const Sparse& x, Value numbers) {
    const Tensor entries = x.values.with(numbers);
    Tensor values = take(x.values, 0, entries);
    if (unites) values = select(less(entries, 0).along(0, values.rank()), 0, values);
    Sparse result = listOf(left.grid, coordinates, values);
    result.format = {format.order, 0, format.block};
    result.sorted = result.distinct = true;
    return result;
  };
  return {onVisits(left, visits.entries[0]), onVisits(right, visits.entries[1])};
}

Visits meet(std::vector<Sparse>& tensors, const std::vector<std::string>& labels,
            std::string& loops) {
  Shape extents;
  std::vector<Walked> walks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    Sparse& x = tensors[i];
    const std::string& own = labels[i];
    const auto loopOf = [&](int axis) { return static_cast<int>(loops.find(own[axis])); };
    std::vector<int> order = x.format.order;
    for (const int axis : order) {
      if (loops.find(own[axis]) != loops.npos) continue;
      loops += own[axis];
      extents.push_back(x.grid[axis]);
    }
    std::ranges::sort(order, {}, loopOf);
    x = inOrder(x, order, {});
    std::ranges::transform(order, order.begin(), loopOf);
    walks.push_back(walked(x, order));
  }
  return coiterate(tensors.front().values.builder(), walks, extents, /*unites=*/false);
}

}  // namespace ferrule::ops

#include "runtime/overlap.h"

#include "runtime/checked.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

int64_t byteStride(const DLTensor& tensor, size_t axis) {
  return checkedMul(strideOf(tensor, axis), tensor.dtype.bits / 8);
}

int64_t magnitude(int64_t value) { return value < 0 ? checkedMul(value, -1) : value; }

struct Interval {
  int64_t begin = 0;
  int64_t length = 0;
};

/// The addresses that a tensor covers, leaving out the axes that step by a multiple of `period`.
/// A period of 0 leaves out none.
Interval footprint(const DLTensor& tensor, int64_t period) {
  Interval interval{reinterpret_cast<intptr_t>(dataOf(tensor)), tensor.dtype.bits / 8};
  for (size_t axis = 0; axis < sizesOf(tensor).size(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = byteStride(tensor, axis);
    if (period != 0 && stride % period == 0) continue;
    const int64_t reach = checkedMul(stride, tensor.shape[axis] - 1);
    if (reach < 0) interval.begin = checkedAdd(interval.begin, reach);
    interval.length = checkedAdd(interval.length, magnitude(reach));
  }
  return interval;
}

int64_t distance(const Interval& from, const Interval& to) {
  return checkedAdd(to.begin, checkedMul(from.begin, -1));
}

/// Whether the tensors take turns, as two ranges of columns of one matrix do: modulo one of `a`'s
/// strides, their addresses are apart.
bool interleaved(const DLTensor& a, const DLTensor& b) {
  for (size_t axis = 0; axis < sizesOf(a).size(); ++axis) {
    const int64_t period = a.shape[axis] == 1 ? 0 : magnitude(byteStride(a, axis));
    if (period == 0) continue;
    const Interval first = footprint(a, period);
    const Interval second = footprint(b, period);
    const int64_t remainder = distance(first, second) % period;
    const int64_t gap = remainder < 0 ? remainder + period : remainder;
    if (first.length <= gap && second.length <= period - gap) return true;
  }
  return false;
}

}  // namespace

bool mayOverlapItself(const DLTensor& tensor) {
  if (isEmpty(tensor)) return false;
  const auto sizes = sizesOf(tensor);
  // Each axis must step past all that the axes with smaller strides can reach.
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    const int64_t stride = magnitude(strideOf(tensor, axis));
    int64_t reach = 0;
    for (size_t other = 0; other < sizes.size(); ++other) {
      const int64_t step = sizes[other] == 1 ? 0 : magnitude(strideOf(tensor, other));
      if (other == axis || step > stride) continue;
      reach = checkedAdd(reach, checkedMul(step, sizes[other] - 1));
    }
    if (stride <= reach) return true;
  }
  return false;
}

bool mayOverlap(const DLTensor& a, const DLTensor& b) {
  if (isEmpty(a) || isEmpty(b)) return false;
  const Interval first = footprint(a, 0);
  const Interval second = footprint(b, 0);
  const int64_t gap = distance(first, second);
  if (gap >= first.length || gap <= -second.length) return false;
  return !interleaved(a, b) && !interleaved(b, a);
}

}  // namespace ferrule::runtime

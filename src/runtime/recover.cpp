#include "runtime/recover.h"

#include <algorithm>
#include <cstring>

#include "runtime/checked.h"
#include "runtime/overlap.h"
#include "runtime/tensor.h"
#include "runtime/verify.h"

namespace ferrule::runtime {
namespace {

using Axis = Remnant::Axis;

constexpr size_t kMostAxes = 256;

template <size_t kBytes>
void copyRun(const Axis& axis, const std::byte* from, std::byte* to) {
  for (int64_t index = 0; index < axis.size; ++index) {
    std::memcpy(to + index * axis.weightStride, from + index * axis.preparedStride, kBytes);
  }
}

void copyBox(std::span<const Axis> axes, size_t bytes, const std::byte* from, std::byte* to) {
  if (axes.empty()) {
    std::memcpy(to, from, bytes);
    return;
  }
  const Axis& axis = axes.front();
  if (axes.size() == 1 && bytes == 2) return copyRun<2>(axis, from, to);
  if (axes.size() == 1 && bytes == 4) return copyRun<4>(axis, from, to);
  for (int64_t index = 0; index < axis.size; ++index) {
    copyBox(axes.subspan(1), bytes, from + index * axis.preparedStride,
            to + index * axis.weightStride);
  }
}

void expectInside(const Remnant& remnant, int64_t offset, int64_t Axis::* stride, int64_t bytes) {
  int64_t first = offset;
  int64_t end = checkedAdd(offset, remnant.bytes);
  for (const Axis& axis : remnant.axes) {
    if (axis.size < 1) failDamaged("a part of a weight is empty");
    int64_t& bound = axis.*stride < 0 ? first : end;
    bound = checkedAdd(bound, checkedMul(axis.size - 1, axis.*stride));
  }
  if (first < 0 || end > bytes || remnant.axes.size() > kMostAxes) {
    failDamaged("a part of a weight lies outside its buffer");
  }
}

void copyRemnant(const Program& program, Store& store, const Remnant& remnant,
                 const Subject& subject, std::span<std::byte> weight) {
  if (remnant.prepared >= program.prepared.size()) failDamaged("a weight lies in no packing");
  const auto packing = store.packing(program.prepared[remnant.prepared].key);
  if (!packing) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, " is not packed yet; prepare the program");
  }
  expectInside(remnant, remnant.weightOffset, &Axis::weightStride, std::ssize(weight));
  expectInside(remnant, remnant.preparedOffset, &Axis::preparedStride, std::ssize(*packing));
  copyBox(remnant.axes, remnant.bytes, packing->data() + remnant.preparedOffset,
          weight.data() + remnant.weightOffset);
}

}  // namespace

void recover(const Program& program, Store& store, std::string_view name, const DLTensor& tensor) {
  const Subject subject{"weight", name};
  const auto weight = std::ranges::find(program.weights, name, &Weight::name);
  const auto isOfWeight = [&](const Remnant& remnant) {
    return remnant.weight == weight - program.weights.begin();
  };
  if (weight == program.weights.end() || std::ranges::none_of(program.remnants, isOfWeight)) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, " cannot be recovered from these packings");
  }
  checkReadable(tensor, subject);
  checkType(tensor, weight->type, weight->sizes.size(), subject);
  if (!std::ranges::equal(sizesOf(tensor), weight->sizes) || mayOverlapItself(tensor)) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": expected distinct elements of sizes ",
                  weight->sizes, ", got sizes ", sizesOf(tensor), " and strides ",
                  stridesOf(tensor));
  }

  const int64_t elementBytes = weight->type.bits / 8;
  int64_t bytes = elementBytes;
  for (const int64_t size : weight->sizes) bytes = checkedMul(bytes, size);
  const bool direct = hasStrides(tensor, [&](size_t axis) { return weight->strides[axis]; });
  const os::Pages staging = direct ? os::Pages() : os::allocatePages(bytes);
  const std::span memory(direct ? dataOf(tensor) : staging.get(), bytes);
  for (const Remnant& remnant : program.remnants) {
    if (isOfWeight(remnant)) copyRemnant(program, store, remnant, subject, memory);
  }
  if (direct) return;

  Remnant whole{.bytes = static_cast<uint8_t>(elementBytes)};
  for (size_t axis = 0; axis < weight->sizes.size(); ++axis) {
    whole.axes.push_back({weight->sizes[axis], strideOf(tensor, axis) * elementBytes,
                          checkedMul(weight->strides[axis], elementBytes)});
  }
  expectInside(whole, 0, &Axis::preparedStride, bytes);
  copyBox(whole.axes, elementBytes, memory.data(), dataOf(tensor));
}

}  // namespace ferrule::runtime

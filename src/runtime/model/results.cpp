#include "runtime/model/results.h"

#include <algorithm>
#include <cstring>

#include "runtime/checked.h"
#include "runtime/gpu/device.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

/// Sizes depend on the call, so only now can the view be checked against what it views.
DLTensor placeIn(const DLTensor& base, DLTensor view, int64_t byteOffset) {
  const auto isNegative = [](int64_t number) { return number < 0; };
  bool inside = std::ranges::none_of(sizesOf(view), isNegative);
  view.data = dataOf(base);
  view.device = base.device;
  if (inside && isEmpty(view)) return view;
  for (size_t axis = 0; axis < sizesOf(view).size(); ++axis) {
    inside = inside && (view.shape[axis] == 1 || view.strides[axis] >= 0);
  }
  if (!inside || byteOffset < 0 || checkedAdd(byteOffset, extentOf(view)) > extentOf(base)) {
    throw Failure(FERRULE_UNSUPPORTED, "a result of sizes ", sizesOf(view),
                  " reaches outside the tensor of sizes ", sizesOf(base),
                  " that it views; return a clone from the model");
  }
  view.data = dataOf(base) + byteOffset;
  return view;
}

OwnedTensor makeNumbers(const Result& result, const Sizes& sizes) {
  std::vector<int64_t> numbers = sizes[result.sizes];
  if (result.type.code == kDLBool) numbers[0] = numbers[0] >= 0 ? 1 : 0;  // its first byte is read
  const int64_t count = std::ssize(numbers);
  const size_t rank = result.kind == Result::Kind::Numbers ? 1 : 0;
  return denseCopy(borrowedTensor(numbers.data(), dataType(result.type), {&count, rank}, {}));
}

}  // namespace

int64_t integerAt(const DLTensor& tensor, size_t position, void* stream) {
  const int width = tensor.dtype.bits / 8;
  const int64_t stride = position == 0 ? 0 : checkedMul(strideOf(tensor, 0), width);
  uint64_t bits = 0;
  std::byte* place = dataOf(tensor) + checkedMul(stride, static_cast<int64_t>(position));
  if (isMainMemory(tensor.device)) {
    std::memcpy(&bits, place, width);
  } else {
    gpu::Device::holding(tensor.device).download(stream, &bits, place, width);
  }
  const int unused = tensor.dtype.code == kDLInt ? 64 - tensor.dtype.bits : 0;
  return static_cast<int64_t>(bits << unused) >> unused;
}

OwnedTensor makeResult(const Result& result, std::span<const DLTensor> inputs,
                       std::span<const OwnedTensor> outputs, const Sizes& sizes, void* stream) {
  if (result.kind == Result::Kind::Output) {
    return shareTensor(outputs[result.index], outputs[result.index]->dl_tensor);
  }
  if (result.kind == Result::Kind::Number || result.kind == Result::Kind::Numbers) {
    return makeNumbers(result, sizes);
  }
  const std::vector<int64_t> shape = sizes[result.sizes];
  const std::vector<int64_t> strides = sizes[result.strides];
  const DLTensor view = borrowedTensor(nullptr, dataType(result.type), shape, strides);
  const int64_t offset = sizes[result.byteOffset];
  if (result.kind == Result::Kind::ViewOfInput) {
    const DLTensor source = placeIn(inputs[result.index], view, offset);
    if (isMainMemory(source.device)) return denseCopy(source);
    OwnedTensor copy = allocateTensor(source);
    gpu::Device::holding(source.device)
        .copy(stream, dataOf(copy->dl_tensor), dataOf(source), extentOf(source));
    return copy;
  }
  const OwnedTensor& owner = outputs[result.index];
  return shareTensor(owner, placeIn(owner->dl_tensor, view, offset));
}

}  // namespace ferrule::runtime

#include "runtime/tensor.h"

#include "runtime/checked.h"

namespace ferrule::runtime {
namespace {

/// No memory lies below this. Torch gives a view of a tensor without memory its offset as address.
constexpr uintptr_t kLowestAddress = 65536;

template <typename... Parts>
[[noreturn]] void refuse(const Subject& subject, const Parts&... parts) {
  throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": ", parts...);
}

}  // namespace

std::string deviceName(DLDevice device) {
  if (device.device_type == kDLCUDA) return toText("cuda:", device.device_id);
  return toText("DLPack device type ", static_cast<int>(device.device_type));
}

bool isMisaligned(const DLTensor& tensor) {
  const int bits = tensor.dtype.code == kDLComplex ? tensor.dtype.bits / 2 : tensor.dtype.bits;
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  return (address & (std::max(bits / 8, 1) - 1)) != 0 && !isEmpty(tensor);
}

void appendText(std::string& text, const Subject& subject) {
  text.append(subject.role).append(" '").append(subject.name).append("'");
}

std::string typeName(DLDataType type) {
  const std::string width =
      type.lanes == 1 ? toText(type.bits) : toText(type.bits, "x", type.lanes);
  switch (type.code) {
    case kDLInt:
      return "int" + width;
    case kDLUInt:
      return "uint" + width;
    case kDLFloat:
      return "float" + width;
    case kDLBfloat:
      return "bfloat" + width;
    case kDLComplex:
      return "complex" + width;
    case kDLBool:
      return width == "8" ? "bool" : "bool" + width;
    default:
      return toText("DLPack type ", type.code, " of width ", width);
  }
}

int64_t strideOf(const DLTensor& tensor, size_t axis) {
  if (tensor.strides != nullptr) return tensor.strides[axis];
  int64_t stride = 1;
  for (int64_t size : sizesOf(tensor).subspan(axis + 1)) stride = checkedMul(stride, size);
  return stride;
}

std::vector<int64_t> stridesOf(const DLTensor& tensor) {
  std::vector<int64_t> strides(tensor.ndim);
  for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] = strideOf(tensor, axis);
  return strides;
}

void checkReadable(const DLTensor& tensor, const Subject& subject, bool orOnGpu) {
  if (!orOnGpu && !isMainMemory(tensor.device)) {
    refuse(subject, "expected device cpu, got ", deviceName(tensor.device));
  }
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    refuse(subject, "the tensor has rank ", tensor.ndim, " and no sizes to match");
  }
  if (std::ranges::any_of(sizesOf(tensor), [](int64_t size) { return size < 0; })) {
    refuse(subject, "expected sizes of at least 0, got ", sizesOf(tensor));
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) < kLowestAddress && !isEmpty(tensor)) {
    refuse(subject, "expected a tensor with data, got one without");
  }
}

void checkType(const DLTensor& tensor, ElementType type, size_t rank, const Subject& subject) {
  if (tensor.dtype.code != type.code || tensor.dtype.bits != type.bits || tensor.dtype.lanes != 1) {
    refuse(subject, "expected dtype ", typeName({type.code, type.bits, 1}), ", got ",
           typeName(tensor.dtype));
  }
  if (sizesOf(tensor).size() != rank) {
    refuse(subject, "expected rank ", rank, ", got rank ", tensor.ndim, " with sizes ",
           sizesOf(tensor));
  }
}

}  // namespace ferrule::runtime

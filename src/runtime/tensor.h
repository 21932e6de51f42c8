// Reading a DLTensor, and the checks that inputs and weights have in common.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/program.h"

namespace ferrule::runtime {

/// How a message refers to a tensor: argument 'x', weight 'w'.
struct Subject {
  std::string_view role;
  std::string_view name;
};

void appendText(std::string& text, const Subject& subject);

/// As torch and NumPy spell it.
std::string typeName(DLDataType type);

inline DLDataType dataType(ElementType type) { return {type.code, type.bits, 1}; }

inline std::span<const int64_t> sizesOf(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

inline bool isEmpty(const DLTensor& tensor) {
  return std::ranges::any_of(sizesOf(tensor), [](int64_t size) { return size == 0; });
}

inline std::byte* dataOf(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

/// In elements. A tensor without strides is contiguous.
int64_t strideOf(const DLTensor& tensor, size_t axis);
std::vector<int64_t> stridesOf(const DLTensor& tensor);

/// Whether `expected(axis)` addresses the same elements as the tensor's own strides.
bool hasStrides(const DLTensor& tensor, const auto& expected) {
  for (size_t axis = 0; axis < sizesOf(tensor).size(); ++axis) {
    if (tensor.shape[axis] > 1 && strideOf(tensor, axis) != expected(axis)) return isEmpty(tensor);
  }
  return true;
}

/// Pinned memory is main memory too.
inline bool isMainMemory(DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
         device.device_type == kDLROCMHost;
}

std::string deviceName(DLDevice device);

bool isMisaligned(const DLTensor& tensor);

/// Throws Failure unless the tensor is well formed, which all else here assumes, and in main
/// memory.
void checkReadable(const DLTensor& tensor, const Subject& subject, bool orOnGpu = false);

/// Throws Failure unless the tensor has this type and rank. Any address will do: weights mapped
/// from a safetensors file can be misaligned, and x86-64 and AArch64 read them all the same.
void checkType(const DLTensor& tensor, ElementType type, size_t rank, const Subject& subject);

}  // namespace ferrule::runtime

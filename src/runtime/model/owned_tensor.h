// Tensors whose memory the runtime owns: outputs, state, and copies of inputs and weights.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>
#include <span>

namespace ferrule::runtime {

using Memory = std::shared_ptr<std::byte>;

struct DeleteTensor {
  void operator()(DLManagedTensorVersioned* tensor) const noexcept { tensor->deleter(tensor); }
};

/// Keeps its memory alive, along with every other tensor on that memory.
using OwnedTensor = std::unique_ptr<DLManagedTensorVersioned, DeleteTensor>;

/// Borrows the sizes and strides.
DLTensor borrowedTensor(const void* data, DLDataType type, std::span<const int64_t> sizes,
                        std::span<const int64_t> strides);

/// The bytes from the first element to the end of the last. No stride may be negative.
int64_t extentOf(const DLTensor& tensor);

/// With the sizes, strides and device of `layout`, aligned to 64, and with unspecified contents.
OwnedTensor allocateTensor(const DLTensor& layout);

/// A further handle to the memory of `owner`, in which `view` lies.
OwnedTensor shareTensor(const OwnedTensor& owner, const DLTensor& view);

/// Without gaps, and with its axes in the same order in memory as the source's.
OwnedTensor denseCopy(const DLTensor& source);

/// The tensors have the same dtype and sizes, any strides and addresses, and no memory in common.
void copyElements(const DLTensor& destination, const DLTensor& source);

}  // namespace ferrule::runtime

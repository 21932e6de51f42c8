// Makes a model's outputs from what its program has left.
#pragma once

#include <span>

#include "runtime/model/manifest.h"
#include "runtime/model/owned_tensor.h"
#include "runtime/signature.h"

namespace ferrule::runtime {

/// The element at `position` of an integer or bool tensor of rank 0 or 1.
int64_t integerAt(const DLTensor& tensor, size_t position, void* stream);

/// `inputs` and `outputs` are the program's, and `sizes` the variant's.
OwnedTensor makeResult(const Result& result, std::span<const DLTensor> inputs,
                       std::span<const OwnedTensor> outputs, const Sizes& sizes, void* stream);

}  // namespace ferrule::runtime

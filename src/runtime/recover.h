// Rebuilds a weight from its packings, so that a host need not keep the original.
#pragma once

#include <string_view>

#include "runtime/store.h"

namespace ferrule::runtime {

/// Fills a tensor of the weight's type and sizes, and of any strides. Throws Failure unless the
/// program has remnants of the weight and the store holds the packings that they lie in.
void recover(const Program& program, Store& store, std::string_view name, const DLTensor& tensor);

}  // namespace ferrule::runtime

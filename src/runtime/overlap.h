// Whether strided tensors share memory. The exact question is NP-hard, so these tests prove the
// layouts that slicing and permuting make to be apart, and say "may overlap" of the rest.
#pragma once

#include <dlpack/dlpack.h>

namespace ferrule::runtime {

/// Whether two of the tensor's elements may have one address.
bool mayOverlapItself(const DLTensor& tensor);

bool mayOverlap(const DLTensor& a, const DLTensor& b);

}  // namespace ferrule::runtime

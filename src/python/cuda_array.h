// The CUDA Array Interface, by which CuPy and Numba read a tensor on a GPU.
#pragma once

#include "python/tensor.h"

namespace ferrule::python {

/// Version 3, for a tensor that no kernel is still writing.
Ref cudaArrayInterface(const Tensor& tensor);

}  // namespace ferrule::python

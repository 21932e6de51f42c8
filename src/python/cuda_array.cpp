#include "python/cuda_array.h"

#include <algorithm>

namespace ferrule::python {
namespace {

/// A type that NumPy lacks, such as bfloat16, is so many bytes.
std::string typeString(DLDataType type) {
  char kind = 'V';
  if (type.code == kDLBool) kind = 'b';
  if (type.code == kDLInt) kind = 'i';
  if (type.code == kDLUInt) kind = 'u';
  if (type.code == kDLFloat) kind = 'f';
  if (type.code == kDLComplex && type.bits > 32) kind = 'c';
  return std::string{type.bits == 8 ? '|' : '<', kind} + std::to_string(type.bits / 8);
}

}  // namespace

Ref cudaArrayInterface(const Tensor& tensor) {
  std::vector<int64_t> strides = tensor.strides;
  for (int64_t& stride : strides) stride *= tensor.dtype.bits / 8;
  const bool isEmpty = std::ranges::count(tensor.sizes, 0) > 0;
  const Ref address = own(PyLong_FromVoidPtr(isEmpty ? nullptr : tensor.data));
  return own(Py_BuildValue("{sisOsOsss(OO)sO}", "version", 3, "shape",
                           toTuple(tensor.sizes.data(), strides.size()).get(), "strides",
                           toTuple(strides.data(), strides.size()).get(), "typestr",
                           typeString(tensor.dtype).c_str(), "data", address.get(),
                           tensor.readOnly ? Py_True : Py_False, "stream", Py_None));
}

}  // namespace ferrule::python

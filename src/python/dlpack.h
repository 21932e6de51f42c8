// Views of Python tensors by DLPack, without a copy.
#pragma once

#include <dlpack/dlpack.h>

#include <array>

#include "python/object.h"

namespace ferrule::python {

struct View {
  DLTensor tensor = {.device = {kDLCPU, 0}};
  /// If set, keeps the memory alive. It is never consumed, so its destructor calls the deleter.
  Ref capsule;
  /// False if a write would not reach the original, or is forbidden.
  bool writable = true;
};

/// Raises BufferError if this is no DLPack capsule of a known version.
View viewOfCapsule(Ref capsule);

/// The fast path: a table of C functions on the tensor's type, which calls no Python code.
class Exchange {
 public:
  /// Returns false if the type has no table or the table refuses. The result borrows from `tensor`.
  bool view(PyObject* tensor, DLTensor& result);

 private:
  struct Known {
    Ref type;
    DLPackDLTensorFromPyObjectNoSync convert = nullptr;
  };

  DLPackDLTensorFromPyObjectNoSync converterFor(PyObject* type);

  std::array<Known, 8> recent_;
  size_t oldest_ = 0;
};

}  // namespace ferrule::python

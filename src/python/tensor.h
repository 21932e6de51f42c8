// The class Tensor: memory with a layout, which consumes and produces DLPack capsules.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>
#include <vector>

#include "python/module.h"

namespace ferrule::python {

struct Tensor {
  /// Keeps the memory alive. Any thread may drop it, with or without the GIL.
  std::shared_ptr<void> owner;
  std::byte* data = nullptr;
  DLDataType dtype = {};
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  /// A write is forbidden, or would not reach the producer's original.
  bool readOnly = false;
  DLDevice device = {kDLCPU, 0};

  bool isOnGpu() const { return device.device_type != kDLCPU; }

  /// Takes over a tensor from the runtime.
  static Tensor adopt(DLManagedTensorVersioned* managed);

  /// Points into this object.
  DLTensor view();
};

/// A DLPack capsule of unfilled memory on the layout's device, and its address.
std::pair<Ref, void*> allocateCapsule(const ModuleState& state, const DLTensor& layout);

PyObject* tensorAt(PyObject* module, PyObject* arguments, PyObject* keywords);
PyObject* deviceCapsule(PyObject* module, PyObject* arguments);
PyObject* copyTensor(PyObject* module, PyObject* arguments);

}  // namespace ferrule::python

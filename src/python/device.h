// The memory of the default OpenCL device, for torch's tensors on it.
#pragma once

#include "python/object.h"

namespace ferrule::python {

PyObject* transfer(PyObject* module, PyObject* arguments);
PyObject* deviceMemory(PyObject* module, PyObject* arguments);
PyObject* describeDevice(PyObject* module, PyObject* arguments);

}  // namespace ferrule::python

// The tests that every call of a Module makes. In Python they take as long as a small model.
#pragma once

#include "python/object.h"

namespace ferrule::python {

PyObject* isPlainCall(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace ferrule::python

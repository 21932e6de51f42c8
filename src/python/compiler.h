// The module's functions that need the compiler library, which is loaded only when one is called.
#pragma once

#include "python/object.h"

namespace ferrule::python {

PyObject* compile(PyObject* module, PyObject* arguments, PyObject* keywords);
PyObject* offer(PyObject* module, PyObject* arguments);
PyObject* operators(PyObject* module, PyObject* unused);
PyObject* querySchemas(PyObject* module, PyObject* arguments);
PyObject* compilerId(PyObject* module, PyObject* unused);

}  // namespace ferrule::python

// Running a Program from within the extension.
#pragma once

#include <span>

#include "python/object.h"

namespace ferrule::python {

/// A tensor, or else a number, which a program takes as the length of a carrier.
struct Operand {
  PyObject* tensor = nullptr;
  int64_t number = 0;
};

/// As `Program.try_run`, on one thread. The caller holds the tensors.
Ref tryRun(PyObject* program, std::span<Operand> operands);

}  // namespace ferrule::python

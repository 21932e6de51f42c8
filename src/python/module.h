// What the parts of ferrule._native share. python/ferrule/_native.pyi documents the module.
#pragma once

#include <array>
#include <string_view>

#include "ferrule/runtime.h"
#include "python/object.h"

namespace ferrule::python {

/// The module's classes. They live as long as the process.
struct ModuleState {
  PyObject* error;
  std::array<PyObject*, FERRULE_KERNEL_ERROR + 1> errorByStatus;
  PyTypeObject* hostType;
  PyTypeObject* storeType;
  PyTypeObject* programType;
  PyTypeObject* tensorType;
  PyTypeObject* modelType;

  static ModuleState& of(PyObject* module) {
    return *static_cast<ModuleState*>(PyModule_GetState(module));
  }
  static ModuleState& of(PyTypeObject* type) {
    return *static_cast<ModuleState*>(PyType_GetModuleState(type));
  }

  /// Raises the exception that stands for `status`.
  [[noreturn]] void fail(ferrule_status status, std::string_view message) const;

  /// Takes the results of a C function, frees the message, and raises unless all went well.
  void check(ferrule_status status, char* message,
             void (*freeMessage)(char*) = ferrule_message_free) const;

  /// Calls a function of the runtime, which gets `message` after the given arguments.
  template <typename Function, typename... Arguments>
  void call(Function* function, Arguments... arguments) const {
    char* message = nullptr;
    const ferrule_status status = function(arguments..., &message);
    check(status, message);
  }

  /// The same for a function that takes long and makes no callbacks.
  template <typename Function, typename... Arguments>
  void callWithoutGil(Function* function, Arguments... arguments) const {
    char* message = nullptr;
    Gil gil;
    gil.release();
    const ferrule_status status = function(arguments..., &message);
    gil.acquire();
    check(status, message);
  }
};

PyType_Spec& hostSpec();
PyType_Spec& storeSpec();
PyType_Spec& programSpec();
PyType_Spec& tensorSpec();
PyType_Spec& modelSpec();
PyType_Spec& runnerSpec();
PyType_Spec& shortcutsSpec();
PyType_Spec& constantMethodSpec();

PyObject* requirements(PyObject* module, PyObject* arguments);

}  // namespace ferrule::python

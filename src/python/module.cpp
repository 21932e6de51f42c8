#include "python/module.h"

#include <xxhash.h>

#include "python/compiler.h"
#include "python/device.h"
#include "python/plain_call.h"
#include "python/tensor.h"
#include "runtime/private_api.h"

namespace ferrule::python {
namespace {

PyObject* addError(PyObject* module, const std::string& name, PyObject* base) {
  PyObject* error = check(PyErr_NewException(("ferrule._native." + name).c_str(), base, nullptr));
  check(PyModule_AddObjectRef(module, name.c_str(), error));
  return error;
}

void addErrors(PyObject* module, ModuleState& state) {
  state.error = addError(module, "Error", PyExc_RuntimeError);
  PyObject* mismatch = addError(module, "Mismatch", state.error);
  auto& errors = state.errorByStatus;
  errors.fill(state.error);
  errors[FERRULE_OUT_OF_MEMORY] = PyExc_MemoryError;
  errors[FERRULE_INVALID_ARGUMENT] = addError(module, "InvalidInput", state.error);
  errors[FERRULE_UNSUPPORTED] = addError(module, "Unsupported", state.error);
  errors[FERRULE_BAD_PROGRAM] = addError(module, "BadProgram", state.error);
  errors[FERRULE_WRONG_CPU] = errors[FERRULE_BAD_PROGRAM];
  errors[FERRULE_SIZE_MISMATCH] = addError(module, "SizeMismatch", mismatch);
  errors[FERRULE_STRIDE_MISMATCH] = addError(module, "StrideMismatch", mismatch);
  errors[FERRULE_OVERLAP] = addError(module, "Overlap", state.error);
  errors[FERRULE_KERNEL_ERROR] = addError(module, "KernelError", state.error);
}

PyTypeObject* addType(PyObject* module, PyType_Spec& spec) {
  auto* type =
      reinterpret_cast<PyTypeObject*>(check(PyType_FromModuleAndSpec(module, &spec, nullptr)));
  check(PyModule_AddType(module, type));
  return type;
}

int initialize(PyObject* module) {
  return -guardedCallback([&] {
    ModuleState& state = ModuleState::of(module);
    addErrors(module, state);
    state.hostType = addType(module, hostSpec());
    state.storeType = addType(module, storeSpec());
    state.programType = addType(module, programSpec());
    state.tensorType = addType(module, tensorSpec());
    state.modelType = addType(module, modelSpec());
    addType(module, runnerSpec());
    addType(module, shortcutsSpec());
    addType(module, constantMethodSpec());
  });
}

template <const char* (*NameAt)(size_t)>
PyObject* listNames(PyObject* /*module*/, PyObject* /*unused*/) {
  return guarded([] {
    Ref names = own(PyList_New(0));
    for (size_t index = 0; NameAt(index) != nullptr; ++index) {
      append(names, toPython(NameAt(index)));
    }
    return names;
  });
}

PyObject* checksum(PyObject* /*module*/, PyObject* arguments) {
  return guarded([&] {
    PyObject* address = nullptr;
    Py_ssize_t size = 0;
    parse(arguments, nullptr, "O!n:checksum", {"", "", nullptr}, &PyLong_Type, &address, &size);
    const void* data = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    if (size < 0 || (data == nullptr && size > 0)) {
      PyErr_Format(PyExc_ValueError, "there are no %zd bytes at address %S", size, address);
      throw PythonError{};
    }
    Gil gil;
    gil.release();
    const XXH64_hash_t hash = XXH3_64bits(data, size);
    gil.acquire();
    return own(PyLong_FromUnsignedLongLong(hash));
  });
}

}  // namespace

void ModuleState::fail(ferrule_status status, std::string_view message) const {
  const bool known = status >= 0 && status < std::ssize(errorByStatus);
  PyErr_SetObject(known ? errorByStatus[status] : error, toPython(message).get());
  throw PythonError{};
}

void ModuleState::check(ferrule_status status, char* message, void (*freeMessage)(char*)) const {
  if (status == FERRULE_OK) return;
  const std::unique_ptr<char, void (*)(char*)> owned(message, freeMessage);
  if (PyErr_Occurred() != nullptr) throw PythonError{};  // from a callback
  fail(status, message != nullptr ? message : "out of memory");
}

}  // namespace ferrule::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier)
  using namespace ferrule::python;
  static std::array functions = {
      method("instruction_sets", listNames<ferrule_instruction_set>, METH_NOARGS),
      method("extensions", listNames<ferrule_private_extension>, METH_NOARGS),
      method("device", describeDevice, METH_VARARGS),
      method("device_capsule", deviceCapsule, METH_VARARGS),
      method("device_memory", deviceMemory, METH_VARARGS),
      method("transfer", transfer, METH_VARARGS),
      method("checksum", checksum, METH_VARARGS),
      method("is_plain_call", isPlainCall, METH_FASTCALL),
      method("requirements", requirements, METH_VARARGS),
      method("tensor_at", tensorAt, METH_VARARGS | METH_KEYWORDS),
      method("copy", copyTensor, METH_VARARGS),
      method("compiler_id", compilerId, METH_NOARGS),
      method("operators", operators, METH_NOARGS),
      method("query_schemas", querySchemas, METH_VARARGS),
      method("offer", offer, METH_VARARGS),
      method("compile", compile, METH_VARARGS | METH_KEYWORDS),
      PyMethodDef{},
  };
  static std::array slots = {PyModuleDef_Slot{Py_mod_exec, reinterpret_cast<void*>(initialize)},
                             PyModuleDef_Slot{}};
  static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                                   .m_name = "ferrule._native",
                                   .m_size = sizeof(ModuleState),
                                   .m_methods = functions.data(),
                                   .m_slots = slots.data()};
  return PyModuleDef_Init(&definition);
}

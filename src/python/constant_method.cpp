// The class ConstantMethod: a method that C++ may look up and call while an exception is pending.
//
// Python turns the result of any other such call into a SystemError. So the lookup takes the
// exception away, and gives an object that puts it back when the caller lets go of it.
#include "python/module.h"

namespace ferrule::python {
namespace {

struct ConstantMethod {
  Ref value;
  std::array<PyObject*, 3> pending = {};  ///< type, value and traceback
};

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* value = nullptr;
    parse(arguments, keywords, "O:ConstantMethod", {"value", nullptr}, &value);
    return Boxed<ConstantMethod>::create(type, {share(value)});
  });
}

PyObject* lookUp(PyObject* self, PyObject* /*instance*/, PyObject* /*owner*/) {
  if (PyErr_Occurred() == nullptr) return Py_NewRef(self);
  return guarded([&] {
    ConstantMethod keeper{share(Boxed<ConstantMethod>::of(self).value.get())};
    auto& [type, value, traceback] = keeper.pending;
    PyErr_Fetch(&type, &value, &traceback);
    return Boxed<ConstantMethod>::create(Py_TYPE(self), std::move(keeper));
  });
}

PyObject* answer(PyObject* self, PyObject* /*arguments*/, PyObject* /*keywords*/) {
  return Py_NewRef(Boxed<ConstantMethod>::of(self).value.get());
}

void destroy(PyObject* self) {
  const auto [type, value, traceback] = Boxed<ConstantMethod>::of(self).pending;
  Boxed<ConstantMethod>::destroy(self);
  if (type != nullptr) PyErr_Restore(type, value, traceback);
}

}  // namespace

PyType_Spec& constantMethodSpec() {
  static std::array slots = {slot(Py_tp_new, create), slot(Py_tp_descr_get, lookUp),
                             slot(Py_tp_call, answer), slot(Py_tp_dealloc, destroy), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.ConstantMethod", sizeof(Boxed<ConstantMethod>), 0,
                             Py_TPFLAGS_DEFAULT, slots.data()};
  return spec;
}

}  // namespace ferrule::python

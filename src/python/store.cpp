#include "python/store.h"

#include "python/host.h"
#include "python/module.h"
#include "runtime/private_api.h"

namespace ferrule::python {
namespace {

PyObject* newStore(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(type);
    PyObject* host = nullptr;
    int device = -1;
    parse(arguments, keywords, "O!|i:Store", {"host", "device", nullptr}, state.hostType, &host,
          &device);
    Store store{share(host), own(PyDict_New())};
    ferrule_store* handle = nullptr;
    state.call(ferrule_store_create, &handle);
    store.handle.reset(handle);
    ferrule_private_use_device(handle, device);
    return Boxed<Store>::create(type, std::move(store));
  });
}

PyObject* bind(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(Py_TYPE(self));
    const Store& store = Boxed<Store>::of(self);
    const char* name = nullptr;
    PyObject* tensor = nullptr;
    parse(arguments, nullptr, "sO:bind", {"", "", nullptr}, &name, &tensor);
    View view;
    try {
      view = Boxed<Host>::of(store.host.get()).hold(tensor);
    } catch (const PythonError&) {
      refuseTensor(state, std::string("weight '") + name + "'", tensor);
    }
    state.call(ferrule_store_bind, store.handle.get(), name, &view.tensor);
    // The runtime points into the capsule now, so it is leaked if it cannot be recorded.
    PyObject* capsule = view.capsule.release();
    check(PyDict_SetItemString(store.capsules.get(), name, capsule));
    Py_DecRef(capsule);
    return none();
  });
}

PyObject* release(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const Store& store = Boxed<Store>::of(self);
    const char* name = nullptr;
    parse(arguments, nullptr, "s:release", {"", nullptr}, &name);
    ModuleState::of(Py_TYPE(self)).call(ferrule_private_release, store.handle.get(), name);
    check(PyDict_DelItemString(store.capsules.get(), name));
    return none();
  });
}

PyObject* packing(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const char* key = nullptr;
    parse(arguments, nullptr, "s:packing", {"", nullptr}, &key);
    const void* data = nullptr;
    int64_t bytes = 0;
    ModuleState::of(Py_TYPE(self))
        .call(ferrule_private_packing, Boxed<Store>::of(self).handle.get(), key, &data, &bytes);
    if (bytes < 0) return none();
    return own(Py_BuildValue("NL", PyLong_FromVoidPtr(const_cast<void*>(data)),
                             static_cast<long long>(bytes)));
  });
}

int contains(PyObject* self, PyObject* name) {
  return PyDict_Contains(Boxed<Store>::of(self).capsules.get(), name);
}

PyObject* preparedBytes(PyObject* self, void* /*unused*/) {
  return PyLong_FromSize_t(ferrule_store_prepared_bytes(Boxed<Store>::of(self).handle.get()));
}

}  // namespace

PyType_Spec& storeSpec() {
  static std::array methods = {method("bind", bind, METH_VARARGS),
                               method("release", release, METH_VARARGS),
                               method("packing", packing, METH_VARARGS), PyMethodDef{}};
  static std::array properties = {PyGetSetDef{"prepared_bytes", preparedBytes}, PyGetSetDef{}};
  static std::array slots = {
      slot(Py_tp_new, newStore),           slot(Py_tp_dealloc, Boxed<Store>::destroy),
      slot(Py_tp_methods, methods.data()), slot(Py_tp_getset, properties.data()),
      slot(Py_sq_contains, contains),      PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Store", sizeof(Boxed<Store>), 0, Py_TPFLAGS_DEFAULT,
                             slots.data()};
  return spec;
}

}  // namespace ferrule::python

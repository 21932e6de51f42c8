#include "python/plain_call.h"

namespace ferrule::python {
namespace {

/// Whether any item of the tuple passes the test.
template <typename Test>
bool anyItem(PyObject* tuple, const Test& test) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw PythonError{};
  for (Py_ssize_t index = 0; index < size; ++index) {
    if (test(PyTuple_GetItem(tuple, index))) return true;
  }
  return false;
}

bool isTrue(const Ref& object) { return check(PyObject_IsTrue(object.get())) != 0; }

bool anySet(PyObject* table, PyObject* keys) {
  return anyItem(keys, [&](PyObject* key) {
    PyObject* value = PyDict_GetItemWithError(table, key);
    if (value == nullptr && PyErr_Occurred() != nullptr) throw PythonError{};
    return value != nullptr && isTrue(share(value));
  });
}

bool isWatching(PyObject* watcher) {
  const Ref answer = own(PyObject_CallNoArgs(check(PyTuple_GetItem(watcher, 0))));
  PyObject* idle = check(PyTuple_GetItem(watcher, 1));
  return check(PyObject_RichCompareBool(answer.get(), idle, Py_EQ)) == 0;
}

/// The fields of `PlainCallRules` in _compat_calls.py.
enum Rule : uint8_t { kOwnKeys, kGlobals, kGlobalKeys, kTensorType, kFlag, kWatchers };

}  // namespace

PyObject* isPlainCall(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "expected attributes, arguments and rules");
  return guarded([&] {
    const auto rule = [&](Rule field) { return check(PyTuple_GetItem(arguments[2], field)); };
    const auto isSpecial = [type = rule(kTensorType), flag = rule(kFlag)](PyObject* item) {
      return reinterpret_cast<PyObject*>(Py_TYPE(item)) != type ||
             isTrue(own(PyObject_GetAttr(item, flag)));
    };
    const bool isPlain =
        !anyItem(rule(kWatchers), isWatching) && !anySet(arguments[0], rule(kOwnKeys)) &&
        !anySet(rule(kGlobals), rule(kGlobalKeys)) && !anyItem(arguments[1], isSpecial);
    return share(isPlain ? Py_True : Py_False);
  });
}

}  // namespace ferrule::python

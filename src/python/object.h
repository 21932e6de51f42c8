// RAII and exceptions over Python's Limited API.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferrule::python {

/// Unwinds to the interpreter while a Python exception is set.
struct PythonError {};

/// Deletes with a C function.
template <auto Function>
struct Freeing {
  void operator()(auto* pointer) const noexcept { Function(pointer); }
};

using Ref = std::unique_ptr<PyObject, Freeing<Py_DecRef>>;

/// Passes on the result of a Python function, unless that is a failure.
template <typename T>
T* check(T* result) {
  if (result == nullptr) throw PythonError{};
  return result;
}

inline int check(int result) {
  if (result < 0) throw PythonError{};
  return result;
}

inline Ref own(PyObject* newReference) { return Ref(check(newReference)); }
inline Ref share(PyObject* object) { return Ref(Py_NewRef(object)); }
inline Ref none() { return share(Py_None); }

template <typename... Arguments>
Ref call(PyObject* callable, Arguments... arguments) {
  return own(PyObject_CallFunctionObjArgs(callable, arguments..., nullptr));
}

/// Bytes that are not UTF-8 become replacement characters.
inline Ref toPython(std::string_view text) {
  return own(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

inline Ref toTuple(const int64_t* numbers, size_t count) {
  Ref tuple = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (Py_ssize_t index = 0; std::cmp_less(index, count); ++index) {
    PyTuple_SetItem(tuple.get(), index, check(PyLong_FromLongLong(numbers[index])));
  }
  return tuple;
}

inline std::vector<int64_t> toNumbers(PyObject* sequence) {
  const Ref items = own(PySequence_Tuple(sequence));
  std::vector<int64_t> numbers(PyTuple_Size(items.get()));
  for (Py_ssize_t index = 0; index < std::ssize(numbers); ++index) {
    numbers[index] = PyLong_AsLongLong(PyTuple_GetItem(items.get(), index));
    if (PyErr_Occurred() != nullptr) throw PythonError{};
  }
  return numbers;
}

/// Clears the current exception, and returns it.
inline Ref takeException() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  return Ref(value);
}

/// str(object)
inline std::string toText(PyObject* object) {
  const Ref text = own(PyObject_Str(object));
  return check(PyUnicode_AsUTF8AndSize(text.get(), nullptr));
}

/// A path's bytes, from a str or an os.PathLike.
inline std::string toPath(PyObject* object) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(object, static_cast<void*>(&bytes)) == 0) throw PythonError{};
  return PyBytes_AsString(Ref(bytes).get());
}

inline void append(const Ref& list, const Ref& item) {
  check(PyList_Append(list.get(), item.get()));
}

/// Parses arguments as PyArg_ParseTupleAndKeywords does. `names` ends with a null pointer.
template <typename... Targets>
void parse(PyObject* arguments, PyObject* keywords, const char* format,
           std::initializer_list<const char*> names, Targets*... targets) {
  auto** list = const_cast<char**>(names.begin());
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, format, list, targets...) == 0) {
    throw PythonError{};
  }
}

/// Runs `body`, which returns a Ref. On any failure it returns null with a Python exception set.
template <typename Body>
PyObject* guarded(const Body& body) noexcept {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_SystemError, error.what());
    return nullptr;
  }
}

/// For a callback from C: runs `body`, and returns 0, or 1 with a Python exception set.
template <typename Body>
int guardedCallback(const Body& body) noexcept {
  const Ref result(guarded([&] {
    body();
    return none();
  }));
  return result ? 0 : 1;
}

/// Starts out holding the GIL.
class Gil {
 public:
  void release() { saved_ = PyEval_SaveThread(); }
  /// Returns whether it had been released.
  bool acquire() {
    if (saved_ == nullptr) return false;
    PyEval_RestoreThread(std::exchange(saved_, nullptr));
    return true;
  }

 private:
  PyThreadState* saved_ = nullptr;
};

/// The layout of a Python object that holds a `T`.
template <typename T>
struct Boxed {
  PyObject header;
  T value;

  static T& of(PyObject* object) { return reinterpret_cast<Boxed*>(object)->value; }

  static Ref create(PyTypeObject* type, T value) {
    Ref object = own(PyType_GenericAlloc(type, 0));
    std::construct_at(&of(object.get()), std::move(value));
    return object;
  }

  static void destroy(PyObject* object) {
    const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(object)));
    std::destroy_at(&of(object));
    PyObject_Free(object);
  }
};

template <typename Function>
PyType_Slot slot(int id, Function* function) {
  return {id, reinterpret_cast<void*>(function)};
}

/// Python declares every method with one signature and calls it with the one that `flags` names.
template <typename Function>
PyMethodDef method(const char* name, Function* function, int flags) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags,
          nullptr};
}

}  // namespace ferrule::python

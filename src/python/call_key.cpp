#include "python/call_key.h"

#include <bit>
#include <cmath>
#include <limits>
#include <utility>

namespace ferrule::python {

std::optional<CallKey> CallKey::of(PyObject* arguments, PyObject* keywords, PyObject* setting,
                                   PyObject* singletons, Exchange& exchange) {
  CallKey key(singletons, exchange);
  key.text_.reserve(256);
  key.put('o', reinterpret_cast<uintptr_t>(setting));
  for (Py_ssize_t index = 0; index < PyTuple_Size(arguments); ++index) {
    if (!key.add(PyTuple_GetItem(arguments, index), false)) return std::nullopt;
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; keywords != nullptr && PyDict_Next(keywords, &at, &name, &value) != 0;) {
    key.put('=');
    if (!key.addText(name) || !key.add(value, false)) return std::nullopt;
  }
  key.put('.');
  key.split_ = key.text_.size();
  key.put(key.numbers_.data(), key.numbers_.size());
  return key;
}

std::optional<std::vector<int64_t>> CallKey::words() const {
  constexpr int64_t kShift = 2;
  std::vector<int64_t> words;
  for (const auto& [integer, real] : numbers_) {
    if (firstType_.code == kDLInt && firstType_.bits == 32) {
      if (!std::in_range<int32_t>(integer)) return {};
      words.push_back(static_cast<uint32_t>(integer) + kShift);
      continue;
    }
    if (firstType_.bits <= 32) {
      if (std::isfinite(real) && std::abs(real) > std::numeric_limits<float>::max()) return {};
      words.push_back(std::bit_cast<uint32_t>(static_cast<float>(real)) + kShift);
      continue;
    }
    const uint64_t bits = firstType_.code == kDLInt ? integer : std::bit_cast<uint64_t>(real);
    words.push_back(static_cast<uint32_t>(bits) + kShift);
    words.push_back(static_cast<uint32_t>(bits >> 32) + kShift);
  }
  return words;
}

bool CallKey::add(PyObject* value, bool isInList) {
  if (PyLong_CheckExact(value)) {
    int overflows = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflows);
    return overflows == 0 && addNumber('i', {integer, static_cast<double>(integer)}, isInList);
  }
  if (PyFloat_CheckExact(value)) return addNumber('f', {0, PyFloat_AsDouble(value)}, isInList);
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) return !isInList && addList(value);
  if (PyUnicode_CheckExact(value)) return addText(value);
  if (!isSingleton(value)) return addTensor(value);
  put('o', reinterpret_cast<uintptr_t>(value));
  return true;
}

bool CallKey::addNumber(char tag, Number number, bool isInList) {
  if (isInList) {
    put(tag, number);
  } else {
    put(tag);
    numbers_.push_back(number);
  }
  return true;
}

bool CallKey::addList(PyObject* list) {
  const Ref items = own(PySequence_Tuple(list));
  const Py_ssize_t count = PyTuple_Size(items.get());
  put('[', count);
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (!add(PyTuple_GetItem(items.get(), index), true)) return false;
  }
  return true;
}

bool CallKey::addText(PyObject* text) {
  Py_ssize_t size = 0;
  const char* bytes = check(PyUnicode_AsUTF8AndSize(text, &size));
  put('s', size);
  put(bytes, size);
  return true;
}

bool CallKey::addTensor(PyObject* tensor) {
  DLTensor view;
  if (!exchange_->view(tensor, view) || (view.ndim > 0 && view.strides == nullptr)) return false;
  if (tensors_.empty()) firstType_ = view.dtype;
  put('t', view.dtype, view.device.device_type, view.ndim);
  if (view.ndim > 0) {
    put(view.shape, view.ndim);
    put(view.strides, view.ndim);
  }
  tensors_.push_back(share(tensor));
  return true;
}

bool CallKey::isSingleton(PyObject* value) const {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  for (Py_ssize_t index = PyTuple_Size(singletons_); index-- > 0;) {
    if (PyTuple_GetItem(singletons_, index) == type) return true;
  }
  return false;
}

}  // namespace ferrule::python

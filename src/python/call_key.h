// What tells one call of an operator from another: all but its tensors' addresses and contents.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "python/dlpack.h"

namespace ferrule::python {

class CallKey {
 public:
  /// Null if an argument is of a kind that no key covers. `singletons` is a tuple of the types
  /// whose objects are equal only to themselves, and are never freed. `setting` is one such object.
  static std::optional<CallKey> of(PyObject* arguments, PyObject* keywords, PyObject* setting,
                                   PyObject* singletons, Exchange& exchange);

  /// Equal for calls that differ at most in the values of the numbers that are not in a list.
  std::string_view withoutNumbers() const { return std::string_view(text_).substr(0, split_); }
  std::string_view withNumbers() const { return text_; }

  const std::vector<Ref>& tensors() const { return tensors_; }
  /// Those numbers as `_device/numbers.py` carries them for the first tensor's dtype. Null if one
  /// does not fit.
  std::optional<std::vector<int64_t>> words() const;

 private:
  struct Number {
    int64_t integer;
    double real;
  };

  CallKey(PyObject* singletons, Exchange& exchange)
      : singletons_(singletons), exchange_(&exchange) {}

  template <typename T>
  void put(const T* items, size_t count) {
    text_.append(reinterpret_cast<const char*>(items), count * sizeof(T));
  }
  template <typename... T>
  void put(char tag, T... items) {
    text_ += tag;
    (put(&items, 1), ...);
  }

  bool add(PyObject* value, bool isInList);
  bool addNumber(char tag, Number number, bool isInList);
  bool addList(PyObject* list);
  bool addText(PyObject* text);
  bool addTensor(PyObject* tensor);
  bool isSingleton(PyObject* value) const;

  PyObject* singletons_;
  Exchange* exchange_;
  std::string text_;
  size_t split_ = 0;
  std::vector<Ref> tensors_;
  std::vector<Number> numbers_;
  DLDataType firstType_ = {};
};

}  // namespace ferrule::python

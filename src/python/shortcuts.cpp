// The class Shortcuts: the kernel that torch calls for an operator on the device. A call like an
// earlier one goes straight to its program, without running any Python.
#include <map>

#include "python/call_key.h"
#include "python/module.h"
#include "python/program.h"

namespace ferrule::python {
namespace {

constexpr size_t kMostShortcuts = 4096;

/// The leaves of a call are its tensors, then its carried words, and then `sizes`.
struct Shortcut {
  Ref program;
  bool carries = false;
  std::vector<int64_t> sizes;
  std::vector<int64_t> feeds;  ///< the leaf for each input
  Ref results;
};

struct Shortcuts {
  Ref makeKernel;
  Ref setting;
  Ref singletons;
  Ref kernel;
  Exchange exchange;
  /// Shared with the calls in progress, which release the GIL.
  std::map<std::string, std::shared_ptr<const Shortcut>, std::less<>> byKey;

  std::optional<CallKey> keyOf(PyObject* arguments, PyObject* keywords) {
    const Ref current = own(PyObject_CallNoArgs(setting.get()));
    return CallKey::of(arguments, keywords, current.get(), singletons.get(), exchange);
  }

  std::shared_ptr<const Shortcut> find(const CallKey& key) const {
    auto found = byKey.find(key.withoutNumbers());
    if (found == byKey.end()) found = byKey.find(key.withNumbers());
    return found == byKey.end() ? nullptr : found->second;
  }
};

Ref assemble(PyObject* result, PyObject* outputs, std::span<const Operand> inputs) {
  if (result == Py_None) return none();
  if (PyLong_Check(result)) {
    const Py_ssize_t place = PyLong_AsSsize_t(result);
    return share(place < 0 ? inputs[~place].tensor : check(PyList_GetItem(outputs, place)));
  }
  Ref parts = own(PyTuple_New(check(static_cast<int>(PyTuple_Size(result)))));
  for (Py_ssize_t index = 0; index < PyTuple_Size(result); ++index) {
    Ref part = assemble(PyTuple_GetItem(result, index), outputs, inputs);
    PyTuple_SetItem(parts.get(), index, part.release());
  }
  return parts;
}

/// Null if the call does not fit after all.
Ref take(const Shortcut& shortcut, const CallKey& key) {
  std::optional<std::vector<int64_t>> numbers =
      shortcut.carries ? key.words() : std::vector<int64_t>();
  if (!numbers) return nullptr;
  numbers->insert(numbers->end(), shortcut.sizes.begin(), shortcut.sizes.end());
  const std::vector<Ref>& tensors = key.tensors();
  std::vector<Operand> inputs;
  inputs.reserve(shortcut.feeds.size());
  for (const size_t leaf : shortcut.feeds) {
    inputs.push_back(leaf < tensors.size() ? Operand{.tensor = tensors[leaf].get()}
                                           : Operand{.number = numbers->at(leaf - tensors.size())});
  }
  const Ref outputs = tryRun(shortcut.program.get(), inputs);
  if (outputs.get() == Py_None) return nullptr;
  return assemble(shortcut.results.get(), outputs.get(), inputs);
}

PyObject* callShortcuts(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    Shortcuts& shortcuts = Boxed<Shortcuts>::of(self);
    if (!shortcuts.kernel) {
      Ref kernel = call(shortcuts.makeKernel.get(), self);
      if (!shortcuts.kernel) shortcuts.kernel = std::move(kernel);  // unless another thread has
    }
    const std::optional<CallKey> key = shortcuts.keyOf(arguments, keywords);
    try {
      const std::shared_ptr<const Shortcut> shortcut = key ? shortcuts.find(*key) : nullptr;
      if (Ref result = shortcut ? take(*shortcut, *key) : nullptr) return result;
    } catch (const PythonError&) {
      const Ref error = takeException();
      const Ref named = keywords != nullptr ? share(keywords) : own(PyDict_New());
      const Ref recover = own(PyObject_GetAttrString(shortcuts.kernel.get(), "recover"));
      return call(recover.get(), error.get(), arguments, named.get());
    }
    return own(PyObject_Call(shortcuts.kernel.get(), arguments, keywords));
  });
}

PyObject* learn(PyObject* self, PyObject* given) {
  return guarded([&] {
    PyObject* arguments = nullptr;
    PyObject* keywords = nullptr;
    PyObject* program = nullptr;
    int carries = 0;
    PyObject* sizes = nullptr;
    PyObject* feeds = nullptr;
    PyObject* results = nullptr;
    parse(given, nullptr, "O!O!O!pOOO:learn", {"", "", "", "", "", "", "", nullptr}, &PyTuple_Type,
          &arguments, &PyDict_Type, &keywords, ModuleState::of(Py_TYPE(self)).programType, &program,
          &carries, &sizes, &feeds, &results);
    Shortcuts& shortcuts = Boxed<Shortcuts>::of(self);
    const std::optional<CallKey> key = shortcuts.keyOf(arguments, keywords);
    if (!key) return none();
    if (shortcuts.byKey.size() >= kMostShortcuts) shortcuts.byKey.clear();
    shortcuts.byKey[std::string(carries != 0 ? key->withoutNumbers() : key->withNumbers())] =
        std::make_shared<Shortcut>(Shortcut{share(program), carries != 0, toNumbers(sizes),
                                            toNumbers(feeds), share(results)});
    return none();
  });
}

PyObject* newShortcuts(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* makeKernel = nullptr;
    PyObject* setting = nullptr;
    PyObject* singletons = nullptr;
    parse(arguments, keywords, "OOO!:Shortcuts", {"make_kernel", "setting", "singletons", nullptr},
          &makeKernel, &setting, &PyTuple_Type, &singletons);
    return Boxed<Shortcuts>::create(type, {share(makeKernel), share(setting), share(singletons)});
  });
}

}  // namespace

PyType_Spec& shortcutsSpec() {
  static std::array methods = {method("learn", learn, METH_VARARGS), PyMethodDef{}};
  static std::array slots = {slot(Py_tp_new, newShortcuts), slot(Py_tp_call, callShortcuts),
                             slot(Py_tp_dealloc, Boxed<Shortcuts>::destroy),
                             slot(Py_tp_methods, methods.data()), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Shortcuts", sizeof(Boxed<Shortcuts>), 0,
                             Py_TPFLAGS_DEFAULT, slots.data()};
  return spec;
}

}  // namespace ferrule::python

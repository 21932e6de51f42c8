// The class Program, whose `run` is the path of every call of a compiled model.
#include "python/program.h"

#include <algorithm>
#include <vector>

#include "python/host.h"
#include "python/interrupts.h"
#include "python/module.h"
#include "python/store.h"
#include "runtime/private_api.h"

namespace ferrule::python {
namespace {

constexpr const char* kEntry = "main";

struct Program {
  Ref store;
  Host* host = nullptr;  ///< kept alive by the store
  std::unique_ptr<ferrule_program, Freeing<ferrule_program_free>> code;
  std::unique_ptr<ferrule_instance, Freeing<ferrule_instance_free>> instance;
};

int32_t toThreads(PyObject* number) {
  const long long threads = PyLong_AsLongLong(number);
  if (threads == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return static_cast<int32_t>(std::clamp<long long>(threads, INT32_MIN, INT32_MAX));
}

bool isMismatch(ferrule_status status) {
  return status == FERRULE_SIZE_MISMATCH || status == FERRULE_STRIDE_MISMATCH;
}

/// Sorts what the runtime lists by role.
struct Listing {
  std::array<Ref, 4> lists = {own(PyList_New(0)), own(PyList_New(0)), own(PyList_New(0)),
                              own(PyList_New(0))};

  const Ref& operator[](ferrule_private_role role) const {
    return lists[static_cast<size_t>(role)];
  }

  static int add(void* context, ferrule_private_role role, const char* name, uint64_t bytes) {
    return guardedCallback([&] {
      Ref item = toPython(name);
      if (role == ferrule_private_role::Packing) {
        item = own(Py_BuildValue("OK", item.get(), static_cast<unsigned long long>(bytes)));
      }
      append((*static_cast<Listing*>(context))[role], item);
    });
  }
};

/// One call into the runtime, and the context of its callbacks.
class Call {
 public:
  Call(PyObject* self, int32_t threads)
      : state_(ModuleState::of(Py_TYPE(self))),
        program_(Boxed<Program>::of(self)),
        options_{.struct_size = sizeof(ferrule_options),
                 .threads = program_.host->affordable(threads),
                 .context = this,
                 .allocate = allocate,
                 .parallel_for = program_.host->lends(threads) ? parallelFor : nullptr,
                 .on_start = [](void* context) { of(context).gil_.release(); },
                 .should_stop = isInterrupted} {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void prepare() {
    char* message = nullptr;
    gil_.release();
    const ferrule_status status =
        ferrule_instance_prepare(program_.instance.get(), &options_, &message);
    gil_.acquire();
    state_.check(status, message);
  }

  /// Returns the list of outputs. A mismatch that is tolerated gives None.
  Ref run(PyObject* sequence, bool tolerateMismatch,
          decltype(&ferrule_instance_run) function = ferrule_instance_run) {
    return run(viewInputs(sequence), tolerateMismatch, function);
  }

  Ref tryRun(std::span<Operand> operands) {
    static constexpr bool kCarried = false;
    static constexpr int64_t kNoStride = 0;
    std::vector<DLTensor> inputs;
    inputs.reserve(operands.size());
    for (auto& [tensor, number] : operands) {
      inputs.push_back(tensor != nullptr ? viewInput(tensor, inputs.size())
                                         : DLTensor{.data = const_cast<bool*>(&kCarried),
                                                    .device = {kDLCPU, 0},
                                                    .ndim = 1,
                                                    .dtype = {kDLBool, 8, 1},
                                                    .shape = &number,
                                                    .strides = const_cast<int64_t*>(&kNoStride)});
    }
    return run(inputs, true, ferrule_instance_run);
  }

  Ref run(std::span<const DLTensor> inputs, bool tolerateMismatch,
          decltype(&ferrule_instance_run) function) {
    results_ = own(PyList_New(0));
    program_.host->place(options_);
    char* message = nullptr;
    const ferrule_status status = function(program_.instance.get(), kEntry, inputs.data(),
                                           inputs.size(), &options_, &message);
    gil_.acquire();
    if (tolerateMismatch && isMismatch(status)) {
      ferrule_message_free(message);
      return none();
    }
    state_.check(status, message);
    return std::move(results_);
  }

  bool accepts(PyObject* sequence) {
    const std::vector<DLTensor> inputs = viewInputs(sequence);
    char* message = nullptr;
    const ferrule_status status = ferrule_private_match(program_.instance.get(), kEntry,
                                                        inputs.data(), inputs.size(), &message);
    if (isMismatch(status)) {
      ferrule_message_free(message);
      return false;
    }
    state_.check(status, message);
    return true;
  }

  Ref profile(PyObject* sequence) {
    times_ = own(PyList_New(0));
    options_.on_profile = recordTime;
    run(sequence, false);
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return std::move(times_);
  }

  Ref timeTasks(PyObject* sequence, int32_t threads) {
    times_ = own(PyList_New(0));
    options_.threads = threads;
    options_.on_profile = recordTaskTime;
    run(sequence, false, ferrule_private_time_tasks);
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return std::move(times_);
  }

 private:
  static Call& of(void* context) { return *static_cast<Call*>(context); }

  static int allocate(void* context, size_t index, const DLTensor* layout, void** data) {
    Call& call = of(context);
    const bool released = call.gil_.acquire();
    const int status = guardedCallback([&] {
      auto [tensor, address] = call.program_.host->allocate(call.state_, *layout);
      PyObject* list = call.results_.get();
      const auto position = static_cast<Py_ssize_t>(index);
      while (PyList_Size(list) <= position) append(call.results_, none());
      check(PyList_SetItem(list, position, tensor.release()));
      *data = address;
    });
    if (released) call.gil_.release();
    return status;
  }

  static int isInterrupted(void* context) { return of(context).interrupts_.poll(of(context).gil_); }

  static void parallelFor(void* context, int32_t workers, ferrule_work work, void* argument) {
    of(context).program_.host->parallelFor(workers, work, argument);
  }

  static void recordTime(void* context, const char* label, double seconds) {
    of(context).gil_.acquire();
    if (PyErr_Occurred() != nullptr) return;
    guardedCallback([&] {
      append(of(context).times_, own(Py_BuildValue("Od", toPython(label).get(), seconds)));
    });
  }

  static void recordTaskTime(void* context, const char* label, double seconds) {
    of(context).gil_.acquire();
    if (PyErr_Occurred() != nullptr) return;
    guardedCallback([&] {
      append(of(context).times_, label == nullptr ? none() : own(PyFloat_FromDouble(seconds)));
    });
  }

  std::string subjectOf(size_t index) const {
    const char* name = ferrule_program_input_name(program_.code.get(), kEntry, index);
    if (name == nullptr) return "argument " + std::to_string(index);
    return std::string("argument '") + name + "'";
  }

  std::vector<DLTensor> viewInputs(PyObject* sequence) {
    // A tuple, since another thread could empty a list while the GIL is released.
    tensors_ = own(PySequence_Tuple(sequence));
    std::vector<DLTensor> inputs(PyTuple_Size(tensors_.get()));
    for (Py_ssize_t index = 0; index < std::ssize(inputs); ++index) {
      inputs[index] = viewInput(PyTuple_GetItem(tensors_.get(), index), index);
    }
    return inputs;
  }

  DLTensor viewInput(PyObject* tensor, size_t index) {
    View view;
    try {
      view = program_.host->borrow(tensor);
    } catch (const PythonError&) {
      refuseTensor(state_, subjectOf(index), tensor);
    }
    if (!view.writable &&
        ferrule_program_input_is_written(program_.code.get(), kEntry, index) != 0) {
      state_.fail(
          FERRULE_INVALID_ARGUMENT,
          subjectOf(index) +
              " is written to, but is read-only or a negated or conjugated view; pass a clone");
    }
    if (view.capsule) capsules_.push_back(std::move(view.capsule));
    return view.tensor;
  }

  const ModuleState& state_;
  const Program& program_;
  ferrule_options options_;
  Gil gil_;
  Ref tensors_;
  std::vector<Ref> capsules_;
  Ref results_;
  Ref times_;
  Interrupts interrupts_;
};

PyObject* newProgram(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(type);
    PyObject* data = nullptr;
    PyObject* storeObject = nullptr;
    parse(arguments, keywords, "SO!:Program", {"data", "store", nullptr}, &data, state.storeType,
          &storeObject);
    const Store& store = Boxed<Store>::of(storeObject);
    Program program{share(storeObject), &Boxed<Host>::of(store.host.get())};
    ferrule_program* code = nullptr;
    state.call(ferrule_program_load, PyBytes_AsString(data), PyBytes_Size(data), &code);
    program.code.reset(code);
    ferrule_instance* instance = nullptr;
    state.call(ferrule_instance_create, code, store.handle.get(), &instance);
    program.instance.reset(instance);
    return Boxed<Program>::create(type, std::move(program));
  });
}

PyObject* prepare(PyObject* self, PyObject* threads) {
  return guarded([&] {
    Call(self, toThreads(threads)).prepare();
    return none();
  });
}

PyObject* accepts(PyObject* self, PyObject* inputs) {
  return guarded([&] { return share(Call(self, 1).accepts(inputs) ? Py_True : Py_False); });
}

PyObject* recoverable(PyObject* self, PyObject* /*unused*/) {
  return guarded([&] {
    Listing listing;
    ModuleState::of(Py_TYPE(self))
        .call(ferrule_private_list_loaded, Boxed<Program>::of(self).code.get(), Listing::add,
              &listing);
    return share(listing[ferrule_private_role::Recoverable].get());
  });
}

PyObject* recover(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(Py_TYPE(self));
    const Program& program = Boxed<Program>::of(self);
    const char* name = nullptr;
    PyObject* tensor = nullptr;
    parse(arguments, nullptr, "sO:recover", {"", "", nullptr}, &name, &tensor);
    const std::string subject = std::string("weight '") + name + "'";
    View view;
    try {
      view = program.host->borrow(tensor);
    } catch (const PythonError&) {
      refuseTensor(state, subject, tensor);
    }
    if (!view.writable) state.fail(FERRULE_INVALID_ARGUMENT, subject + ": the tensor is read-only");
    ferrule_store* store = Boxed<Store>::of(program.store.get()).handle.get();
    state.callWithoutGil(ferrule_private_recover, program.code.get(), store, name, &view.tensor);
    return none();
  });
}

enum class Mode : uint8_t { Run, TryRun, Profile, TimeTasks };

template <Mode mode>
PyObject* run(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) {
    return PyErr_Format(PyExc_TypeError, "expected inputs and threads, got %zd arguments", count);
  }
  return guarded([&] {
    const int32_t threads = toThreads(arguments[1]);
    Call call(self, threads);
    if (mode == Mode::TimeTasks) return call.timeTasks(arguments[0], threads);
    if (mode == Mode::Profile) return call.profile(arguments[0]);
    return call.run(arguments[0], mode == Mode::TryRun);
  });
}

}  // namespace

Ref tryRun(PyObject* program, std::span<Operand> operands) {
  return Call(program, 1).tryRun(operands);
}

PyObject* requirements(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    using enum ferrule_private_role;
    PyObject* data = nullptr;
    parse(arguments, nullptr, "S:requirements", {"", nullptr}, &data);
    Listing listing;
    ModuleState::of(module).call(ferrule_private_list, PyBytes_AsString(data), PyBytes_Size(data),
                                 Listing::add, &listing);
    return own(PyTuple_Pack(3, listing[MainWeight].get(), listing[PrepareWeight].get(),
                            listing[Packing].get()));
  });
}

PyType_Spec& programSpec() {
  static std::array methods = {method("prepare", prepare, METH_O),
                               method("accepts", accepts, METH_O),
                               method("recoverable", recoverable, METH_NOARGS),
                               method("recover", recover, METH_VARARGS),
                               method("run", run<Mode::Run>, METH_FASTCALL),
                               method("try_run", run<Mode::TryRun>, METH_FASTCALL),
                               method("profile", run<Mode::Profile>, METH_FASTCALL),
                               method("time_tasks", run<Mode::TimeTasks>, METH_FASTCALL),
                               PyMethodDef{}};
  static std::array slots = {slot(Py_tp_new, newProgram),
                             slot(Py_tp_dealloc, Boxed<Program>::destroy),
                             slot(Py_tp_methods, methods.data()), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Program", sizeof(Boxed<Program>), 0,
                             Py_TPFLAGS_DEFAULT, slots.data()};
  return spec;
}

}  // namespace ferrule::python

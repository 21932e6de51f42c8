// The classes Model and Runner: an open .ferrule file, and one copy of its state.
#include <vector>

#include "python/host.h"
#include "python/interrupts.h"
#include "python/module.h"
#include "python/tensor.h"

namespace ferrule::python {
namespace {

using Model = std::unique_ptr<ferrule_model, Freeing<ferrule_model_free>>;

struct Runner {
  Ref model;
  std::unique_ptr<ferrule_runner, Freeing<ferrule_runner_free>> handle;
};

PyObject* newModel(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* pathObject = nullptr;
    int trusts = 0;
    int describes = 0;
    parse(arguments, keywords, "O|$pp:Model", {"path", "trust_weights", "describe", nullptr},
          &pathObject, &trusts, &describes);
    const std::string path = toPath(pathObject);
    const uint32_t flags = (trusts != 0 ? FERRULE_OPEN_TRUST_WEIGHTS : 0) |
                           (describes != 0 ? FERRULE_OPEN_DESCRIBE : 0);
    ferrule_model* model = nullptr;
    ModuleState::of(type).callWithoutGil(ferrule_model_open, path.c_str(), flags, &model);
    return Boxed<Model>::create(type, Model(model));
  });
}

template <const char* (*read)(const ferrule_model*)>
PyObject* text(PyObject* self, void* /*unused*/) {
  return guarded([&] {
    const char* found = read(Boxed<Model>::of(self).get());
    return found == nullptr ? none() : toPython(found);
  });
}

PyObject* bind(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(Py_TYPE(self));
    const char* name = nullptr;
    PyObject* tensor = nullptr;
    parse(arguments, nullptr, "sO!:bind", {"", "", nullptr}, &name, state.tensorType, &tensor);
    const DLTensor view = Boxed<Tensor>::of(tensor).view();
    state.callWithoutGil(ferrule_model_bind, Boxed<Model>::of(self).get(), name, &view);
    return none();
  });
}

PyObject* newRunner(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(type);
    PyObject* model = nullptr;
    int threads = 0;
    parse(arguments, keywords, "O!i:Runner", {"model", "threads", nullptr}, state.modelType, &model,
          &threads);
    Runner runner{share(model)};
    ferrule_runner* handle = nullptr;
    state.callWithoutGil(ferrule_runner_create, Boxed<Model>::of(model).get(), threads, &handle);
    runner.handle.reset(handle);
    return Boxed<Runner>::create(type, std::move(runner));
  });
}

/// One run, and the context of its callbacks.
class Run {
 public:
  Run(PyObject* self, Host* host)
      : state_(ModuleState::of(Py_TYPE(self))),
        runner_(Boxed<Runner>::of(self)),
        model_(Boxed<Model>::of(runner_.model.get()).get()),
        host_(host) {}

  /// With `threads` above 0, it runs on so many of the host's threads.
  Ref operator()(PyObject* sequence, int32_t threads) {
    const Ref tensors = own(PySequence_Tuple(sequence));
    std::vector<DLTensor> inputs(PyTuple_Size(tensors.get()));
    for (Py_ssize_t index = 0; index < std::ssize(inputs); ++index) {
      inputs[index] = viewInput(PyTuple_GetItem(tensors.get(), index), index);
    }
    const bool borrows = threads > 0 && host_ != nullptr && host_->lends(threads);
    ferrule_options options{.struct_size = sizeof(ferrule_options),
                            .threads = host_ == nullptr ? threads : host_->affordable(threads),
                            .context = this,
                            .parallel_for = borrows ? parallelFor : nullptr,
                            .should_stop = isInterrupted};
    if (host_ != nullptr) host_->place(options);
    const size_t count = ferrule_model_count(model_, FERRULE_OUTPUT);
    std::vector<DLManagedTensorVersioned*> outputs(count);
    std::vector<std::unique_ptr<DLManagedTensorVersioned, Freeing<ferrule_tensor_free>>> owned(
        count);
    char* message = nullptr;
    gil_.release();
    const ferrule_status status =
        ferrule_runner_run(runner_.handle.get(), inputs.data(), inputs.size(), outputs.data(),
                           count, &options, &message);
    gil_.acquire();
    state_.check(status, message);
    for (size_t index = 0; index < count; ++index) owned[index].reset(outputs[index]);
    Ref results = own(PyList_New(0));
    for (auto& output : owned) {
      append(results, Boxed<Tensor>::create(state_.tensorType, Tensor::adopt(output.release())));
    }
    return results;
  }

 private:
  static int isInterrupted(void* context) {
    Run& run = *static_cast<Run*>(context);
    return run.interrupts_.poll(run.gil_);
  }

  static void parallelFor(void* context, int32_t workers, ferrule_work work, void* argument) {
    static_cast<Run*>(context)->host_->parallelFor(workers, work, argument);
  }

  DLTensor viewInput(PyObject* tensor, size_t index) {
    const ferrule_tensor_info* input = ferrule_model_info(model_, FERRULE_INPUT, index);
    if (input == nullptr) state_.fail(FERRULE_INVALID_ARGUMENT, "there are too many inputs");
    const auto subject = [&] { return std::string("argument '") + input->name + "'"; };
    View view;
    if (Py_TYPE(tensor) == state_.tensorType) {
      view = {Boxed<Tensor>::of(tensor).view(), nullptr, !Boxed<Tensor>::of(tensor).readOnly};
    } else if (host_ == nullptr) {
      state_.fail(FERRULE_INVALID_ARGUMENT, subject() + " is no Tensor");
    } else {
      try {
        view = host_->borrow(tensor);
      } catch (const PythonError&) {
        refuseTensor(state_, subject(), tensor);
      }
    }
    if (!view.writable && input->written != 0) {
      state_.fail(FERRULE_INVALID_ARGUMENT,
                  subject() +
                      " is written to, but is read-only or can only be exported as a copy; "
                      "pass a writable copy of it");
    }
    if (view.capsule) capsules_.push_back(std::move(view.capsule));
    return view.tensor;
  }

  const ModuleState& state_;
  const Runner& runner_;
  const ferrule_model* model_;
  Host* host_;  ///< may be null
  Gil gil_;
  Interrupts interrupts_;
  std::vector<Ref> capsules_;
};

PyObject* run(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    PyObject* inputs = nullptr;
    PyObject* host = nullptr;
    int threads = 0;
    parse(arguments, nullptr, "O|O!i:run", {"", "", "", nullptr}, &inputs,
          ModuleState::of(Py_TYPE(self)).hostType, &host, &threads);
    return Run(self, host == nullptr ? nullptr : &Boxed<Host>::of(host))(inputs, threads);
  });
}

PyObject* stateAt(PyObject* self, PyObject* arguments) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(Py_TYPE(self));
    Py_ssize_t index = 0;
    parse(arguments, nullptr, "n:state", {"", nullptr}, &index);
    DLManagedTensorVersioned* tensor = nullptr;
    state.call(ferrule_runner_state, Boxed<Runner>::of(self).handle.get(), index, &tensor);
    return Boxed<Tensor>::create(state.tensorType, Tensor::adopt(tensor));
  });
}

PyObject* reset(PyObject* self, PyObject* /*unused*/) {
  Gil gil;
  gil.release();
  ferrule_runner_reset(Boxed<Runner>::of(self).handle.get());
  gil.acquire();
  return none().release();
}

PyObject* seed(PyObject* self, PyObject* number) {
  const auto bits = static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(number));
  if (PyErr_Occurred() != nullptr) return nullptr;
  ferrule_runner_seed(Boxed<Runner>::of(self).handle.get(), bits);
  return none().release();
}

}  // namespace

PyType_Spec& modelSpec() {
  static std::array methods = {method("bind", bind, METH_VARARGS), PyMethodDef{}};
  static std::array properties = {
      PyGetSetDef{"description", text<ferrule_model_description>},
      PyGetSetDef{"instruction_set", text<ferrule_model_instruction_set>}, PyGetSetDef{}};
  static std::array slots = {slot(Py_tp_new, newModel), slot(Py_tp_dealloc, Boxed<Model>::destroy),
                             slot(Py_tp_methods, methods.data()),
                             slot(Py_tp_getset, properties.data()), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Model", sizeof(Boxed<Model>), 0, Py_TPFLAGS_DEFAULT,
                             slots.data()};
  return spec;
}

PyType_Spec& runnerSpec() {
  static std::array methods = {
      method("run", run, METH_VARARGS), method("state", stateAt, METH_VARARGS),
      method("reset", reset, METH_NOARGS), method("seed", seed, METH_O), PyMethodDef{}};
  static std::array slots = {slot(Py_tp_new, newRunner),
                             slot(Py_tp_dealloc, Boxed<Runner>::destroy),
                             slot(Py_tp_methods, methods.data()), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Runner", sizeof(Boxed<Runner>), 0, Py_TPFLAGS_DEFAULT,
                             slots.data()};
  return spec;
}

}  // namespace ferrule::python

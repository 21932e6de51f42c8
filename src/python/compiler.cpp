#include "python/compiler.h"

#include <vector>

#include "compiler/c_api.h"
#include "python/module.h"
#include "python/os.h"

namespace ferrule::python {
namespace {

std::string compilerPath() { return os::besideExtension("libferrule_compiler.so"); }

[[noreturn]] void failInstallation(const ModuleState& state, const std::string& cause) {
  state.fail(FERRULE_INTERNAL_ERROR, "cannot use the compiler: " + cause + "; reinstall Ferrule");
}

struct Compiler {
  decltype(&ferrule_compiler_compile) compile = nullptr;
  decltype(&ferrule_compiler_offer) offer = nullptr;
  decltype(&ferrule_compiler_operators) operators = nullptr;
  decltype(&ferrule_compiler_query_schemas) querySchemas = nullptr;
  decltype(&ferrule_compiler_free) free = nullptr;

  explicit Compiler(const ModuleState& state) {
    std::string cause;
    void* library = os::loadLibrary(compilerPath(), cause);
    if (library == nullptr) failInstallation(state, cause);
    const auto find = [&]<typename Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(os::findSymbol(library, name));
      if (function == nullptr) failInstallation(state, compilerPath() + " lacks " + name);
    };
    find(compile, "ferrule_compiler_compile");
    find(offer, "ferrule_compiler_offer");
    find(operators, "ferrule_compiler_operators");
    find(querySchemas, "ferrule_compiler_query_schemas");
    find(free, "ferrule_compiler_free");
  }

  std::unique_ptr<char, void (*)(char*)> adopt(char* memory) const { return {memory, free}; }
};

struct Progress {
  PyObject* callback = Py_None;
  Gil gil;
};

/// Also gives Python its chance to handle Ctrl-C.
int reportProgress(void* context, size_t done, size_t total) {
  Progress& progress = *static_cast<Progress*>(context);
  progress.gil.acquire();
  const int result = guardedCallback([&] {
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    check(PyErr_CheckSignals());
    if (progress.callback == Py_None) return;
    call(progress.callback, own(PyLong_FromSize_t(done)).get(),
         own(PyLong_FromSize_t(total)).get());
  });
  progress.gil.release();
  return result;
}

}  // namespace

PyObject* compile(PyObject* module, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* graphObject = nullptr;
    PyObject* folder = Py_None;
    Progress progress;
    ferrule_compiler_options options{
        .threads = 1, .progress = reportProgress, .context = &progress};
    parse(arguments, keywords, "Us|$iOOs:compile",
          {"graph", "isa", "threads", "dump_folder", "progress", "choices", nullptr}, &graphObject,
          &options.isa, &options.threads, &folder, &progress.callback, &options.choices);
    Py_ssize_t graphSize = 0;
    const char* graph = check(PyUnicode_AsUTF8AndSize(graphObject, &graphSize));
    const std::string dumpFolder = folder == Py_None ? "" : toPath(folder);
    options.dump_folder = dumpFolder.c_str();

    const ModuleState& state = ModuleState::of(module);
    const Compiler compiler(state);
    char* program = nullptr;
    size_t size = 0;
    char* message = nullptr;
    progress.gil.release();
    const ferrule_status status =
        compiler.compile(graph, graphSize, &options, &program, &size, &message);
    progress.gil.acquire();
    state.check(status, message, compiler.free);
    const auto bytes = compiler.adopt(program);
    return own(PyBytes_FromStringAndSize(bytes.get(), static_cast<Py_ssize_t>(size)));
  });
}

PyObject* offer(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    PyObject* graphObject = nullptr;
    ferrule_compiler_options options{.threads = 1};
    parse(arguments, nullptr, "Uss:offer", {"", "", "", nullptr}, &graphObject, &options.isa,
          &options.choices);
    Py_ssize_t graphSize = 0;
    const char* graph = check(PyUnicode_AsUTF8AndSize(graphObject, &graphSize));
    const ModuleState& state = ModuleState::of(module);
    const Compiler compiler(state);
    char* offers = nullptr;
    char* message = nullptr;
    Gil gil;
    gil.release();
    const ferrule_status status = compiler.offer(graph, graphSize, &options, &offers, &message);
    gil.acquire();
    state.check(status, message, compiler.free);
    return toPython(compiler.adopt(offers).get());
  });
}

PyObject* operators(PyObject* module, PyObject* /*unused*/) {
  return guarded([&] {
    const ModuleState& state = ModuleState::of(module);
    const Compiler compiler(state);
    char* names = nullptr;
    char* message = nullptr;
    const ferrule_status status = compiler.operators(&names, &message);
    state.check(status, message, compiler.free);
    return own(PyUnicode_Splitlines(toPython(compiler.adopt(names).get()).get(), 0));
  });
}

PyObject* querySchemas(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    const char* question = nullptr;
    PyObject* operands = nullptr;
    parse(arguments, nullptr, "sO!:query_schemas", {"", "", nullptr}, &question, &PyTuple_Type,
          &operands);
    std::vector<const char*> texts;
    std::vector<size_t> sizes;
    for (Py_ssize_t index = 0; index < PyTuple_Size(operands); ++index) {
      Py_ssize_t size = 0;
      texts.push_back(check(PyUnicode_AsUTF8AndSize(PyTuple_GetItem(operands, index), &size)));
      sizes.push_back(size);
    }
    const ModuleState& state = ModuleState::of(module);
    const Compiler compiler(state);
    char* answer = nullptr;
    char* message = nullptr;
    const ferrule_status status = compiler.querySchemas(question, texts.data(), sizes.data(),
                                                        texts.size(), &answer, &message);
    state.check(status, message, compiler.free);
    return toPython(compiler.adopt(answer).get());
  });
}

PyObject* compilerId(PyObject* module, PyObject* /*unused*/) {
  return guarded([&] {
    const std::string id = os::readBuildId(compilerPath());
    if (id.empty()) {
      failInstallation(ModuleState::of(module), compilerPath() + " is missing or has no build id");
    }
    return toPython(id);
  });
}

}  // namespace ferrule::python

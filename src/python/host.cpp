#include "python/host.h"

#include <algorithm>
#include <span>
#include <stdexcept>

#include "python/os.h"
#include "python/tensor.h"
#include "runtime/private_api.h"

namespace ferrule::python {
namespace {

/// As graph text spells it.
std::string shortName(DLDataType type) {
  const std::string bits = std::to_string(type.bits);
  switch (type.code) {
    case kDLBool:
      return "bool";
    case kDLInt:
      return "i" + bits;
    case kDLUInt:
      return "u" + bits;
    case kDLFloat:
      return "f" + bits;
    case kDLBfloat:
      return "bf" + bits;
    case kDLComplex:
      return "c" + bits;
    default:
      throw std::invalid_argument("an output has a dtype that graph text cannot name");
  }
}

bool hasLayout(const DLTensor& tensor, const DLTensor& layout) {
  const bool samePlace =
      tensor.device.device_type == layout.device.device_type &&
      (layout.device.device_type != kDLCUDA || tensor.device.device_id == layout.device.device_id);
  if (!samePlace || tensor.dtype.code != layout.dtype.code ||
      tensor.dtype.bits != layout.dtype.bits) {
    return false;
  }
  const std::span sizes(layout.shape, layout.ndim);
  if (!std::ranges::equal(std::span(tensor.shape, tensor.ndim), sizes)) return false;
  if (tensor.strides == nullptr || std::ranges::count(sizes, 0) > 0) return true;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && tensor.strides[axis] != layout.strides[axis]) return false;
  }
  return true;
}

/// Clears the current exception and returns the first line of its message.
std::string takeCause() {
  const std::string text = toText(takeException().get());
  return text.substr(0, text.find('\n'));
}

std::string describe(PyObject* object) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  std::string text = toText(own(PyObject_GetAttrString(type, "__name__")).get());
  const Ref device(PyObject_GetAttrString(object, "device"));
  PyErr_Clear();
  return device ? text + " on device " + toText(device.get()) : text;
}

PyObject* newHost(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* allocator = nullptr;
    PyObject* exporter = nullptr;
    PyObject* isLazy = Py_None;
    PyObject* library = Py_None;
    PyObject* offset = Py_None;
    PyObject* isConjugate = Py_None;
    PyObject* gpuAllocator = Py_None;
    PyObject* stream = Py_None;
    int isHome = 0;
    PyObject* adopt = Py_None;
    parse(arguments, keywords, "OO|OOOOOOpO:Host",
          {"allocator", "export", "is_lazy", "thread_library", "offset", "is_conjugate",
           "gpu_allocator", "stream", "gpu_results", "adopt", nullptr},
          &allocator, &exporter, &isLazy, &library, &offset, &isConjugate, &gpuAllocator, &stream,
          &isHome, &adopt);
    return Boxed<Host>::create(
        type, Host(share(allocator), share(exporter), share(isLazy), share(isConjugate),
                   share(offset), library == Py_None ? "" : toPath(library),
                   {share(gpuAllocator), share(stream), isHome != 0, share(adopt)}));
  });
}

PyObject* borrowsThreads(PyObject* self, void* /*unused*/) {
  return PyBool_FromLong(Boxed<Host>::of(self).lendsThreads() ? 1 : 0);
}

}  // namespace

Host::Host(Ref allocator, Ref exporter, Ref isLazy, Ref isConjugate, Ref offset,
           const std::string& threadLibrary, Gpu gpu)
    : allocator_(std::move(allocator)),
      exporter_(std::move(exporter)),
      isLazy_(std::move(isLazy)),
      isConjugate_(std::move(isConjugate)),
      offset_(std::move(offset)),
      gpu_(std::move(gpu)),
      quota_(ferrule_private_quota()) {
  if (threadLibrary.empty() || os::isForkedChild()) return;
  if (void* library = os::findLoadedLibrary(threadLibrary)) {
    parallelFor_ =
        reinterpret_cast<TorchParallelFor>(os::findSymbol(library, "torch_parallel_for"));
  }
}

View Host::borrow(PyObject* tensor) {
  const auto holds = [&](const Ref& test) {
    return test.get() != Py_None && check(PyObject_IsTrue(call(test.get(), tensor).get())) != 0;
  };
  if (!holds(isLazy_)) {
    View view = viewOfMemory(tensor);
    if (hasLostItsStorage(tensor, view.tensor)) view.tensor.data = nullptr;
    if (view.tensor.dtype.code != kDLComplex || !holds(isConjugate_)) return view;
  }
  View resolved = hold(tensor);
  resolved.writable = false;
  return resolved;
}

bool Host::hasLostItsStorage(PyObject* tensor, const DLTensor& view) const {
  // Its address is then its offset from null. Real memory seldom lies so low, so few calls ask.
  constexpr uint64_t kLargestOffset = uint64_t{1} << 40;
  const uint64_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  if (address == 0 || address >= kLargestOffset || offset_.get() == Py_None) return false;
  const uint64_t offset = PyLong_AsUnsignedLongLong(call(offset_.get(), tensor).get());
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  return address == offset * (view.dtype.bits / 8);
}

View Host::hold(PyObject* tensor) const { return viewOfCapsule(call(exporter_.get(), tensor)); }

View Host::viewOfMemory(PyObject* tensor) {
  View view;
  return exchange_.view(tensor, view.tensor) ? std::move(view) : hold(tensor);
}

PyObject* Host::allocatorFor(DLDataType type, bool onGpu) {
  const std::tuple key(type.code, type.bits, onGpu);
  auto found = allocators_.find(key);
  if (found == allocators_.end()) {
    found = allocators_
                .emplace(key, call((onGpu ? gpu_.allocator : allocator_).get(),
                                   toPython(shortName(type)).get()))
                .first;
  }
  return found->second.get();
}

std::pair<Ref, void*> Host::allocate(const ModuleState& state, const DLTensor& layout) {
  if (layout.device.device_type == kDLExtDev && gpu_.adopt.get() != Py_None) {
    const auto [capsule, address] = allocateCapsule(state, layout);
    return {call(gpu_.adopt.get(), capsule.get()), address};
  }
  PyObject* allocator = allocatorFor(layout.dtype, layout.device.device_type != kDLCPU);
  const Ref sizes = toTuple(layout.shape, layout.ndim);
  const Ref strides = toTuple(layout.strides, layout.ndim);
  Ref tensor = PyTuple_CheckExact(allocator)
                   ? call(check(PyTuple_GetItem(allocator, 0)), sizes.get(), strides.get(),
                          check(PyTuple_GetItem(allocator, 1)))
                   : call(allocator, sizes.get(), strides.get());
  const View view = viewOfMemory(tensor.get());
  if (!view.writable || !hasLayout(view.tensor, layout)) {
    PyErr_SetString(
        PyExc_TypeError,
        "the allocator must return a writable tensor of the requested layout and device");
    throw PythonError{};
  }
  return {std::move(tensor), static_cast<char*>(view.tensor.data) + view.tensor.byte_offset};
}

void Host::place(ferrule_options& options) const {
  options.outputs_on_device = gpu_.isHome ? 1 : 0;
  if (gpu_.stream.get() == Py_None) return;
  options.stream = PyLong_AsVoidPtr(own(PyObject_CallNoArgs(gpu_.stream.get())).get());
  if (PyErr_Occurred() != nullptr) throw PythonError{};
}

// OpenMP hangs in a forked child if the parent has used it.
bool Host::lendsThreads() const { return parallelFor_ != nullptr && !os::isForkedChild(); }

void Host::parallelFor(int32_t workers, ferrule_work work, void* argument) const {
  struct Job {
    ferrule_work work;
    void* argument;
  } job{work, argument};
  const Range range = [](int64_t begin, int64_t end, void* context) {
    const Job& job = *static_cast<const Job*>(context);
    for (int64_t worker = begin; worker < end; ++worker) {
      job.work(job.argument, static_cast<int32_t>(worker));
    }
  };
  // If this fails without starting a worker, the runtime does the work itself.
  parallelFor_(0, workers, 1, range, &job);
}

void refuseTensor(const ModuleState& state, const std::string& subject, PyObject* tensor) {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0 ||
      PyErr_ExceptionMatches(PyExc_MemoryError) != 0) {
    throw PythonError{};
  }
  const std::string cause = takeCause();
  state.fail(FERRULE_INVALID_ARGUMENT, subject + ": expected a dense tensor on device cpu, got " +
                                           describe(tensor) + " (" + cause + ")");
}

PyType_Spec& hostSpec() {
  static std::array properties = {PyGetSetDef{"borrows_threads", borrowsThreads}, PyGetSetDef{}};
  static std::array slots = {slot(Py_tp_new, newHost), slot(Py_tp_dealloc, Boxed<Host>::destroy),
                             slot(Py_tp_getset, properties.data()), PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Host", sizeof(Boxed<Host>), 0, Py_TPFLAGS_DEFAULT,
                             slots.data()};
  return spec;
}

}  // namespace ferrule::python

#include "python/tensor.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "python/cuda_array.h"
#include "python/module.h"
#include "runtime/private_api.h"

namespace ferrule::python {
namespace {

constexpr size_t kMostAxes = 255;
constexpr size_t kAlignment = 256;  // which DLPack asks for

struct NamedType {
  std::string_view name;
  uint8_t code;
  uint8_t bits;
};

constexpr auto kTypes = std::to_array<NamedType>({
    {"bool", kDLBool, 8},
    {"int8", kDLInt, 8},
    {"int16", kDLInt, 16},
    {"int32", kDLInt, 32},
    {"int64", kDLInt, 64},
    {"uint8", kDLUInt, 8},
    {"uint16", kDLUInt, 16},
    {"uint32", kDLUInt, 32},
    {"uint64", kDLUInt, 64},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
    {"float8_e5m2", kDLFloat8_e5m2, 8},
    {"float8_e8m0fnu", kDLFloat8_e8m0fnu, 8},
    {"bfloat16", kDLBfloat, 16},
    {"float16", kDLFloat, 16},
    {"float32", kDLFloat, 32},
    {"float64", kDLFloat, 64},
    {"complex32", kDLComplex, 32},
    {"complex64", kDLComplex, 64},
    {"complex128", kDLComplex, 128},
});

[[noreturn]] void fail(PyObject* kind, const std::string& message) {
  PyErr_SetString(kind, message.c_str());
  throw PythonError{};
}

std::string_view nameOf(DLDataType type) {
  for (const auto& [name, code, bits] : kTypes) {
    if (code == type.code && bits == type.bits && type.lanes == 1) return name;
  }
  fail(PyExc_BufferError, "DLPack type " + std::to_string(type.code) + " of " +
                              std::to_string(type.bits * type.lanes) + " bits is not supported");
}

DLDataType typeNamed(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &NamedType::name);
  if (found == kTypes.end()) fail(PyExc_ValueError, "there is no dtype " + std::string(name));
  return {found->code, found->bits, 1};
}

/// Also makes sure that the sizes are valid, and that their product fits in bytes.
std::vector<int64_t> rowMajorStrides(std::span<const int64_t> sizes) {
  constexpr int64_t kMostElements = INT64_MAX / 16;
  std::vector<int64_t> strides(sizes.size());
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    if (sizes[axis] < 0 || sizes[axis] > kMostElements / stride) {
      fail(PyExc_BufferError, "a size of " + std::to_string(sizes[axis]) + " is impossible");
    }
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return strides;
}

int64_t bytesOf(const Tensor& tensor) {
  int64_t bytes = tensor.dtype.bits / 8;
  for (const int64_t size : tensor.sizes) bytes *= size;
  return bytes;
}

Tensor describe(const DLTensor& source, std::shared_ptr<void> owner, bool readOnly) {
  const DLDeviceType device = source.device.device_type;
  const bool isOnGpu = device == kDLCUDA || device == kDLCUDAManaged || device == kDLExtDev;
  if (!isOnGpu && device != kDLCPU && device != kDLCUDAHost && device != kDLROCMHost) {
    fail(PyExc_BufferError,
         "it is on DLPack device type " + std::to_string(device) + ", not cpu or cuda");
  }
  const auto rank = static_cast<size_t>(source.ndim);
  if (rank > kMostAxes || (rank > 0 && source.shape == nullptr)) {
    fail(PyExc_BufferError, "it has rank " + std::to_string(source.ndim) + " or lacks its sizes");
  }
  nameOf(source.dtype);
  Tensor tensor{.owner = std::move(owner),
                .data = static_cast<std::byte*>(source.data) + source.byte_offset,
                .dtype = source.dtype,
                .sizes = {source.shape, source.shape + rank},
                .readOnly = readOnly,
                .device = isOnGpu ? source.device : DLDevice{kDLCPU, 0}};
  tensor.strides = rowMajorStrides(tensor.sizes);
  if (source.strides != nullptr) std::copy_n(source.strides, rank, tensor.strides.begin());
  if (source.data == nullptr && bytesOf(tensor) > 0) fail(PyExc_BufferError, "it has no data");
  return tensor;
}

/// Runs what may be Python code, on any thread and perhaps while an exception is being raised.
void withGil(const auto& action) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  action();
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
}

template <typename Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <typename Managed>
constexpr const char* kUnused = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
constexpr const char* kUsed = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <typename Managed>
Managed* unusedContent(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kUnused<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, kUnused<Managed>));
}

/// The new name tells the capsule's destructor that calling the deleter is now our task.
template <typename Managed>
std::shared_ptr<void> takeOver(PyObject* capsule, Managed* managed) {
  check(PyCapsule_SetName(capsule, kUsed<Managed>));
  return {managed, [](Managed* content) {
            if (content->deleter != nullptr) withGil([&] { content->deleter(content); });
          }};
}

Tensor consume(PyObject* capsule) {
  if (auto* legacy = unusedContent<DLManagedTensor>(capsule)) {
    return describe(legacy->dl_tensor, takeOver(capsule, legacy), false);
  }
  auto* managed = unusedContent<DLManagedTensorVersioned>(capsule);
  if (managed == nullptr) {
    const bool used = PyCapsule_IsValid(capsule, kUsed<DLManagedTensor>) != 0 ||
                      PyCapsule_IsValid(capsule, kUsed<DLManagedTensorVersioned>) != 0;
    fail(PyExc_BufferError,
         used ? "its DLPack capsule has been consumed already" : "it gave no DLPack capsule");
  }
  // Of another major version, only the version itself and the deleter may be read.
  std::shared_ptr<void> owner = takeOver(capsule, managed);
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    fail(PyExc_BufferError, "its capsule is of DLPack " + std::to_string(managed->version.major) +
                                ", but Ferrule reads DLPack " +
                                std::to_string(DLPACK_MAJOR_VERSION));
  }
  constexpr uint64_t kNotWritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  return describe(managed->dl_tensor, std::move(owner), (managed->flags & kNotWritable) != 0);
}

Ref askForCapsule(PyObject* producer) {
  if (PyCapsule_CheckExact(producer)) return share(producer);
  const Ref method = own(PyObject_GetAttrString(producer, "__dlpack__"));
  const Ref keywords =
      own(Py_BuildValue("{s(ii)}", "max_version", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  Ref capsule(PyObject_Call(method.get(), own(PyTuple_New(0)).get(), keywords.get()));
  if (capsule) return capsule;
  // Producers from before DLPack 1.0 do not know the keyword.
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw PythonError{};
  PyErr_Clear();
  return call(method.get());
}

template <typename Managed>
Ref produce(Tensor tensor, uint64_t flags) {
  struct Export {
    Tensor tensor;
    Managed managed = {.dl_tensor = tensor.view()};
  };
  auto exported = std::make_unique<Export>(Export{std::move(tensor)});
  Managed& managed = exported->managed;
  managed.manager_ctx = exported.get();
  managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (kVersioned<Managed>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = flags;
  }
  Ref capsule = own(PyCapsule_New(&managed, kUnused<Managed>, [](PyObject* self) {
    if (auto* unused = unusedContent<Managed>(self)) unused->deleter(unused);
  }));
  std::ignore = exported.release();
  return capsule;
}

void copyAxes(const Tensor& to, std::byte* target, const Tensor& from, const std::byte* source,
              size_t axis) {
  const int64_t bytes = to.dtype.bits / 8;
  const bool isRun =
      axis + 1 == to.sizes.size() && to.strides[axis] == 1 && from.strides[axis] == 1;
  if (isRun || axis == to.sizes.size()) {
    std::memmove(target, source, isRun ? bytes * to.sizes[axis] : bytes);
    return;
  }
  for (int64_t index = 0; index < to.sizes[axis]; ++index) {
    copyAxes(to, target + index * to.strides[axis] * bytes, from,
             source + index * from.strides[axis] * bytes, axis + 1);
  }
}

void copyElements(const Tensor& to, const Tensor& from) {
  if (bytesOf(to) == 0) return;
  Gil gil;
  gil.release();
  copyAxes(to, to.data, from, from.data, 0);
  gil.acquire();
}

Tensor rowMajorCopy(const Tensor& source) {
  constexpr std::align_val_t kAligned{kAlignment};
  const std::shared_ptr<void> memory(operator new(bytesOf(source), kAligned),
                                     [](void* block) { operator delete(block, kAligned); });
  Tensor copy{memory, static_cast<std::byte*>(memory.get()), source.dtype, source.sizes,
              rowMajorStrides(source.sizes)};
  copyElements(copy, source);
  return copy;
}

/// Waits for the GPU, and then copies so many bytes from the tensor's first element on.
void download(PyObject* self, void* to, int64_t bytes) {
  const Tensor& tensor = Boxed<Tensor>::of(self);
  ModuleState::of(Py_TYPE(self))
      .callWithoutGil(ferrule_private_transfer, tensor.device, ferrule_private_direction::Download,
                      to, tensor.data, bytes);
}

/// The tensor itself, or a copy if it is on a GPU.
Tensor inMainMemory(PyObject* self) {
  Tensor tensor = Boxed<Tensor>::of(self);
  if (!tensor.isOnGpu()) return tensor;
  int64_t elements = 1;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.strides[axis] < 0)
      fail(PyExc_BufferError, "it is on a GPU and has a negative stride");
    elements += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  }
  const auto memory = std::make_shared<std::vector<std::byte>>(
      bytesOf(tensor) > 0 ? elements * (tensor.dtype.bits / 8) : 0);
  download(self, memory->data(), std::ssize(*memory));
  return {memory, memory->data(), tensor.dtype, tensor.sizes, tensor.strides, true};
}

PyObject* newTensor(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* producer = nullptr;
    parse(arguments, keywords, "O:Tensor", {"", nullptr}, &producer);
    return Boxed<Tensor>::create(type, consume(askForCapsule(producer).get()));
  });
}

PyObject* toCapsule(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* stream = Py_None;
    PyObject* newest = Py_None;
    PyObject* device = Py_None;
    int copies = 0;
    parse(arguments, keywords, "|$OOOp:__dlpack__",
          {"stream", "max_version", "dl_device", "copy", nullptr}, &stream, &newest, &device,
          &copies);
    const Tensor& own = Boxed<Tensor>::of(self);
    if (stream != Py_None && !own.isOnGpu())
      fail(PyExc_ValueError, "a tensor on the cpu takes no stream");
    const std::vector<int64_t> here = {own.device.device_type, own.device.device_id};
    const std::vector<int64_t> there = device == Py_None ? here : toNumbers(device);
    const bool toCpu = there == std::vector<int64_t>{kDLCPU, 0};
    if (own.isOnGpu() && (copies != 0 ? !toCpu : there != here)) {
      fail(PyExc_BufferError, "the tensor can be exported as it is, or with copy=True to the cpu");
    }
    if (!own.isOnGpu() && !toCpu)
      fail(PyExc_BufferError, "the tensor can only be exported to the cpu");
    if (own.isOnGpu()) download(self, nullptr, 0);  // so that any stream may use it
    const std::vector<int64_t> version =
        newest == Py_None ? std::vector<int64_t>{0, 0} : toNumbers(newest);
    if (version.size() != 2) fail(PyExc_TypeError, "max_version must be a pair of integers");
    Tensor tensor = copies != 0 ? rowMajorCopy(inMainMemory(self)) : own;
    const uint64_t flags = (tensor.readOnly ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                           (copies != 0 ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
    if (version[0] >= DLPACK_MAJOR_VERSION) {
      return produce<DLManagedTensorVersioned>(std::move(tensor), flags);
    }
    if (tensor.readOnly) {
      fail(PyExc_BufferError, "a legacy capsule cannot say that it is read-only; pass max_version");
    }
    return produce<DLManagedTensor>(std::move(tensor), flags);
  });
}

PyObject* deviceOf(PyObject* self, PyObject* /*unused*/) {
  const DLDevice device = Boxed<Tensor>::of(self).device;
  return Py_BuildValue("ii", device.device_type, device.device_id);
}

PyObject* cudaArray(PyObject* self, void* /*unused*/) {
  return guarded([&] {
    const DLDeviceType place = Boxed<Tensor>::of(self).device.device_type;
    if (place != kDLCUDA && place != kDLCUDAManaged)
      fail(PyExc_AttributeError, "the tensor is not on cuda");
    download(self, nullptr, 0);
    return cudaArrayInterface(Boxed<Tensor>::of(self));
  });
}

PyObject* toBytes(PyObject* self, PyObject* /*unused*/) {
  return guarded([&] {
    const Tensor tensor = inMainMemory(self);
    Ref bytes = own(PyBytes_FromStringAndSize(nullptr, bytesOf(tensor)));
    copyElements({nullptr, reinterpret_cast<std::byte*>(PyBytes_AsString(bytes.get())),
                  tensor.dtype, tensor.sizes, rowMajorStrides(tensor.sizes)},
                 tensor);
    return bytes;
  });
}

Ref dtypeOf(const Tensor& tensor) { return toPython(nameOf(tensor.dtype)); }
Ref shapeOf(const Tensor& tensor) { return toTuple(tensor.sizes.data(), tensor.sizes.size()); }
Ref stridesOf(const Tensor& tensor) { return toTuple(tensor.strides.data(), tensor.sizes.size()); }
Ref addressOf(const Tensor& tensor) { return own(PyLong_FromVoidPtr(tensor.data)); }
Ref isReadOnly(const Tensor& tensor) { return share(tensor.readOnly ? Py_True : Py_False); }

template <Ref (*read)(const Tensor&)>
PyObject* property(PyObject* self, void* /*unused*/) {
  return guarded([&] { return read(Boxed<Tensor>::of(self)); });
}

PyObject* represent(PyObject* self) {
  return guarded([&] {
    const Tensor& tensor = Boxed<Tensor>::of(self);
    return own(PyUnicode_FromFormat("<DLPack tensor of dtype %S and shape %S>",
                                    dtypeOf(tensor).get(), shapeOf(tensor).get()));
  });
}

}  // namespace

Tensor Tensor::adopt(DLManagedTensorVersioned* managed) {
  std::shared_ptr<void> owner(managed, ferrule_tensor_free);
  const bool readOnly = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  return describe(managed->dl_tensor, std::move(owner), readOnly);
}

DLTensor Tensor::view() {
  return {.data = data,
          .device = device,
          .ndim = static_cast<int32_t>(sizes.size()),
          .dtype = dtype,
          .shape = sizes.data(),
          .strides = strides.data()};
}

PyObject* tensorAt(PyObject* module, PyObject* arguments, PyObject* keywords) {
  return guarded([&] {
    PyObject* owner = nullptr;
    PyObject* address = nullptr;
    const char* dtype = nullptr;
    PyObject* shape = nullptr;
    PyObject* steps = Py_None;
    int readOnly = 0;
    parse(arguments, keywords, "OO!sO|Op:tensor_at",
          {"owner", "address", "dtype", "shape", "strides", "readonly", nullptr}, &owner,
          &PyLong_Type, &address, &dtype, &shape, &steps, &readOnly);
    std::vector<int64_t> sizes = toNumbers(shape);
    std::vector<int64_t> strides = steps == Py_None ? rowMajorStrides(sizes) : toNumbers(steps);
    if (strides.size() != sizes.size()) fail(PyExc_ValueError, "each size needs a stride");
    const bool isView = Py_TYPE(owner) == ModuleState::of(module).tensorType;
    const DLTensor view = {.data = PyLong_AsVoidPtr(address),
                           .device = isView ? Boxed<Tensor>::of(owner).device : DLDevice{kDLCPU, 0},
                           .ndim = static_cast<int32_t>(sizes.size()),
                           .dtype = typeNamed(dtype),
                           .shape = sizes.data(),
                           .strides = strides.data()};
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    std::shared_ptr<void> held(Py_NewRef(owner),
                               [](PyObject* object) { withGil([&] { Py_DecRef(object); }); });
    return Boxed<Tensor>::create(ModuleState::of(module).tensorType,
                                 describe(view, std::move(held), readOnly != 0));
  });
}

std::pair<Ref, void*> allocateCapsule(const ModuleState& state, const DLTensor& layout) {
  DLManagedTensorVersioned* managed = nullptr;
  state.call(ferrule_private_allocate, &layout, &managed);
  Tensor tensor{.owner = {managed, ferrule_tensor_free},
                .data = static_cast<std::byte*>(managed->dl_tensor.data),
                .dtype = layout.dtype,
                .sizes = {layout.shape, layout.shape + layout.ndim},
                .strides = {layout.strides, layout.strides + layout.ndim},
                .device = layout.device};
  return {produce<DLManagedTensor>(std::move(tensor), 0), managed->dl_tensor.data};
}

PyObject* deviceCapsule(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    const char* dtype = nullptr;
    PyObject* shape = nullptr;
    PyObject* steps = nullptr;
    parse(arguments, nullptr, "sOO:device_capsule", {"", "", "", nullptr}, &dtype, &shape, &steps);
    Tensor tensor{.dtype = typeNamed(dtype),
                  .sizes = toNumbers(shape),
                  .strides = toNumbers(steps),
                  .device = {kDLExtDev, 0}};
    if (tensor.strides.size() != tensor.sizes.size())
      fail(PyExc_RuntimeError, "each size needs a stride");
    return allocateCapsule(ModuleState::of(module), tensor.view()).first;
  });
}

PyObject* copyTensor(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    PyTypeObject* type = ModuleState::of(module).tensorType;
    PyObject* target = nullptr;
    PyObject* source = nullptr;
    parse(arguments, nullptr, "O!O!:copy", {"", "", nullptr}, type, &target, type, &source);
    const Tensor& to = Boxed<Tensor>::of(target);
    const Tensor from = inMainMemory(source);
    if (to.readOnly || to.isOnGpu() || to.sizes != from.sizes ||
        nameOf(to.dtype) != nameOf(from.dtype)) {
      fail(PyExc_ValueError, "the target must be writable, and of the source's dtype and shape");
    }
    copyElements(to, from);
    return none();
  });
}

PyType_Spec& tensorSpec() {
  static std::array methods = {method("__dlpack__", toCapsule, METH_VARARGS | METH_KEYWORDS),
                               method("__dlpack_device__", deviceOf, METH_NOARGS),
                               method("tobytes", toBytes, METH_NOARGS), PyMethodDef{}};
  static std::array properties = {PyGetSetDef{"dtype", property<dtypeOf>},
                                  PyGetSetDef{"shape", property<shapeOf>},
                                  PyGetSetDef{"strides", property<stridesOf>},
                                  PyGetSetDef{"address", property<addressOf>},
                                  PyGetSetDef{"readonly", property<isReadOnly>},
                                  PyGetSetDef{"__cuda_array_interface__", cudaArray},
                                  PyGetSetDef{}};
  static std::array slots = {slot(Py_tp_new, newTensor),
                             slot(Py_tp_dealloc, Boxed<Tensor>::destroy),
                             slot(Py_tp_repr, represent),
                             slot(Py_tp_methods, methods.data()),
                             slot(Py_tp_getset, properties.data()),
                             PyType_Slot{}};
  static PyType_Spec spec = {"ferrule._native.Tensor", sizeof(Boxed<Tensor>), 0, Py_TPFLAGS_DEFAULT,
                             slots.data()};
  return spec;
}

}  // namespace ferrule::python

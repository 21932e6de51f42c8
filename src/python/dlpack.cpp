#include "python/dlpack.h"

namespace ferrule::python {
namespace {

template <typename T>
const T* contentOf(PyObject* capsule, const char* name) {
  if (PyCapsule_IsValid(capsule, name) == 0) return nullptr;
  return static_cast<const T*>(PyCapsule_GetPointer(capsule, name));
}

DLPackDLTensorFromPyObjectNoSync findConverter(PyObject* type) {
  const Ref capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
  if (!capsule) {
    PyErr_Clear();
    return nullptr;
  }
  const auto* table = contentOf<DLPackExchangeAPIHeader>(capsule.get(), "dlpack_exchange_api");
  while (table != nullptr && table->version.major != DLPACK_MAJOR_VERSION) table = table->prev_api;
  if (table == nullptr) return nullptr;
  return reinterpret_cast<const DLPackExchangeAPI*>(table)->dltensor_from_py_object_no_sync;
}

}  // namespace

View viewOfCapsule(Ref capsule) {
  if (const auto* legacy = contentOf<DLManagedTensor>(capsule.get(), "dltensor")) {
    return {legacy->dl_tensor, std::move(capsule)};
  }
  const auto* managed = contentOf<DLManagedTensorVersioned>(capsule.get(), "dltensor_versioned");
  if (managed == nullptr || managed->version.major != DLPACK_MAJOR_VERSION) {
    PyErr_Format(PyExc_BufferError, "it gave no unused capsule of DLPack %d", DLPACK_MAJOR_VERSION);
    throw PythonError{};
  }
  constexpr uint64_t kNotWritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  return {managed->dl_tensor, std::move(capsule), (managed->flags & kNotWritable) == 0};
}

DLPackDLTensorFromPyObjectNoSync Exchange::converterFor(PyObject* type) {
  for (const Known& known : recent_) {
    if (known.type.get() == type) return known.convert;
  }
  const auto convert = findConverter(type);
  Known entry{share(type), convert};
  std::swap(recent_[oldest_++ % recent_.size()], entry);
  return convert;
}

bool Exchange::view(PyObject* tensor, DLTensor& result) {
  const auto convert = converterFor(reinterpret_cast<PyObject*>(Py_TYPE(tensor)));
  if (convert == nullptr) return false;
  if (convert(tensor, &result) == 0) return true;
  PyErr_Clear();
  return false;
}

}  // namespace ferrule::python

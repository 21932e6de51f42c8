// The tensor library that Python hands over: its tensors, its allocator and its threads.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "python/dlpack.h"
#include "python/module.h"

namespace ferrule::python {

/// Every method but `parallelFor` needs the GIL.
class Host {
 public:
  /// What it takes to work on a GPU's tensors. The functions may be None.
  struct Gpu {
    Ref allocator;
    Ref stream;
    bool isHome = false;  ///< the results go there even if no input does
    Ref adopt;
  };

  Host(Ref allocator, Ref exporter, Ref isLazy, Ref isConjugate, Ref offset,
       const std::string& threadLibrary, Gpu gpu);

  /// A view that is valid while the caller holds the tensor.
  View borrow(PyObject* tensor);

  /// A view that keeps the memory alive, even if the tensor is later given other storage.
  View hold(PyObject* tensor) const;

  /// A new tensor of this layout, and its address.
  std::pair<Ref, void*> allocate(const ModuleState& state, const DLTensor& layout);

  /// Sets the options that concern GPUs.
  void place(ferrule_options& options) const;

  bool lendsThreads() const;
  /// Torch takes a thread for each core of the machine, whatever a container's quota. They would
  /// spend the quota on spinning, so then fewer run the call, and not on torch's pool.
  int32_t affordable(int32_t threads) const {
    return quota_ > 0 ? std::min(threads, quota_) : threads;
  }
  bool lends(int32_t threads) const { return affordable(threads) == threads && lendsThreads(); }
  void parallelFor(int32_t workers, ferrule_work work, void* argument) const;

 private:
  using Range = void (*)(int64_t begin, int64_t end, void* context);
  using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Range, void*);

  bool hasLostItsStorage(PyObject* tensor, const DLTensor& view) const;
  View viewOfMemory(PyObject* tensor);
  PyObject* allocatorFor(DLDataType type, bool onGpu);

  Ref allocator_;
  Ref exporter_;
  Ref isLazy_;       ///< may be None
  Ref isConjugate_;  ///< may be None
  Ref offset_;       ///< gives a tensor's offset into its storage, in elements; may be None
  Gpu gpu_;
  TorchParallelFor parallelFor_ = nullptr;
  int32_t quota_;
  Exchange exchange_;
  std::map<std::tuple<uint8_t, uint8_t, bool>, Ref> allocators_;  ///< by type code, width and place
};

/// Replaces the exception from a failed `borrow` or `hold` with one that names the tensor.
[[noreturn]] void refuseTensor(const ModuleState& state, const std::string& subject,
                               PyObject* tensor);

}  // namespace ferrule::python

// An open .ferrule file: its code for this CPU, joined to weights that stay where they are mapped.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ferrule/runtime.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/instance.h"
#include "runtime/model/file.h"
#include "runtime/model/owned_tensor.h"

namespace ferrule::runtime {

/// The sizes that a program takes on one axis of one of its inputs.
struct SizeRange {
  size_t feed = 0;
  size_t axis = 0;
  int64_t min = 0;
  int64_t max = 0;
};

struct LoadedVariant {
  const Variant& stored;
  std::shared_ptr<const LoadedProgram> program;
  const Signature& main;
  /// They rule most variants out without the cost of wording a mismatch.
  std::vector<SizeRange> ranges;
  std::unique_ptr<Instance> instance;  ///< null until the model is linked
};

/// Any number of threads may call at once.
class Model {
 public:
  /// `flags` are those of ferrule_model_open.
  Model(os::Mapping mapping, uint32_t flags);

  const Manifest& manifest() const { return file_.manifest(); }
  const std::string& description() const { return description_; }
  /// Null if the model is only described.
  const char* instructionSet() const { return isa_; }
  std::span<const ferrule_tensor_info> tensors(ferrule_role role) const;

  void bind(std::string_view name, const DLTensor& tensor);

  /// Joins the programs to the weights, and packs those if the file has not. Does its work once,
  /// and can be tried again after a failure. What follows needs it done.
  void link(int32_t threads);

  std::span<const LoadedVariant> variants() const { return variants_; }
  DLTensor initialState(size_t index) const { return valueOf(manifest().state[index]); }

 private:
  void loadPrograms();
  void listTensors();
  DLTensor valueOf(const StoredTensor& tensor) const;
  void requireWeights() const;
  std::shared_ptr<Store> makeStore() const;
  void dropPackedOriginals();

  ModelFile file_;
  const char* isa_ = nullptr;
  std::string description_;
  std::array<std::vector<ferrule_tensor_info>, 4> tensors_;  ///< by role
  /// Has a place for each missing tensor, which is null until that is bound.
  std::map<const StoredTensor*, OwnedTensor> supplied_;
  std::map<std::string_view, const StoredTensor*> byName_;
  std::vector<LoadedVariant> variants_;
  ForkSafeMutex linking_;
  std::atomic<bool> linked_ = false;
};

}  // namespace ferrule::runtime

// Runs a model: finds the variant that fits a call, feeds its program, and makes the results.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "ferrule/runtime.h"
#include "runtime/model/model.h"
#include "runtime/model/owned_tensor.h"

namespace ferrule::runtime {

/// Any number of threads may call at once.
class Runner {
 public:
  /// `threads` is at least 1.
  Runner(std::shared_ptr<Model> model, int32_t threads);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  int32_t threads() const { return threads_; }

  /// Touches `outputs` only if it succeeds.
  void run(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
           const ferrule_options& options);

  OwnedTensor state(size_t index) const;
  void reset();
  void seed(int64_t seed) { seed_ = seed; }

 private:
  class Invocation;
  struct Frame;

  int64_t drawSeed();

  std::shared_ptr<Model> model_;
  int32_t threads_;
  std::vector<OwnedTensor> state_;
  std::atomic<int64_t> seed_;
  /// Owns the last call's frame, if no call is using it. It needs no lock, which a fork could hold.
  std::atomic<Frame*> idle_ = nullptr;
};

}  // namespace ferrule::runtime

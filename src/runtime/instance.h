// A program joined to its weights.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "ferrule/runtime.h"
#include "runtime/call.h"
#include "runtime/loaded_program.h"
#include "runtime/store.h"

namespace ferrule::runtime {

/// Any number of threads may call at once. `options.threads` is at least 1.
class Instance {
 public:
  Instance(std::shared_ptr<const LoadedProgram> program, std::shared_ptr<Store> store)
      : program_(std::move(program)), store_(std::move(store)) {}

  /// Does its work once. After a failure it can be tried again.
  void prepare(const ferrule_options& options);

  /// What `run` would say of these inputs.
  Mismatch match(std::string_view entry, std::span<const DLTensor> inputs) const;

  Mismatch run(std::string_view entry, std::span<const DLTensor> inputs,
               const ferrule_options& options, Timing timing = Timing::Steps);

 private:
  gpu::Device& device() const { return store_->residents().device(program_->program().image.isa); }

  std::shared_ptr<const LoadedProgram> program_;
  std::shared_ptr<Store> store_;
  std::mutex preparing_;
  std::atomic<bool> prepared_ = false;
  Constants constants_;
  std::unique_ptr<gpu::Module> module_;
};

}  // namespace ferrule::runtime

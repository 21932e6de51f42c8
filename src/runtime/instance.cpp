#include "runtime/instance.h"

#include "runtime/gpu/execute.h"

namespace ferrule::runtime {
namespace {

void runPrepareEntry(const LoadedProgram& program, const Constants& constants,
                     ferrule_options options) {
  options.on_profile = nullptr;
  const Signature& signature = program.signature("prepare");
  // Not from the pool, which would keep an arena as large as the largest folded weight.
  Workspace workspace;
  if (Mismatch mismatch = signature.match({}, options.threads, workspace.sizes)) {
    throw Failure(FERRULE_INTERNAL_ERROR, "cannot prepare the weights: ", mismatch->what());
  }
  execute({program, signature, {}, options, workspace}, constants);
}

}  // namespace

void Instance::prepare(const ferrule_options& options) {
  if (prepared_.load(std::memory_order_acquire)) return;
  const std::scoped_lock lock(preparing_);
  if (prepared_.load(std::memory_order_relaxed)) return;
  if (program_->isForGpu()) {
    const std::vector<void*> weights = store_->originals(program_->program());
    if (!module_) module_ = device().load(program_->code());
    constants_ = store_->residents().resolve(*program_, *module_, weights);
  } else {
    constants_ = store_->resolve(program_->program(), [&](const Constants& constants) {
      runPrepareEntry(*program_, constants, options);
    });
  }
  prepared_.store(true, std::memory_order_release);
}

Mismatch Instance::match(std::string_view entry, std::span<const DLTensor> inputs) const {
  const WorkspacePool::Lease workspace = store_->workspaces().take();
  return program_->signature(entry).match(inputs, 1, workspace->sizes);
}

Mismatch Instance::run(std::string_view entry, std::span<const DLTensor> inputs,
                       const ferrule_options& options, Timing timing) {
  if (entry == "prepare") {
    throw Failure(FERRULE_INVALID_ARGUMENT, "only ferrule_instance_prepare runs 'prepare'");
  }
  const Signature& signature = program_->signature(entry);
  const WorkspacePool::Lease workspace = store_->workspaces().take();
  if (auto mismatch = signature.match(inputs, options.threads, workspace->sizes)) return mismatch;

  Call call{*program_, signature, inputs, options, *workspace, timing};
  if (program_->isForGpu()) call.outputDevice = gpu::placeOutputs(call, device());
  allocateOutputs(call);
  if (options.on_start != nullptr) options.on_start(options.context);
  prepare(options);
  module_ ? gpu::execute(call, device(), *module_, constants_) : execute(call, constants_);
  return std::nullopt;
}

}  // namespace ferrule::runtime

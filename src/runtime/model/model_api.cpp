// The functions of ferrule/runtime.h for models and runners.
#include <algorithm>
#include <cstring>

#include "ferrule/runtime.h"
#include "runtime/boundary.h"
#include "runtime/model/runner.h"
#include "runtime/options.h"

using namespace ferrule::runtime;

struct ferrule_model {
  std::shared_ptr<Model> shared;
};

struct ferrule_runner : Runner {
  using Runner::Runner;
};

namespace {

void checkFlags(uint32_t flags) {
  const uint32_t unknown = flags & ~uint32_t{FERRULE_OPEN_TRUST_WEIGHTS | FERRULE_OPEN_DESCRIBE};
  if (unknown == 0) return;
  throw Failure(FERRULE_INVALID_ARGUMENT, "unknown flags ", unknown,
                "; this library may be older than the host's header");
}

}  // namespace

ferrule_status ferrule_model_open(const char* path, uint32_t flags, ferrule_model** model,
                                  char** message) {
  return guarded(message, [&] {
    *required(model, "model") = nullptr;
    required(path, "path");
    checkFlags(flags);
    try {
      *model = new ferrule_model{std::make_shared<Model>(os::mapFile(path), flags)};
    } catch (const Failure& failure) {
      throw Failure(failure.status(), path, ": ", failure.what());
    }
    return FERRULE_OK;
  });
}

ferrule_status ferrule_model_load(const void* bytes, size_t size, uint32_t flags,
                                  ferrule_model** model, char** message) {
  return guarded(message, [&] {
    *required(model, "model") = nullptr;
    if (size > 0) required(bytes, "bytes");
    checkFlags(flags);
    readHeader({static_cast<const uint8_t*>(bytes), size});  // before the cost of the copy
    os::Mapping copy{os::allocatePages(static_cast<int64_t>(size)), size};
    std::copy_n(static_cast<const std::byte*>(bytes), size, copy.pages.get());
    *model = new ferrule_model{std::make_shared<Model>(std::move(copy), flags)};
    return FERRULE_OK;
  });
}

void ferrule_model_free(ferrule_model* model) { delete model; }

size_t ferrule_model_count(const ferrule_model* model, ferrule_role role) {
  return model == nullptr ? 0 : model->shared->tensors(role).size();
}

const ferrule_tensor_info* ferrule_model_info(const ferrule_model* model, ferrule_role role,
                                              size_t index) {
  return index < ferrule_model_count(model, role) ? &model->shared->tensors(role)[index] : nullptr;
}

const char* ferrule_model_instruction_set(const ferrule_model* model) {
  return model == nullptr ? nullptr : model->shared->instructionSet();
}

const char* ferrule_model_description(const ferrule_model* model) {
  return model == nullptr ? nullptr : model->shared->description().c_str();
}

ferrule_status ferrule_model_bind(ferrule_model* model, const char* name, const DLTensor* tensor,
                                  char** message) {
  return guarded(message, [&] {
    required(model, "model")->shared->bind(required(name, "name"), *required(tensor, "tensor"));
    return FERRULE_OK;
  });
}

ferrule_status ferrule_runner_create(const ferrule_model* model, int32_t threads,
                                     ferrule_runner** runner, char** message) {
  return guarded(message, [&] {
    *required(runner, "runner") = nullptr;
    checkThreads(threads);
    if (threads == 0) threads = std::min(os::processors(), kMaxThreads);
    *runner = new ferrule_runner(required(model, "model")->shared, threads);
    return FERRULE_OK;
  });
}

void ferrule_runner_free(ferrule_runner* runner) { delete runner; }

ferrule_status ferrule_runner_run(ferrule_runner* runner, const DLTensor* inputs,
                                  size_t input_count, DLManagedTensorVersioned** outputs,
                                  size_t output_count, const ferrule_options* options,
                                  char** message) {
  return guarded(message, [&] {
    if (output_count > 0) std::fill_n(required(outputs, "outputs"), output_count, nullptr);
    if (input_count > 0) required(inputs, "inputs");
    required(runner, "runner");
    runner->run({inputs, input_count}, {outputs, output_count},
                withDefaults(options, runner->threads()));
    return FERRULE_OK;
  });
}

ferrule_status ferrule_runner_state(ferrule_runner* runner, size_t index,
                                    DLManagedTensorVersioned** tensor, char** message) {
  return guarded(message, [&] {
    *required(tensor, "tensor") = nullptr;
    *tensor = required(runner, "runner")->state(index).release();
    return FERRULE_OK;
  });
}

void ferrule_runner_reset(ferrule_runner* runner) {
  if (runner != nullptr) runner->reset();
}

void ferrule_runner_seed(ferrule_runner* runner, int64_t seed) {
  if (runner != nullptr) runner->seed(seed);
}

void ferrule_tensor_free(DLManagedTensorVersioned* tensor) {
  if (tensor != nullptr && tensor->deleter != nullptr) tensor->deleter(tensor);
}

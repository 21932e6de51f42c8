#include "runtime/private_api.h"

#include <set>

#include "runtime/boundary.h"
#include "runtime/handles.h"
#include "runtime/isa.h"
#include "runtime/model/owned_tensor.h"
#include "runtime/quota.h"
#include "runtime/recover.h"
#include "runtime/tensor.h"

using namespace ferrule::runtime;

namespace {

ferrule_status list(const Program& program, ferrule_private_visitor visit, void* context) {
  using enum ferrule_private_role;
  const auto tell = [&](ferrule_private_role role, const std::string& name, uint64_t bytes = 0) {
    if (visit(context, role, name.c_str(), bytes) == 0) return;
    throw Failure(FERRULE_CANCELLED, "the host stopped the listing");
  };
  const std::vector<WeightUse> uses = weightUses(program);
  std::set<size_t> recoverable;
  for (const Remnant& remnant : program.remnants) recoverable.insert(remnant.weight);
  for (size_t index = 0; index < uses.size(); ++index) {
    const std::string& name = program.weights[index].name;
    if (uses[index] == WeightUse::Always) tell(MainWeight, name);
    if (uses[index] == WeightUse::ToPrepare) tell(PrepareWeight, name);
    if (recoverable.contains(index)) tell(Recoverable, name);
  }
  std::set<std::string_view> keys;
  for (const Prepared& buffer : program.prepared) {
    if (keys.insert(buffer.key).second) tell(Packing, buffer.key, buffer.bytes);
  }
  return FERRULE_OK;
}

}  // namespace

ferrule_status ferrule_private_list(const void* bytes, size_t size, ferrule_private_visitor visit,
                                    void* context, char** message) {
  return guarded(message, [&] {
    return list(deserialize({static_cast<const uint8_t*>(bytes), size}), visit, context);
  });
}

ferrule_status ferrule_private_list_loaded(const ferrule_program* program,
                                           ferrule_private_visitor visit, void* context,
                                           char** message) {
  return guarded(message, [&] { return list(program->loaded->program(), visit, context); });
}

const char* ferrule_private_extension(size_t index) {
  return index < extensions().size() ? extensions()[index] : nullptr;
}

ferrule_status ferrule_private_match(ferrule_instance* instance, const char* entry,
                                     const DLTensor* inputs, size_t input_count, char** message) {
  return guarded(message, [&] {
    const Mismatch mismatch = instance->match(entry, {inputs, input_count});
    return mismatch ? report(mismatch->status(), mismatch->what(), message) : FERRULE_OK;
  });
}

ferrule_status ferrule_private_time_tasks(ferrule_instance* instance, const char* entry,
                                          const DLTensor* inputs, size_t input_count,
                                          const ferrule_options* options, char** message) {
  return guarded(message, [&] {
    const Mismatch mismatch = instance->run(entry, {inputs, input_count}, *options, Timing::Tasks);
    return mismatch ? report(mismatch->status(), mismatch->what(), message) : FERRULE_OK;
  });
}

ferrule_status ferrule_private_device(const char* api, int32_t index, char** text, char** message) {
  return guarded(message, [&] {
    const gpu::Device& device = gpu::Device::open(api, index);
    *text = strdup(toText(device.label(), "\n", device.target()).c_str());
    return *text != nullptr ? FERRULE_OK : FERRULE_OUT_OF_MEMORY;
  });
}

void ferrule_private_use_device(ferrule_store* store, int32_t index) {
  store->shared->residents().choose(index);
}

ferrule_status ferrule_private_transfer(DLDevice place, ferrule_private_direction direction,
                                        void* to, void* from, int64_t bytes, char** message) {
  return guarded(message, [&] {
    gpu::Device& device = gpu::Device::holding(place);
    if (bytes > 0 && (to == nullptr || from == nullptr)) {
      throw Failure(FERRULE_INVALID_ARGUMENT, "a tensor has no data, since its storage was freed");
    }
    if (direction == ferrule_private_direction::Upload) {
      device.upload(nullptr, static_cast<gpu::Address>(to), from, bytes);
    } else if (direction == ferrule_private_direction::Within) {
      device.copy(nullptr, static_cast<gpu::Address>(to), static_cast<gpu::Address>(from), bytes);
    } else {
      device.finish();
      device.download(nullptr, to, static_cast<gpu::Address>(from), bytes);
    }
    return FERRULE_OK;
  });
}

ferrule_status ferrule_private_allocate(const DLTensor* layout, DLManagedTensorVersioned** tensor,
                                        char** message) {
  return guarded(message, [&] {
    for (int axis = 0; axis < layout->ndim; ++axis) {
      if (layout->shape[axis] >= 0 && layout->strides[axis] >= 0) continue;
      throw Failure(FERRULE_INVALID_ARGUMENT, "no size or stride may be negative, but they are ",
                    sizesOf(*layout), " and ", stridesOf(*layout));
    }
    *tensor = allocateTensor(*layout).release();
    return FERRULE_OK;
  });
}

ferrule_status ferrule_private_memory(int trim, int64_t* held, int64_t* spare, char** message) {
  return guarded(message, [&] {
    gpu::Device& device = gpu::Device::holding({kDLExtDev, 0});
    if (trim != 0) device.spares().trim();
    *held = device.allocatedBytes();
    *spare = device.spares().bytes();
    return FERRULE_OK;
  });
}

int32_t ferrule_private_quota() {
  int32_t quota = 0;
  guarded(nullptr, [&] {
    quota = os::processorQuota();
    return FERRULE_OK;
  });
  return quota;
}

ferrule_status ferrule_private_release(ferrule_store* store, const char* name, char** message) {
  return guarded(message, [&] {
    store->shared->release(name);
    return FERRULE_OK;
  });
}

ferrule_status ferrule_private_packing(ferrule_store* store, const char* key, const void** data,
                                       int64_t* bytes, char** message) {
  return guarded(message, [&] {
    const auto packing = store->shared->packing(key);
    *data = packing ? packing->data() : nullptr;
    *bytes = packing ? std::ssize(*packing) : -1;
    return FERRULE_OK;
  });
}

ferrule_status ferrule_private_recover(const ferrule_program* program, ferrule_store* store,
                                       const char* name, const DLTensor* tensor, char** message) {
  return guarded(message, [&] {
    recover(program->loaded->program(), *store->shared, name, *tensor);
    return FERRULE_OK;
  });
}

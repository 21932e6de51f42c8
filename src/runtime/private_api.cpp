#include "runtime/private_api.h"

#include <set>

#include "runtime/boundary.h"
#include "runtime/handles.h"
#include "runtime/isa.h"
#include "runtime/quota.h"
#include "runtime/recover.h"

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

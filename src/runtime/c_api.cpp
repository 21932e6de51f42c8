// The functions of ferrule/runtime.h, up to models and runners.
#include <cstdlib>
#include <memory>

#include "ferrule/runtime.h"
#include "runtime/boundary.h"
#include "runtime/handles.h"
#include "runtime/isa.h"
#include "runtime/options.h"

using namespace ferrule::runtime;

namespace {

const TensorSpec* findInput(const ferrule_program* program, const char* name, size_t index) {
  if (program == nullptr || name == nullptr) return nullptr;
  for (const Entry& entry : program->loaded->program().entries) {
    if (entry.name == name && index < entry.inputs.size()) return &entry.inputs[index];
  }
  return nullptr;
}

}  // namespace

uint32_t ferrule_abi_version() { return FERRULE_ABI_VERSION; }

void ferrule_message_free(char* message) { std::free(message); }

const char* ferrule_instruction_set(size_t index) {
  return index < instructionSets().size() ? instructionSets()[index] : nullptr;
}

ferrule_status ferrule_program_load(const void* bytes, size_t size, ferrule_program** program,
                                    char** message) {
  return guarded(message, [&] {
    *required(program, "program") = nullptr;
    if (size > 0) required(bytes, "bytes");
    Program data = deserialize({static_cast<const uint8_t*>(bytes), size});
    *program = new ferrule_program{std::make_shared<LoadedProgram>(std::move(data))};
    return FERRULE_OK;
  });
}

void ferrule_program_free(ferrule_program* program) { delete program; }

const char* ferrule_program_input_name(const ferrule_program* program, const char* entry,
                                       size_t index) {
  const TensorSpec* input = findInput(program, entry, index);
  return input == nullptr ? nullptr : input->name.c_str();
}

int ferrule_program_input_is_written(const ferrule_program* program, const char* entry,
                                     size_t index) {
  const TensorSpec* input = findInput(program, entry, index);
  return input != nullptr && input->written ? 1 : 0;
}

ferrule_status ferrule_store_create(ferrule_store** store, char** message) {
  return guarded(message, [&] {
    *required(store, "store") = nullptr;
    *store = new ferrule_store{std::make_shared<Store>()};
    return FERRULE_OK;
  });
}

void ferrule_store_free(ferrule_store* store) { delete store; }

ferrule_status ferrule_store_bind(ferrule_store* store, const char* name, const DLTensor* tensor,
                                  char** message) {
  return guarded(message, [&] {
    required(store, "store")->shared->bind(required(name, "name"), *required(tensor, "tensor"));
    return FERRULE_OK;
  });
}

size_t ferrule_store_prepared_bytes(const ferrule_store* store) {
  return store == nullptr ? 0 : store->shared->preparedBytes();
}

ferrule_status ferrule_instance_create(const ferrule_program* program, ferrule_store* store,
                                       ferrule_instance** instance, char** message) {
  return guarded(message, [&] {
    *required(instance, "instance") = nullptr;
    *instance = new ferrule_instance(required(program, "program")->loaded,
                                     required(store, "store")->shared);
    return FERRULE_OK;
  });
}

void ferrule_instance_free(ferrule_instance* instance) { delete instance; }

ferrule_status ferrule_instance_prepare(ferrule_instance* instance, const ferrule_options* options,
                                        char** message) {
  return guarded(message, [&] {
    required(instance, "instance")->prepare(withDefaults(options));
    return FERRULE_OK;
  });
}

ferrule_status ferrule_instance_run(ferrule_instance* instance, const char* entry,
                                    const DLTensor* inputs, size_t input_count,
                                    const ferrule_options* options, char** message) {
  return guarded(message, [&] {
    if (input_count > 0) required(inputs, "inputs");
    const Mismatch mismatch =
        required(instance, "instance")
            ->run(required(entry, "entry"), {inputs, input_count}, withDefaults(options));
    return mismatch ? report(mismatch->status(), mismatch->what(), message) : FERRULE_OK;
  });
}

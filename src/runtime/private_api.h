// What the Python extension needs of the runtime beyond ferrule/runtime.h, whose conventions hold
// here too. The two libraries ship together, so these functions may change in any release.
#pragma once

#include "ferrule/runtime.h"

extern "C" {

enum class ferrule_private_role : uint8_t { MainWeight, PrepareWeight, Packing, Recoverable };

/// `bytes` is 0 for a weight. Any result but 0 cancels the listing.
using ferrule_private_visitor = int (*)(void* context, ferrule_private_role role, const char* name,
                                        uint64_t bytes);

/// Lists the weights and packings of a serialized program, which may be for any CPU.
FERRULE_API ferrule_status ferrule_private_list(const void* bytes, size_t size,
                                                ferrule_private_visitor visit, void* context,
                                                char** message);
/// The same for a loaded one.
FERRULE_API ferrule_status ferrule_private_list_loaded(const ferrule_program* program,
                                                       ferrule_private_visitor visit, void* context,
                                                       char** message);

/// As ferrule_instruction_set, for the extensions of `runtime/isa.h`.
FERRULE_API const char* ferrule_private_extension(size_t index);

/// Fails as ferrule_instance_run would for these inputs, but runs nothing.
FERRULE_API ferrule_status ferrule_private_match(ferrule_instance* instance, const char* entry,
                                                 const DLTensor* inputs, size_t input_count,
                                                 char** message);

/// As ferrule_instance_run, but the tasks that it makes for `options->threads` run one after
/// another on this thread. `on_profile` gets the time of each, and a null label after those of each
/// step.
FERRULE_API ferrule_status ferrule_private_time_tasks(ferrule_instance* instance, const char* entry,
                                                      const DLTensor* inputs, size_t input_count,
                                                      const ferrule_options* options,
                                                      char** message);

/// Describes a device of "opencl" or "cuda", or with an index of -1 the default one: its label,
/// a newline, and its limits as the compiler takes them. Free the text like a message.
FERRULE_API ferrule_status ferrule_private_device(const char* api, int32_t index, char** text,
                                                  char** message);

/// Chooses the device of the store's programs for GPUs, before the first is prepared.
FERRULE_API void ferrule_private_use_device(ferrule_store* store, int32_t index);

enum class ferrule_private_direction : uint8_t { Upload, Download, Within };

/// Copies to, from or within a device's memory. A download first waits for all of its work.
FERRULE_API ferrule_status ferrule_private_transfer(DLDevice place,
                                                    ferrule_private_direction direction, void* to,
                                                    void* from, int64_t bytes, char** message);

/// An unfilled tensor of this layout, on its device. Free it like an output.
FERRULE_API ferrule_status ferrule_private_allocate(const DLTensor* layout,
                                                    DLManagedTensorVersioned** tensor,
                                                    char** message);

/// The bytes that the default OpenCL device holds, and those of them that only wait to be reused.
FERRULE_API ferrule_status ferrule_private_memory(int trim, int64_t* held, int64_t* spare,
                                                  char** message);

/// The processors that a container's quota pays for, or 0 if there is none.
FERRULE_API int32_t ferrule_private_quota();

FERRULE_API ferrule_status ferrule_private_release(ferrule_store* store, const char* name,
                                                   char** message);

/// Stores -1 in `bytes` if the store has no such packing.
FERRULE_API ferrule_status ferrule_private_packing(ferrule_store* store, const char* key,
                                                   const void** data, int64_t* bytes,
                                                   char** message);

/// Fills the tensor with the named weight, from the store's packings.
FERRULE_API ferrule_status ferrule_private_recover(const ferrule_program* program,
                                                   ferrule_store* store, const char* name,
                                                   const DLTensor* tensor, char** message);
}

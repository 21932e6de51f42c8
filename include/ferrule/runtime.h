/* Ferrule's runtime: loads compiled programs and runs them on DLPack tensors. Plain C99.
 *
 * A program is code. A store holds a model's weights. An instance joins one of each, and runs.
 *
 * Errors. A function that can fail returns a status and takes `message` last. Unless that is NULL,
 * a failure stores there a text that the caller passes to ferrule_message_free; success, and a
 * failure that leaves no memory for a text, store NULL.
 *
 * Ownership. The caller frees each handle once, in any order, when no call is using it: an
 * instance keeps its program and store alive. Freeing NULL does nothing. Other pointers are read
 * only during the call, unless a comment says otherwise.
 *
 * Threads. Any number of threads may use one handle at once.
 */
#ifndef FERRULE_RUNTIME_H
#define FERRULE_RUNTIME_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* Grows with each addition. A library serves every host built for its version or an earlier one. */
#define FERRULE_ABI_VERSION 1

#define FERRULE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*) */

/* Later versions may add values; treat an unknown one as a failure. */
typedef int32_t ferrule_status;
enum {
  FERRULE_OK = 0,
  FERRULE_INVALID_ARGUMENT = 1,
  FERRULE_OUT_OF_MEMORY = 2,
  /* A defect in Ferrule, or a refusal by the operating system. */
  FERRULE_INTERNAL_ERROR = 3,
  /* Valid input that Ferrule does not handle. */
  FERRULE_UNSUPPORTED = 4,
  /* One of the host's callbacks reported a failure. */
  FERRULE_CANCELLED = 5,
  /* The bytes are damaged, or of another version. */
  FERRULE_BAD_PROGRAM = 6,
  /* This CPU lacks the program's instruction set. */
  FERRULE_WRONG_CPU = 7,
  /* The program was compiled for other sizes, or for other strides. Another one may fit. */
  FERRULE_SIZE_MISMATCH = 8,
  FERRULE_STRIDE_MISMATCH = 9,
  /* An input that the program writes shares memory with itself or with another input. */
  FERRULE_OVERLAP = 10,
  /* A kernel met bad data, such as an index out of range. What the call writes is unspecified. */
  FERRULE_KERNEL_ERROR = 11
};

typedef struct ferrule_program ferrule_program;
typedef struct ferrule_store ferrule_store;
typedef struct ferrule_instance ferrule_instance;

typedef void (*ferrule_work)(void* argument, int32_t worker);

/* Zero the whole struct, set `struct_size`, then set what you need. */
typedef struct ferrule_options {
  /* sizeof(ferrule_options), which lets later versions add fields at the end. */
  size_t struct_size;
  /* At most 4096; 0 means 1. */
  int32_t threads;
  /* The first argument of each callback. Callbacks are made on the calling thread. */
  void* context;
  /* Provides the memory of output `index`, which the host then owns, also if the call fails.
   * `layout` has no data, and its strides are dense in some order of the axes. Stores an address
   * aligned to the element size, or NULL if there are no elements. Returns 0 on success.
   * An output whose sizes depend on data is asked for when they are known, after `on_start`. */
  int (*allocate)(void* context, size_t index, const DLTensor* layout, void** data);
  /* Optional: lends the host's threads; without it the runtime starts its own. Calls
   * `work(argument, w)` once for each w below `workers`, and returns when all have returned. Any
   * order and any degree of concurrency give the same result. */
  void (*parallel_for)(void* context, int32_t workers, ferrule_work work, void* argument);
  /* Optional: called when the inputs are checked and the outputs allocated, before the long part
   * of a run. A host can release a lock here. */
  void (*on_start)(void* context);
  /* Optional: called after a successful run, once for each of its steps in order. */
  void (*on_profile)(void* context, const char* label, double seconds);
  /* Optional: called before a loop of the model repeats. Any result but 0 cancels the run. */
  int (*should_stop)(void* context);
} ferrule_options;

/* The FERRULE_ABI_VERSION of the library. */
FERRULE_API uint32_t ferrule_abi_version(void);

FERRULE_API void ferrule_message_free(char* message);

/* The instruction sets that this CPU runs, best first, then NULL. The texts are static. */
FERRULE_API const char* ferrule_instruction_set(size_t index);

/* Checks and copies the bytes. They hold machine code, so trust them as you would a library. */
FERRULE_API ferrule_status ferrule_program_load(const void* bytes, size_t size,
                                                ferrule_program** program, char** message);
FERRULE_API void ferrule_program_free(ferrule_program* program);

/* The name lives as long as `program`. It is NULL if there is no such entry point or input. */
FERRULE_API const char* ferrule_program_input_name(const ferrule_program* program,
                                                   const char* entry, size_t index);
/* 1 if a run writes to that input, else 0. */
FERRULE_API int ferrule_program_input_is_written(const ferrule_program* program, const char* entry,
                                                 size_t index);

/* The instances of one store share its packed weights and its working memory. */
FERRULE_API ferrule_status ferrule_store_create(ferrule_store** store, char** message);
FERRULE_API void ferrule_store_free(ferrule_store* store);

/* Borrows the tensor's data, which must stay valid and unchanged until the store and all its
 * instances are freed. A name is bound once. */
FERRULE_API ferrule_status ferrule_store_bind(ferrule_store* store, const char* name,
                                              const DLTensor* tensor, char** message);

/* The memory that the packed weights occupy. */
FERRULE_API size_t ferrule_store_prepared_bytes(const ferrule_store* store);

/* The weights may be bound later. */
FERRULE_API ferrule_status ferrule_instance_create(const ferrule_program* program,
                                                   ferrule_store* store,
                                                   ferrule_instance** instance, char** message);
FERRULE_API void ferrule_instance_free(ferrule_instance* instance);

/* Checks the weights and packs those that the store has not packed yet. The first run does so if
 * need be. Of the callbacks, only `parallel_for` is used. `options` may be NULL. */
FERRULE_API ferrule_status ferrule_instance_prepare(ferrule_instance* instance,
                                                    const ferrule_options* options, char** message);

/* Runs the entry point of that name; a model's is "main". Inputs are used in place, and if one is
 * refused, nothing has been allocated or written. `options` may be NULL if there are no outputs. */
FERRULE_API ferrule_status ferrule_instance_run(ferrule_instance* instance, const char* entry,
                                                const DLTensor* inputs, size_t input_count,
                                                const ferrule_options* options, char** message);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif

/* Ferrule's runtime: loads compiled programs and runs them on DLPack tensors. Plain C99.
 *
 * A model is an open .ferrule file. A runner has one copy of its state and a thread count, and runs
 * it. Most hosts need only those two. Beneath them, a program is code, a store holds a model's
 * weights, and an instance joins one of each.
 *
 * Errors. A function that can fail returns a status and takes `message` last. Unless that is NULL,
 * a failure stores there a text that the caller passes to ferrule_message_free; success, and a
 * failure that leaves no memory for a text, store NULL.
 *
 * Ownership. The caller frees each handle once, in any order, when no call is using it: a runner
 * keeps its model alive, and an instance its program and store. Freeing NULL does nothing. Other
 * pointers are read only during the call, unless a comment says otherwise.
 *
 * Threads. Any number of threads may use one handle at once.
 */
#ifndef FERRULE_RUNTIME_H
#define FERRULE_RUNTIME_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

/* Grows with each addition. A library serves every host built for its version or an earlier one. */
#define FERRULE_ABI_VERSION 3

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
  FERRULE_KERNEL_ERROR = 11,
  /* A file cannot be opened or mapped. */
  FERRULE_FILE_ERROR = 12,
  /* The file only reserves space for some weights, and they are neither written nor bound. */
  FERRULE_MISSING_WEIGHTS = 13,
  /* The code is for a GPU, and its driver or a device that can run it is missing. */
  FERRULE_NO_DEVICE = 14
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
  /* Since version 3, for code that runs on a GPU. Its inputs may be in main memory or on that GPU.
   * If any is on the GPU, or if this is not 0, so are the outputs, as `layout->device` then says.
   * The call may then return while its kernels are still at work. */
  int32_t outputs_on_device;
  /* The CUstream to work on. NULL is the default one. */
  void* stream;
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

/* Models and runners, since version 2. */

typedef struct ferrule_model ferrule_model;
typedef struct ferrule_runner ferrule_runner;

/* Flags of ferrule_model_open. */
enum {
  /* Skips the checksums of the weights, so that only the pages which a run uses are read. */
  FERRULE_OPEN_TRUST_WEIGHTS = 1,
  /* Only describes the file, which may be for any CPU. Such a model has no runners. */
  FERRULE_OPEN_DESCRIBE = 2
};

/* The lists of tensors that a model has. */
typedef int32_t ferrule_role;
enum { FERRULE_INPUT = 0, FERRULE_OUTPUT = 1, FERRULE_STATE = 2, FERRULE_WEIGHT = 3 };

/* The library owns it, and later versions may add fields at the end. */
typedef struct ferrule_tensor_info {
  const char* name;
  DLDataType dtype;
  int32_t ndim;
  /* -1 where a size varies. An output may have other axes at a size of 1, as after squeeze(). */
  const int64_t* shape;
  /* 1 for an input that a run writes to, and for state. */
  int32_t written;
  /* 1 for a weight or state whose reserved space held nothing when the file was opened. */
  int32_t missing;
} ferrule_tensor_info;

/* Checks the file and maps it, so that processes share its weights. It holds machine code, so trust
 * it as you would a library. While it is open it may be replaced, but not changed in place. */
FERRULE_API ferrule_status ferrule_model_open(const char* path, uint32_t flags,
                                              ferrule_model** model, char** message);
/* The same for a file's bytes, which are copied. */
FERRULE_API ferrule_status ferrule_model_load(const void* bytes, size_t size, uint32_t flags,
                                              ferrule_model** model, char** message);
FERRULE_API void ferrule_model_free(ferrule_model* model);

FERRULE_API size_t ferrule_model_count(const ferrule_model* model, ferrule_role role);
/* It lives as long as `model`. NULL if there is no such tensor. */
FERRULE_API const ferrule_tensor_info* ferrule_model_info(const ferrule_model* model,
                                                          ferrule_role role, size_t index);
/* The instruction set whose code runs, or "opencl" or "cuda". NULL if the model is only described.
 * A static text. */
FERRULE_API const char* ferrule_model_instruction_set(const ferrule_model* model);
/* JSON that describes the whole file; see docs/file-format.md. It lives as long as `model`. */
FERRULE_API const char* ferrule_model_description(const ferrule_model* model);

/* Supplies a missing weight or the first value of missing state, by any of its names. The data is
 * copied. Do so before the model has runners. */
FERRULE_API ferrule_status ferrule_model_bind(ferrule_model* model, const char* name,
                                              const DLTensor* tensor, char** message);

/* `threads` is from 1 to 4096, or 0 for the processors that this process may use. */
FERRULE_API ferrule_status ferrule_runner_create(const ferrule_model* model, int32_t threads,
                                                 ferrule_runner** runner, char** message);
FERRULE_API void ferrule_runner_free(ferrule_runner* runner);

/* Runs the model on one tensor for each of its inputs, and stores one for each of its outputs.
 *
 * An input is used in place if the model was compiled for its strides and its elements are aligned.
 * Otherwise it is copied, and copied back if it is written; but where a copy could change the
 * results, other strides are refused. If an input is refused, nothing has been written.
 *
 * The caller passes each output to ferrule_tensor_free, or hands it to a DLPack consumer. Outputs
 * outlive the runner and share no memory with inputs or state. On failure they are all NULL.
 *
 * `options` may be NULL. Its `allocate` is not used, and `threads` of 0 means the runner's. Runs
 * that share a runner share its state, without a lock. */
FERRULE_API ferrule_status ferrule_runner_run(ferrule_runner* runner, const DLTensor* inputs,
                                              size_t input_count,
                                              DLManagedTensorVersioned** outputs,
                                              size_t output_count, const ferrule_options* options,
                                              char** message);

/* The runner's own state, uncopied, to read or write between runs. Free it like an output. */
FERRULE_API ferrule_status ferrule_runner_state(ferrule_runner* runner, size_t index,
                                                DLManagedTensorVersioned** tensor, char** message);
/* Gives the state the values that it had when the runner was created. */
FERRULE_API void ferrule_runner_reset(ferrule_runner* runner);
/* The next run's random operators use this seed, and later runs use seeds that follow from it.
 * Without it, each runner starts from a seed that the system draws. */
FERRULE_API void ferrule_runner_seed(ferrule_runner* runner, int64_t seed);

/* Calls the tensor's deleter. */
FERRULE_API void ferrule_tensor_free(DLManagedTensorVersioned* tensor);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif

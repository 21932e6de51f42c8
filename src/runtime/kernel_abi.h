/* The contract between generated code and the runtime. Private; a change bumps the version. */
#ifndef FERRULE_KERNEL_ABI_H
#define FERRULE_KERNEL_ABI_H

#include <stdint.h>

#define FERRULE_KERNEL_ABI_VERSION 1

/* The libm functions that kernels may call, in the order of `ferrule_kernel_context.math`.
 * Each takes the stated number of doubles and returns a double. */
/* clang-format off */
#define FERRULE_MATH_FUNCTIONS(X)                                                                \
  X(fmod, 2) X(exp, 1) X(expm1, 1) X(log, 1) X(log1p, 1) X(log2, 1) X(log10, 1) X(pow, 2)        \
  X(sin, 1) X(cos, 1) X(tan, 1) X(asin, 1) X(acos, 1) X(atan, 1) X(atan2, 2) X(sinh, 1)          \
  X(cosh, 1) X(tanh, 1) X(asinh, 1) X(acosh, 1) X(atanh, 1) X(erf, 1) X(erfc, 1) X(lgamma, 1)
/* clang-format on */

/* One per worker thread and call. The runtime owns everything that it points to. */
typedef struct ferrule_kernel_context {
  /* The entry's symbols by id, then the number of threads. */
  const int64_t* symbols;
  /* This worker's own memory: `Entry::scratchBytes` long, aligned to 64, contents unspecified. */
  void* scratch;
  const void* const* math;
  /* A kernel reports a failure by storing 1 + an index into `Program::messages`, and goes on
   * safely. The runtime ends the call after that step. */
  int64_t error;
} ferrule_kernel_context;

/* Runs one task of a step. Tasks run in any order, on any threads. `buffers` holds the address of
 * each of the step's operands. */
typedef void (*ferrule_kernel)(void* const* buffers, ferrule_kernel_context* context, int64_t task);

#endif

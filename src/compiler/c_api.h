/* The compiler library's interface. Private: only the extension of the same build calls it.
 * Statuses and messages are as in ferrule/runtime.h, but ferrule_compiler_free frees everything. */
#ifndef FERRULE_COMPILER_C_API_H
#define FERRULE_COMPILER_C_API_H

#include "ferrule/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*) */

typedef struct ferrule_compiler_options {
  const char* isa;
  /* How many may compile at once; at least 1. */
  int32_t threads;
  /* NULL, or a folder that receives the text of each IR. */
  const char* dump_folder;
  /* NULL, or called on the calling thread. Any result but 0 ends in FERRULE_CANCELLED. */
  int (*progress)(void* context, size_t done, size_t total);
  void* context;
  /* NULL, or what tuning has picked; see kernel/choices.h. */
  const char* choices;
} ferrule_compiler_options;

/* Compiles graph text to the bytes that ferrule_program_load takes. Malformed input gives
 * FERRULE_INVALID_ARGUMENT, and a refusal FERRULE_UNSUPPORTED. */
FERRULE_API ferrule_status ferrule_compiler_compile(const char* graph, size_t graph_size,
                                                    const ferrule_compiler_options* options,
                                                    char** program, size_t* program_size,
                                                    char** message);

/* Lists what tuning could pick for the graph, as kernel/choices.h describes. */
FERRULE_API ferrule_status ferrule_compiler_offer(const char* graph, size_t graph_size,
                                                  const ferrule_compiler_options* options,
                                                  char** offers, char** message);

/* The names of the operator table, one on each line. */
FERRULE_API ferrule_status ferrule_compiler_operators(char** names, char** message);

/* Answers a question about operator schemas with rows of printable ASCII, whose fields are
 * separated by tabs. compiler/schema_queries.h lists the questions and their operands. */
FERRULE_API ferrule_status ferrule_compiler_query_schemas(const char* question,
                                                          const char* const* operands,
                                                          const size_t* operand_sizes, size_t count,
                                                          char** answer, char** message);

FERRULE_API void ferrule_compiler_free(char* memory);

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif

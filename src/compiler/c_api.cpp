#include "compiler/c_api.h"

#include <algorithm>
#include <cstdlib>

#include "compiler/compile.h"
#include "compiler/schema_queries.h"
#include "ops/import.h"
#include "runtime/boundary.h"
#include "support/error.h"

namespace ferrule {
namespace {

using runtime::required;

/// Adds the compiler's exceptions to those that the runtime's boundary knows.
template <typename Body>
ferrule_status guarded(char** message, const Body& body) noexcept {
  return runtime::guarded(message, [&]() -> ferrule_status {
    try {
      body();
      return FERRULE_OK;
    } catch (const InvalidInput& error) {
      return runtime::report(FERRULE_INVALID_ARGUMENT, error.what(), message);
    } catch (const Unsupported& error) {
      return runtime::report(FERRULE_UNSUPPORTED, error.what(), message);
    }
  });
}

/// A copy from malloc, with a zero after it.
char* handOver(const auto& bytes) {
  auto* copy = static_cast<char*>(std::calloc(bytes.size() + 1, 1));
  if (copy == nullptr) throw std::bad_alloc();
  std::ranges::copy(bytes, copy);
  return copy;
}

CompileOptions convert(const ferrule_compiler_options& given) {
  if (given.threads < 1) {
    throw InvalidInput(concat("expected at least 1 thread to compile with, got ", given.threads));
  }
  CompileOptions options;
  options.cpu.target = parseTarget(required(given.isa, "isa"));
  options.cpu.threads = given.threads;
  if (given.dump_folder != nullptr) options.dumpFolder = given.dump_folder;
  if (given.choices != nullptr) options.choices = given.choices;
  if (given.progress != nullptr) {
    options.cpu.progress = [given](size_t done, size_t total) {
      if (given.progress(given.context, done, total) != 0) {
        throw runtime::Failure(FERRULE_CANCELLED, "the compile was cancelled");
      }
    };
  }
  return options;
}

}  // namespace
}  // namespace ferrule

using namespace ferrule;

ferrule_status ferrule_compiler_compile(const char* graph, size_t graph_size,
                                        const ferrule_compiler_options* options, char** program,
                                        size_t* program_size, char** message) {
  return guarded(message, [&] {
    *required(program, "program") = nullptr;
    const std::string_view text(required(graph, "graph"), graph_size);
    const auto bytes = runtime::serialize(compile(text, convert(*required(options, "options"))));
    *required(program_size, "program_size") = bytes.size();
    *program = handOver(bytes);
  });
}

ferrule_status ferrule_compiler_offer(const char* graph, size_t graph_size,
                                      const ferrule_compiler_options* options, char** offers,
                                      char** message) {
  return guarded(message, [&] {
    *required(offers, "offers") = nullptr;
    const std::string_view text(required(graph, "graph"), graph_size);
    const CompileOptions own = convert(*required(options, "options"));
    *offers = handOver(offerChoices(importFor(text, own.cpu.target), own));
  });
}

ferrule_status ferrule_compiler_operators(char** names, char** message) {
  return guarded(message, [&] {
    *required(names, "names") = nullptr;
    *names = handOver(join(supportedOperators(), "\n"));
  });
}

ferrule_status ferrule_compiler_query_schemas(const char* question, const char* const* operands,
                                              const size_t* operand_sizes, size_t count,
                                              char** answer, char** message) {
  return guarded(message, [&] {
    *required(answer, "answer") = nullptr;
    std::vector<std::string_view> texts;
    texts.reserve(count);
    for (size_t index = 0; index < count; ++index) {
      texts.emplace_back(required(operands, "operands")[index],
                         required(operand_sizes, "operand_sizes")[index]);
    }
    *answer = handOver(querySchemas(required(question, "question"), texts));
  });
}

void ferrule_compiler_free(char* memory) { std::free(memory); }

#include "codegen/cpu/codegen.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <string>

#include "codegen/cpu/linker.h"
#include "codegen/cpu/mlir_text.h"
#include "codegen/cpu/object_compiler.h"
#include "codegen/headroom.h"

namespace ferrule::codegen {
namespace {

/// Enough to hide the cost of starting an object, and few enough to share among threads.
constexpr size_t kInstructionsPerChunk = 1000;

/// Consecutive functions that become one object.
struct Chunk {
  size_t begin;
  size_t end;
};

size_t countInstructions(const kernel::Block& block) {
  size_t count = block.instructions.size();
  for (const kernel::Instruction& instruction : block.instructions) {
    for (const kernel::Block& inner : instruction.blocks) count += countInstructions(inner);
  }
  return count;
}

std::vector<Chunk> split(const std::vector<kernel::Function>& functions) {
  std::vector<Chunk> chunks;
  size_t instructions = kInstructionsPerChunk;
  for (size_t i = 0; i < functions.size(); ++i) {
    if (instructions >= kInstructionsPerChunk) {
      chunks.push_back({i, i});
      instructions = 0;
    }
    ++chunks.back().end;
    instructions += countInstructions(functions[i].body);
  }
  return chunks;
}

std::vector<std::string> compileObjects(const std::vector<kernel::Function>& functions,
                                        const CpuOptions& options) {
  const FunctionTable table(functions);
  const std::vector<Chunk> chunks = split(functions);
  const Target& target = options.target;
  std::vector<std::string> objects(chunks.size());
  std::atomic<size_t> next = 0;
  std::atomic<size_t> done = 0;
  const auto threads = std::max<int64_t>(std::min<int64_t>(options.threads, std::ssize(chunks)), 1);
  requireHeadroom(threads);

  const auto work = [&](bool reportsProgress) {
    try {
      ObjectCompiler compiler(target.isa, target.nativeExtension());
      for (size_t i = next++; i < chunks.size(); i = next++) {
        objects[i] = compiler.compile(toMlir(table, chunks[i].begin, chunks[i].end, target));
        const size_t finished = done += chunks[i].end - chunks[i].begin;
        if (reportsProgress && finished < functions.size()) {
          options.progress(finished, functions.size());
        }
      }
    } catch (...) {
      next = chunks.size();
      throw;
    }
  };

  // These futures wait for their threads when they are destroyed, after an exception too.
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < threads; ++i) {
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work, false));
  }
  if (!chunks.empty()) work(static_cast<bool>(options.progress));
  for (std::future<void>& helper : helpers) helper.get();
  if (options.progress) options.progress(functions.size(), functions.size());
  return objects;
}

}  // namespace

runtime::Image compileForCpu(const std::vector<kernel::Function>& functions,
                             const CpuOptions& options) {
  std::vector<std::string> symbols(functions.size());
  for (size_t i = 0; i < functions.size(); ++i) symbols[i] = symbolOf(i);
  runtime::Image image = link(compileObjects(functions, options), symbols);
  image.isa = name(options.target);
  return image;
}

}  // namespace ferrule::codegen

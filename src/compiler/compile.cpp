#include "compiler/compile.h"

#include <chrono>
#include <fstream>

#include "codegen/gpu/codegen.h"
#include "codegen/sparse/mlir_sparsifier.h"
#include "compiler/assemble.h"
#include "kernel/schedules/schedules.h"
#include "ops/import.h"
#include "passes/passes.h"
#include "support/error.h"

namespace ferrule {
namespace {

/// Writes what each stage of the pipeline gives, and the time it took, if a folder is set.
class Dumper {
 public:
  explicit Dumper(std::string folder) : folder_(std::move(folder)) {}

  void operator()(std::string_view stage, const std::function<void(std::ostream&)>& print) {
    if (folder_.empty()) return;
    const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start_;
    const std::string path = concat(folder_, '/', ++count_, '-', stage, ".txt");
    std::ofstream out(path);
    if (!out) throw InvalidInput(concat("cannot write ", path, "; choose another dump folder"));
    out << "# " << stage << ": " << elapsed.count() << " ms\n";
    print(out);
    start_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::string folder_;
  int count_ = 0;
  Clock::time_point start_ = Clock::now();
};

std::vector<kernel::Launch> scheduleAll(const Graph& graph, const kernel::Plan& plan,
                                        const Target& target, kernel::Library& library,
                                        kernel::Choices& choices) {
  const std::unique_ptr<kernel::Sparsifier> sparsifier = codegen::makeSparsifier();
  std::vector<kernel::Launch> launches;
  launches.reserve(plan.kernels.size());
  int step = 0;
  for (const kernel::Kernel& kernel : plan.kernels) {
    // The number of threads follows the entry's symbols, and the prepare entry has none.
    const int symbols = kernel.prepares ? 0 : static_cast<int>(graph.symbols.size());
    const Expr threads =
        target.gpu ? target.gpu->units : Expr::symbol(symbols, 1, Expr::kUnbounded, 4);
    launches.push_back(
        schedule({plan, target, library, symbols, threads, *sparsifier, choices, step}, kernel));
    step += kernel.prepares ? 0 : 1;
  }
  return launches;
}

passes::NarrowLeft narrowLeft(const Target& target) {
  return {.ofInt8 = target.isa == Isa::Neon ? DType::I8 : DType::U8,
          .ofBF16 = target.extension == Extension::BF16 ? DType::BF16 : DType::F32};
}

Graph runPasses(Graph graph, const Target& target, const passes::Observer& observe = {}) {
  if (!target.gpu) return passes::runAll(std::move(graph), observe, narrowLeft(target));
  if (graph.precision != Precision::Model) {
    throw InvalidInput("the option 'precision' is only for the cpu; convert the model instead");
  }
  return passes::runAllForGpu(std::move(graph), observe, /*packsWeights=*/target.gpu->lanes > 1);
}

kernel::Limits limitsOf(const Target& target) {
  constexpr size_t kMostGpuBuffers = 48;
  if (!target.gpu) return {};
  return {.buffers = kMostGpuBuffers,
          .localBytes = std::min(target.gpu->localBytes / 2, 16384),
          .fusesShortRows = true};
}

runtime::Program compileGraph(Graph graph, const CompileOptions& options, Dumper& dump) {
  const auto observe = [&](std::string_view pass, const Graph& after) {
    dump(pass, [&](std::ostream& out) { out << after; });
  };
  const Target& target = options.cpu.target;
  graph = runPasses(std::move(graph), target, observe);
  const kernel::Plan plan = kernel::makePlan(graph, limitsOf(target));
  dump("plan", [&](std::ostream& out) { out << plan; });

  kernel::Library library;
  kernel::Choices choices(options.choices);
  const std::vector<kernel::Launch> launches = scheduleAll(graph, plan, target, library, choices);
  dump("kernels", [&](std::ostream& out) { out << join(library.functions(), "\n"); });

  runtime::Program program = assemble(graph, plan, launches, target.gpu.has_value());
  program.messages = library.messages();
  if (const std::optional<Gpu>& gpu = target.gpu) {
    dump("source",
         [&](std::ostream& out) { out << codegen::writeGpuSource(library.functions(), *gpu); });
    program.image = codegen::compileForGpu(library.functions(), *gpu);
    return program;
  }
  program.image = codegen::compileForCpu(library.functions(), options.cpu);
  dump("code", [&](std::ostream& out) {
    for (size_t i = 0; i < library.functions().size(); ++i) {
      out << library.functions()[i].name << " at " << program.image.entries[i] << '\n';
    }
  });
  return program;
}

}  // namespace

Graph importFor(std::string_view graphText, const Target& target) {
  return importGraph(graphText, !target.gpu || target.gpu->float64);
}

runtime::Program compile(Graph graph, const CompileOptions& options) {
  Dumper dump(options.dumpFolder);
  return compileGraph(std::move(graph), options, dump);
}

std::string offerChoices(Graph graph, const CompileOptions& options) {
  const Target& target = options.cpu.target;
  graph = runPasses(std::move(graph), target);
  kernel::Library library;
  kernel::Choices choices(options.choices);
  scheduleAll(graph, kernel::makePlan(graph, limitsOf(target)), target, library, choices);
  return choices.offered();
}

runtime::Program compile(std::string_view graphText, const CompileOptions& options) {
  Dumper dump(options.dumpFolder);
  Graph graph = importFor(graphText, options.cpu.target);
  dump("import", [&](std::ostream& out) { out << graph; });
  return compileGraph(std::move(graph), options, dump);
}

}  // namespace ferrule

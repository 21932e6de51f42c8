#include "compiler/compile.h"

#include <chrono>
#include <fstream>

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
  // The number of threads follows the entry's symbols, and the prepare entry has none.
  const auto threadsAfter = [](size_t symbols) {
    return Expr::symbol(static_cast<int>(symbols), 1, Expr::kUnbounded, 4);
  };
  const std::unique_ptr<kernel::Sparsifier> sparsifier = codegen::makeSparsifier();
  std::vector<kernel::Launch> launches;
  launches.reserve(plan.kernels.size());
  int step = 0;
  for (const kernel::Kernel& kernel : plan.kernels) {
    const Expr threads = threadsAfter(kernel.prepares ? 0 : graph.symbols.size());
    launches.push_back(
        schedule({plan, target, library, threads, *sparsifier, choices, step}, kernel));
    step += kernel.prepares ? 0 : 1;
  }
  return launches;
}

passes::NarrowLeft narrowLeft(const Target& target) {
  return {.ofInt8 = target.isa == Isa::Neon ? DType::I8 : DType::U8,
          .ofBF16 = target.extension == Extension::BF16 ? DType::BF16 : DType::F32};
}

runtime::Program compileGraph(Graph graph, const CompileOptions& options, Dumper& dump) {
  const auto observe = [&](std::string_view pass, const Graph& after) {
    dump(pass, [&](std::ostream& out) { out << after; });
  };
  graph = passes::runAll(std::move(graph), observe, narrowLeft(options.cpu.target));
  const kernel::Plan plan = kernel::makePlan(graph);
  dump("plan", [&](std::ostream& out) { out << plan; });

  kernel::Library library;
  kernel::Choices choices(options.choices);
  const std::vector<kernel::Launch> launches =
      scheduleAll(graph, plan, options.cpu.target, library, choices);
  dump("kernels", [&](std::ostream& out) { out << join(library.functions(), "\n"); });

  runtime::Program program = assemble(graph, plan, launches);
  program.messages = library.messages();
  program.image = codegen::compileForCpu(library.functions(), options.cpu);
  dump("code", [&](std::ostream& out) {
    for (size_t i = 0; i < library.functions().size(); ++i) {
      out << library.functions()[i].name << " at " << program.image.entries[i] << '\n';
    }
  });
  return program;
}

}  // namespace

runtime::Program compile(Graph graph, const CompileOptions& options) {
  Dumper dump(options.dumpFolder);
  return compileGraph(std::move(graph), options, dump);
}

std::string offerChoices(Graph graph, const CompileOptions& options) {
  graph = passes::runAll(std::move(graph), {}, narrowLeft(options.cpu.target));
  kernel::Library library;
  kernel::Choices choices(options.choices);
  scheduleAll(graph, kernel::makePlan(graph), options.cpu.target, library, choices);
  return choices.offered();
}

runtime::Program compile(std::string_view graphText, const CompileOptions& options) {
  Dumper dump(options.dumpFolder);
  Graph graph = importGraph(graphText);
  dump("import", [&](std::ostream& out) { out << graph; });
  return compileGraph(std::move(graph), options, dump);
}

}  // namespace ferrule

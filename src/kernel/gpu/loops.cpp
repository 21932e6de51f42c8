// Element-wise loops and reductions. A thread takes one element, in the order of the destination's
// memory. A group takes a reduction along memory, or one row of several stages.
#include <algorithm>

#include "kernel/gpu/schedules.h"
#include "kernel/gpu/team.h"
#include "kernel/plan/accesses.h"
#include "kernel/plan/rows.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel::gpu {
namespace {

/// With fewer elements for each compute unit, a thread for each would leave the device idle.
constexpr int64_t kFewestPerUnit = 64;
/// A CPU's driver gathers a vector lane by lane, and may never finish compiling more of those.
constexpr size_t kMostVectorReads = 32;

/// The elements of one stage, or of one row of it.
class Nest {
 public:
  Nest(Writer& writer, const Stage& stage, const std::vector<Expr>& variables,
       const std::vector<Expr>& index)
      : writer_(writer),
        stage_(stage),
        accesses_(writer.plan, writer.names, stage.value, index, stage.defines),
        domain_(variables, index, accesses_.offsets(stage.destination.at(index))) {
    domain_.simplify(writer.names);
    extents_ = extentsOf(domain_.loops);
    if (!extents_.empty() && !accesses_.reducesAlongMemory() &&
        accesses_.reads.size() <= kMostVectorReads) {
      lanes_ = chooseLanes(writer, extents_.back(), accesses_.reduces() ? 2 : 1);
    }
  }

  /// How many threads could be kept busy.
  int64_t breadth() const { return foldsTogether() ? terms() : product(extents_).hint(); }

  void runAlone() {
    const bool few = product(extents_).hint() < kFewestPerUnit * writer_.gpu()->units;
    const int size = accesses_.reducesAlongMemory() || few ? Team::sizeFor(writer_, terms()) : 1;
    if (size > 1) {
      Team team(writer_, product(extents_), size);
      return writeTogether(team, atStep(domain_.index, domain_.loops, team.task()));
    }
    forEachVector(writer_, extents_, lanes_, [&](const std::vector<Expr>& position) {
      std::vector<Expr> index = domain_.index;
      for (size_t i = 0; i < position.size(); ++i)
        index = with(index, domain_.loops[i], position[i]);
      Elements(writer_).write(stage_, index);
    });
  }

  void runRow(Team& team) {
    const auto element = [&](const Expr& i) { return atStep(domain_.index, domain_.loops, i); };
    if (team.size() == 1) return runSerially();
    if (foldsTogether()) {
      writer_.loop(Span::whole(product(extents_)),
                   [&](const Expr& i) { writeTogether(team, element(i)); });
    } else {
      team.share(product(extents_),
                 [&](const Expr& i) { Elements(writer_).write(stage_, element(i)); });
    }
  }

 private:
  int64_t terms() const { return accesses_.terms(); }
  bool foldsTogether() const { return terms() > product(extents_).hint(); }

  void runSerially() {
    std::vector<Expr> outer = domain_.loops;
    const Expr inner = outer.empty() ? Expr() : outer.back();
    if (!outer.empty()) outer.pop_back();
    const Span row = Span::whole(extents_.empty() ? 1 : extents_.back());
    writer_.nest(outer, domain_.index, {}, [&](const std::vector<Expr>& index, const Regs&) {
      writer_.vectorLoop(row, lanes_, [&](const Expr& position) {
        Elements(writer_).write(stage_, with(index, inner, position));
      });
      return Regs{};
    });
  }

  void writeTogether(Team& team, const std::vector<Expr>& index) {
    writer_.team = &team;
    const Reg value = Elements(writer_).evaluate(stage_, index);
    writer_.team = nullptr;
    const auto isOverwritten = [&](const Accesses::Read& read) {
      return writer_.plan.storageOf(read.value).buffer == stage_.destination.buffer;
    };
    if (std::ranges::any_of(accesses_.reads, isOverwritten)) team.meet();
    team.lead([&] { writer_.store(stage_.destination, index, value); });
  }

  Writer& writer_;
  const Stage& stage_;
  Accesses accesses_;
  Domain domain_;
  Shape extents_;
  int lanes_ = 1;
};

void scheduleRows(Writer& writer) {
  const Kernel& kernel = writer.kernel;
  int64_t breadth = 1;
  int64_t bytes = 0;
  for (const Stage& stage : kernel.stages) {
    const Row row =
        rowOf(stage, writer.names.fresh(kernel.rows), kernel.rows, writer.names).value();
    breadth = std::max(breadth, Nest(writer, stage, row.variables, row.index).breadth());
    if (kernel.local.contains(stage.destination.buffer)) {
      bytes += row.size.offset() * byteSize(stage.value->dtype());
    }
  }
  Team team(writer, kernel.rows, Team::sizeFor(writer, breadth), bytes);
  for (const Stage& stage : kernel.stages) {
    const Row row = rowOf(stage, team.task(), kernel.rows, writer.names).value();
    if (const int buffer = stage.destination.buffer; kernel.local.contains(buffer)) {
      const Reg memory = team.memory(row.size.offset(), stage.value->dtype());
      writer.relocate(buffer, memory, team.task() * row.size);
    }
    if (&stage != &kernel.stages.front()) team.meet();
    Nest(writer, stage, row.variables, row.index).runRow(team);
  }
}

}  // namespace

void scheduleLoops(Writer& writer) {
  if (writer.kernel.stages.size() > 1) return scheduleRows(writer);
  const Stage& stage = writer.kernel.stages.front();
  const std::vector<Expr> variables = writer.names.fresh(stage.value->sizes());
  Nest(writer, stage, variables, variables).runAlone();
}

}  // namespace ferrule::kernel::gpu

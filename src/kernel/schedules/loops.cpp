// Element-wise loops and reductions: one stage split over the threads, or several row by row.
#include <algorithm>

#include "kernel/plan/accesses.h"
#include "kernel/plan/rows.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"

namespace ferrule::kernel {
namespace {

/// The operations in one piece of a long innermost loop.
constexpr int64_t kPieceWork = 1 << 13;
/// A result of this size is likely to go to main memory.
constexpr int64_t kDistantBytes = 8 << 20;
/// And one of this size is sure to.
constexpr int64_t kHugeBytes = 64 << 20;

/// The loops of one stage: outer ones, and an innermost one that runs on vectors.
class Nest {
 public:
  Nest(Writer& writer, const Stage& stage, const std::vector<Expr>& variables,
       const std::vector<Expr>& index)
      : writer_(writer), stage_(stage) {
    const Accesses accesses(writer.plan, writer.names, stage.value, index, stage.defines);
    Domain domain(variables, index, accesses.offsets(stage.destination.at(index)));
    domain.simplify(writer.names);
    index_ = domain.index;
    outer_ = domain.loops;
    cost_ = accesses.cost();
    if (outer_.empty() || accesses.reducesAlongMemory()) return;
    inner_ = outer_.back();
    outer_.pop_back();
    length_ = extentOf(inner_);
    const bool contiguous = std::ranges::all_of(domain.offsets, [&](const Expr& offset) {
      const std::optional<Expr> stride = offset.stride(idOf(inner_));
      return stride == Expr(0) || stride == Expr(1);
    });
    const int vectors = accesses.reduces() ? 4 : 2;
    const int64_t chosen = contiguous ? writer.choose("vectors", {vectors, 1, 2, 4}) : 1;
    lanes_ = chooseLanes(writer, length_, static_cast<int>(chosen));
  }

  void runSerially() { runLoops(outer_, index_, Span::whole(length_)); }

  void runInParallel() {
    const int64_t elements = kPieceWork / std::max<int64_t>(cost_.hint(), 1);
    const Expr piece = roundUp(std::max<int64_t>(elements, 1), lanes_);
    const bool cut = outer_.empty() || length_.hint() > piece.hint();
    Shape extents;
    for (const Expr& variable : outer_) extents.push_back(extentOf(variable));
    const Expr work = product(extents) * length_ * cost_;
    // Finding an item's index takes divisions, so short loops stay whole inside one.
    for (Expr inside = length_; extents.size() > 1; extents.pop_back()) {
      inside = inside * extents.back();
      if (!provablyLessEqual(inside, piece)) break;
    }
    const std::vector<Expr> serial(outer_.begin() + std::ssize(extents), outer_.end());
    extents.push_back(cut ? ceilDiv(length_, piece) : 1);
    writer_.parallel(product(extents), work, [&](const Expr& item) {
      const std::vector<Expr> positions = unflatten(item, extents);
      std::vector<Expr> index = index_;
      for (size_t i = 0; i + 1 < extents.size(); ++i) {
        index = with(index, outer_[i], writer_.let(positions[i], extents[i]));
      }
      runLoops(serial, index,
               cut ? writer_.block(positions.back(), piece, length_) : Span::whole(length_));
    });
  }

 private:
  void runLoops(const std::vector<Expr>& loops, const std::vector<Expr>& start,
                const Span& innermost) {
    writer_.nest(loops, start, {}, [&](const std::vector<Expr>& index, const Regs&) {
      writer_.vectorLoop(innermost, lanes_, [&](const Expr& position) {
        Elements(writer_).write(stage_, with(index, inner_, position));
      });
      return Regs{};
    });
  }

  Writer& writer_;
  const Stage& stage_;
  std::vector<Expr> index_;
  std::vector<Expr> outer_;
  Expr inner_;
  Expr length_ = 1;
  Expr cost_;
  int lanes_ = 1;
};

/// A plain store first reads its cache line, which is a waste if nothing will find it there again.
/// A result's memory is usually fresh, and then the page faults have just brought it in.
bool streamHugeResult(Writer& writer) {
  const Stage& last = writer.kernel.stages.back();
  const int buffer = last.destination.buffer;
  const Expr bytes = product(last.value->sizes()) * byteSize(last.value->dtype());
  if (bytes.hint() < kDistantBytes || writer.kernel.anchor != nullptr ||
      std::ranges::count(buffersRead(writer.plan, writer.kernel), buffer) != 0) {
    return false;
  }
  const bool isReused = writer.plan.buffers[buffer].space != Buffer::Space::Output;
  const bool usually = isReused && !writer.kernel.prepares && bytes.hint() >= kHugeBytes;
  if (!writer.chooseWhether("stream", usually)) return false;
  writer.streamTo(buffer, writer.allNonNegative({bytes - kDistantBytes}));
  return true;
}

/// The first stage waits for a row to arrive, the last for room to write it, and those between
/// leave memory idle. So while the later stages read an input again, they ask for both.
void prefetchAlongRows(Writer& writer, bool streams) {
  const Kernel& kernel = writer.kernel;
  const Stage& last = kernel.stages.back();
  const Expr elements = product(last.value->sizes());
  const std::optional<Expr> row = exactDiv(elements, kernel.rows);
  const int64_t bytes = elements.hint() * byteSize(last.value->dtype());
  if (!row || !writer.chooseWhether("prefetch rows", bytes >= kDistantBytes)) return;
  for (const int id : buffersRead(writer.plan, kernel)) {
    const Buffer& buffer = writer.plan.buffers[id];
    if (kernel.local.contains(id) || buffer.elements != elements) continue;
    writer.onLoad(id, [&, id, row, streams](const Expr& offset) {
      for (int lane = 0; lane < writer.lanes().count; lane += panelLanes(buffer.dtype)) {
        writer.code.prefetch(writer.address({id, offset + *row + lane}, {}), 2);
        if (streams) continue;
        writer.code.prefetch(writer.address({last.destination.buffer, offset + lane}, {}), 2);
      }
    });
  }
}

void scheduleRows(Writer& writer, bool streams) {
  const Kernel& kernel = writer.kernel;
  Expr work;
  for (const Stage& stage : kernel.stages) {
    const std::vector<Expr> index = writer.names.fresh(stage.value->sizes());
    const Expr cost = Accesses(writer.plan, writer.names, stage.value, index, true).cost();
    work = work + product(stage.value->sizes()) * cost;
  }
  writer.parallel(kernel.rows, work, [&](const Expr& number) {
    for (const Stage& stage : kernel.stages) {
      const Row row = rowOf(stage, number, kernel.rows, writer.names).value();
      if (const int buffer = stage.destination.buffer; kernel.local.contains(buffer)) {
        const Reg memory = writer.scratch(row.size, byteSize(stage.value->dtype()));
        writer.relocate(buffer, memory, number * row.size);
      }
      if (&stage == &kernel.stages[1]) prefetchAlongRows(writer, streams);
      Nest(writer, stage, row.variables, row.index).runSerially();
    }
  });
}

}  // namespace

void scheduleLoops(Writer& writer) {
  const bool streams = streamHugeResult(writer);
  if (writer.kernel.stages.size() > 1) {
    scheduleRows(writer, streams);
    return;
  }
  const Stage& stage = writer.kernel.stages.front();
  const std::vector<Expr> variables = writer.names.fresh(stage.value->sizes());
  Nest(writer, stage, variables, variables).runInParallel();
}

}  // namespace ferrule::kernel

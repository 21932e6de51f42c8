// The writer's tasks, loops and vector loops.
#include <bit>
#include <utility>

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {
namespace {

/// Operations below which a task costs more to hand out than to run.
constexpr int64_t kLeastWork = 1 << 15;
/// A few tasks per thread let a fast thread take over from a slow one.
constexpr int64_t kTasksPerThread = 4;
/// A GPU wants many small tasks, but each has scratch memory of its own.
constexpr int64_t kLeastGpuWork = 256;
constexpr int64_t kMostGpuTasks = 1 << 14;
constexpr int64_t kMostGpuScratch = 64 << 20;

Writer::Step carryingNothing(const Writer::Body& body) {
  return [&body](const Expr& position, const Regs&) {
    body(position);
    return Regs{};
  };
}

}  // namespace

Expr Writer::task(const Expr& tasks) {
  if (gpu() != nullptr) return item(tasks, gpu()->threads);
  launch_.tasks = tasks;
  return bind(code.parameter(2), tasks);
}

Expr Writer::tasksFor(const Expr& work) const {
  if (hasGpuThreads()) {
    const Expr affordable = floorDiv(kMostGpuScratch, max(launch_.scratchBytes, 1));
    return max(min(floorDiv(work, kLeastGpuWork), min(affordable, kMostGpuTasks)), 1);
  }
  const int64_t least = choose("least task work", {kLeastWork, kLeastWork / 8, kLeastWork * 8});
  const int64_t each = choose("tasks per thread", {kTasksPerThread, 1, 4 * kTasksPerThread});
  return clamp(floorDiv(work, least), 1, environment.threads * each);
}

void Writer::parallel(const Expr& items, const Expr& work, const Body& body) {
  const Expr tasks = min(items, tasksFor(work));
  loop(part(task(tasks), tasks, items), body);
}

Span Writer::block(const Expr& block, const Expr& size, const Expr& extent) {
  if (provablyLessEqual(extent, size)) return Span::whole(extent);
  const Expr begin = block * size;
  if (exactDiv(extent, size)) return {begin, size, extent};
  return {begin, bind(code.min(scalar(size), scalar(extent - begin)), size + 1), extent};
}

Span Writer::part(const Expr& part, const Expr& parts, const Expr& extent) {
  if (parts == 1) return Span::whole(extent);
  const auto start = [&](const Expr& number) {
    return code.div(code.mul(scalar(number), scalar(extent)), scalar(parts));
  };
  const Reg begin = start(part);
  return {bind(begin, extent + 1), bind(code.sub(start(part + 1), begin), extent + 1), extent};
}

Regs Writer::loop(const Span& span, const Regs& initial, const Step& step) {
  return code.loop(scalar(span.begin), scalar(span.begin + span.length), code.integer(1), initial,
                   [&](Reg i, const Regs& carried) { return step(bind(i, span.extent), carried); });
}

void Writer::loop(const Span& span, const Body& body) { loop(span, {}, carryingNothing(body)); }

Regs Writer::nest(const std::vector<Expr>& variables, const std::vector<Expr>& index,
                  const Regs& initial,
                  const std::function<Regs(const std::vector<Expr>&, const Regs&)>& body) {
  if (variables.empty()) return body(index, initial);
  const Expr& outer = variables.front();
  return loop(Span::whole(extentOf(outer)), initial, [&](const Expr& i, const Regs& carried) {
    return nest({variables.begin() + 1, variables.end()}, with(index, outer, i), carried, body);
  });
}

Regs Writer::withLanes(Reg first, const Expr& extent, Lanes lanes, const Regs& carried,
                       const Step& step) {
  // Even a constant start needs a variable, since the lanes hang on it.
  const Expr position = names.fresh(extent);
  if (!position.constant()) {
    lanes.variable = idOf(position);
    bindings_[lanes.variable] = first;
  }
  if (lanes.active) lanes.mask = code.firstLanes(lanes.active, lanes.count);
  const Lanes outer = std::exchange(lanes_, lanes);
  Regs results = step(position, carried);
  lanes_ = outer;
  return results;
}

Regs Writer::wholeVectors(const Span& span, int lanes, const Regs& initial, const Step& step) {
  const Expr end = span.begin + span.length - (exactDiv(span.extent, lanes) ? 0 : lanes - 1);
  return code.loop(scalar(span.begin), scalar(end), code.integer(lanes), initial,
                   [&](Reg first, const Regs& carried) {
                     return withLanes(first, span.extent, {.count = lanes}, carried, step);
                   });
}

Regs Writer::lastVector(const Span& span, int stride, int lanes, const Regs& carried,
                        const Step& step) {
  const Expr left = mod(span.extent, stride);
  const Reg active = scalar(left);
  const Reg atEnd = code.equal(scalar(span.extent - span.begin - span.length), code.integer(0));
  const Reg due = code.apply(ScalarOp::And, {atEnd, code.less(code.integer(0), active)});
  const auto run = [&] {
    const Lanes partial{.count = lanes, .active = active};
    return withLanes(scalar(span.extent - left), span.extent, partial, carried, step);
  };
  return code.choose(due, run, [&] { return carried; });
}

Regs Writer::vectorLoop(const Span& span, int lanes, const Regs& initial, const Step& step) {
  if (lanes == 1) return loop(span, initial, step);
  const Regs results = wholeVectors(span, lanes, initial, step);
  return exactDiv(span.extent, lanes) ? results : lastVector(span, lanes, lanes, results, step);
}

void Writer::vectorLoop(const Span& span, int lanes, const Body& body) {
  const Step step = carryingNothing(body);
  const auto left = static_cast<unsigned>(mod(span.extent, lanes).constant().value_or(0));
  if (left == 0) {
    vectorLoop(span, lanes, {}, step);
    return;
  }
  wholeVectors(span, lanes, {}, step);
  // Masked stores are slow on some processors, so one or two narrower vectors are preferred.
  if (std::popcount(left) > 2) {
    lastVector(span, lanes, static_cast<int>(std::bit_ceil(left)), {}, step);
    return;
  }
  code.when(code.equal(scalar(span.extent - span.begin - span.length), code.integer(0)), [&] {
    for (unsigned rest = left; rest != 0; rest -= std::bit_floor(rest)) {
      onVector(span.extent - rest, span.extent, static_cast<int>(std::bit_floor(rest)), body);
    }
  });
}

void Writer::onVector(const Expr& first, const Expr& extent, int lanes, const Body& body) {
  withLanes(scalar(first), extent, {.count = lanes}, {}, carryingNothing(body));
}

Regs Writer::onLanes(Reg first, const Expr& extent, int lanes, int64_t block, const Regs& initial,
                     const Step& step) {
  const auto whole = [&] {
    return withLanes(first, extent, {.count = lanes, .isAligned = true}, initial, step);
  };
  if (exactDiv(extent, block)) return whole();
  const auto nothing = [&] { return initial; };
  const Reg inside = code.less(first, scalar(extent));
  if (exactDiv(extent, lanes)) return code.choose(inside, whole, nothing);
  const Expr left = mod(extent, lanes);
  const auto partial = [&] {
    return withLanes(first, extent, {.count = lanes, .active = scalar(left)}, initial, step);
  };
  const auto last = [&] { return code.choose(inside, partial, nothing); };
  if (provablyLessEqual(extent + 1, lanes)) return last();
  return code.choose(code.less(first, scalar(extent - left)), whole, last);
}

}  // namespace ferrule::kernel

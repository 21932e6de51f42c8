#include "runtime/executor.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

namespace ferrule::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using Math1 = double (*)(double);
using Math2 = double (*)(double, double);

#define FERRULE_ADDRESS(name, arity) \
  reinterpret_cast<const void*>(static_cast<Math##arity>(&::name)),
const std::array kMathFunctions = {FERRULE_MATH_FUNCTIONS(FERRULE_ADDRESS)};
#undef FERRULE_ADDRESS

}  // namespace

/// One worker's walk through the launches. The first to arrive leads: it runs the launches of one
/// task and keeps the time. Were that always worker 0, a host that starts it last would hang.
class Executor::Worker {
 public:
  Worker(Executor& executor, int32_t index)
      : plan_(*executor.plan_),
        progress_(executor.progress_),
        cursors_(executor.cursors_.data()),
        index_(index),
        leads_(plan_.workers == 1 ||
               !progress_.hasLeader.exchange(true, std::memory_order_relaxed)),
        context_{plan_.symbols, plan_.scratch + index * plan_.scratchStride, kMathFunctions.data(),
                 0} {}

  void walk() {
    if (timed()) lapStart_ = Clock::now();
    for (size_t step = 0; step < plan_.launches.size() && !failed();) {
      step = isShared(step) ? runShared(step) : runAlone(step);
    }
  }

 private:
  bool isShared(size_t step) const { return plan_.workers > 1 && plan_.launches[step].tasks > 1; }
  bool failed() const { return progress_.error.load(std::memory_order_relaxed) != 0; }
  bool timed() const { return leads_ && !plan_.seconds.empty(); }
  bool reached(int64_t task) const {
    return progress_.finished.load(std::memory_order_acquire) >= task;
  }

  /// The leader runs the launches up to the next shared one, and tells the others once.
  size_t runAlone(size_t step) {
    int64_t end = first_;
    for (; step < plan_.launches.size() && !isShared(step); ++step) {
      const Launch& launch = plan_.launches[step];
      end += launch.tasks;
      if (!leads_ || reported_) continue;
      for (int64_t task = 0; task < launch.tasks; ++task) runTask(launch, task);
      lap(step);
    }
    if (leads_ && end > first_) progress_.finished.store(end, std::memory_order_release);
    advanceTo(end);
    return step;
  }

  size_t runShared(size_t step) {
    const Launch& launch = plan_.launches[step];
    const int64_t end = first_ + launch.tasks;
    int32_t owner = index_;
    do {
      drain(launch, owner);
      owner = owner + 1 == plan_.workers ? 0 : owner + 1;
    } while (owner != index_ && !reached(end));
    advanceTo(end);
    lap(step);
    return step + 1;
  }

  /// Runs what is left of `owner`'s share.
  void drain(const Launch& launch, int32_t owner) {
    const int64_t each = launch.tasks / plan_.workers;
    const int64_t extra = launch.tasks % plan_.workers;
    const int64_t begin = first_ + owner * each + std::min<int64_t>(owner, extra);
    const int64_t end = begin + each + (owner < extra ? 1 : 0);
    std::atomic<int64_t>& cursor = cursors_[owner].next;
    int64_t done = 0;
    int64_t seen = cursor.load(std::memory_order_relaxed);
    for (int64_t task = std::max(seen, begin); task < end; task = std::max(seen, begin)) {
      if (!cursor.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
      runTask(launch, task - first_);
      seen = task + 1;
      ++done;
    }
    if (done > 0) progress_.finished.fetch_add(done, std::memory_order_release);
  }

  void runTask(const Launch& launch, int64_t task) {
    launch.kernel(launch.buffers, &context_, task);
    if (context_.error != 0) [[unlikely]] {
      report(context_.error);
      context_.error = 0;
    }
  }

  /// The least error wins, so that the message does not depend on timing.
  void report(int64_t error) {
    reported_ = true;
    int64_t seen = 0;
    while ((seen == 0 || error < seen) && !progress_.error.compare_exchange_weak(seen, error)) {
    }
  }

  /// Waits until every task below `end` is finished.
  void advanceTo(int64_t end) {
    for (Backoff backoff; !reached(end);) backoff.wait();
    first_ = end;
  }

  void lap(size_t step) {
    if (!timed()) return;
    const Clock::time_point now = Clock::now();
    plan_.seconds[step] = std::chrono::duration<double>(now - lapStart_).count();
    lapStart_ = now;
  }

  const Plan plan_;  // a copy, away from the caller's busy stack
  Progress& progress_;
  Cursor* cursors_;
  int32_t index_;
  bool leads_;
  bool reported_ = false;
  int64_t first_ = 0;  ///< the number of the current launch's first task
  ferrule_kernel_context context_;
  Clock::time_point lapStart_;
};

int64_t timeTasks(const Plan& plan, const ferrule_options& options) {
  ferrule_kernel_context context{plan.symbols, plan.scratch, kMathFunctions.data(), 0};
  std::vector<double> seconds;
  for (const Launch& launch : plan.launches) {
    seconds.clear();
    for (int64_t task = 0; task < launch.tasks; ++task) {
      const Clock::time_point start = Clock::now();
      launch.kernel(launch.buffers, &context, task);
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    if (context.error != 0) break;
    for (const double time : seconds) options.on_profile(options.context, "", time);
    options.on_profile(options.context, nullptr, 0);
  }
  return context.error;
}

int64_t Executor::run(const Plan& plan, const ferrule_options& options) {
  if (std::ssize(cursors_) < plan.workers) cursors_ = std::vector<Cursor>(plan.workers);
  for (int32_t index = 0; index < plan.workers; ++index) {
    cursors_[index].next.store(0, std::memory_order_relaxed);
  }
  progress_.finished.store(0, std::memory_order_relaxed);
  progress_.error.store(0, std::memory_order_relaxed);
  progress_.hasLeader.store(false, std::memory_order_relaxed);
  plan_ = &plan;

  const ferrule_work work = [](void* executor, int32_t index) {
    Worker(*static_cast<Executor*>(executor), index).walk();
  };
  if (plan.workers == 1) {
    work(this, 0);
  } else if (options.parallel_for != nullptr) {
    options.parallel_for(options.context, plan.workers, work, this);
    if (!progress_.hasLeader.load()) work(this, 0);  // the host started no worker
  } else {
    pool_.run(plan.workers, work, this);
  }
  return progress_.error.load(std::memory_order_relaxed);
}

}  // namespace ferrule::runtime

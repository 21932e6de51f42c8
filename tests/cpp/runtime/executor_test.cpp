#include "runtime/executor.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <random>
#include <thread>

namespace ferrule::runtime {
namespace {

using ParallelFor = decltype(ferrule_options::parallel_for);

/// Launches whose tasks check the executor's promises. The counts are plain integers, so that
/// ThreadSanitizer checks the ordering too.
class Chain {
 public:
  explicit Chain(const std::vector<int64_t>& tasks) : steps_(tasks.size()) {
    for (size_t index = 0; index < tasks.size(); ++index) {
      Step& step = steps_[index];
      step = {.self = &step, .runs = std::vector<int>(tasks[index])};
      if (index > 0) step.previous = &steps_[index - 1];
      launches_.push_back({runTask, &step.self, tasks[index]});
    }
  }

  void makeFail(size_t step) { steps_[step].fails = true; }

  int64_t run(Executor& executor, int32_t workers, ParallelFor host = nullptr) {
    std::vector<int64_t> scratch(workers);
    return executor.run({.launches = launches_,
                         .workers = workers,
                         .scratch = reinterpret_cast<std::byte*>(scratch.data()),
                         .scratchStride = sizeof(int64_t)},
                        {.parallel_for = host});
  }

  /// Whether each task of the first `count` steps ran once and in turn, and no other ran.
  bool ran(size_t count = SIZE_MAX) const {
    for (size_t index = 0; index < steps_.size(); ++index) {
      if (!steps_[index].allRan(index < count ? 1 : 0)) return false;
    }
    return true;
  }

 private:
  struct Step {
    void* self = nullptr;
    std::vector<int> runs;
    const Step* previous = nullptr;
    bool fails = false;

    bool allRan(int times) const { return std::ranges::count(runs, times) == std::ssize(runs); }
  };

  static void runTask(void* const* buffers, ferrule_kernel_context* context, int64_t task) {
    Step& step = *static_cast<Step*>(buffers[0]);
    auto& scratch = *static_cast<volatile int64_t*>(context->scratch);
    scratch = task;
    const bool inTurn = step.previous == nullptr || step.previous->allRan(1);
    if (task % 16 == 5) std::this_thread::yield();
    step.runs.at(task) += inTurn && scratch == task ? 1 : 100;
    if (step.fails) context->error = 100 - task;
  }

  std::vector<Step> steps_;
  std::vector<Launch> launches_;
};

void inOrder(void* /*context*/, int32_t workers, ferrule_work work, void* argument) {
  for (int32_t worker = 0; worker < workers; ++worker) work(argument, worker);
}

void inReverse(void* /*context*/, int32_t workers, ferrule_work work, void* argument) {
  while (workers-- > 0) work(argument, workers);
}

void onTwoThreads(void* /*context*/, int32_t workers, ferrule_work work, void* argument) {
  const auto everyOther = [&](int32_t first) {
    for (int32_t worker = first; worker < workers; worker += 2) work(argument, worker);
  };
  const std::jthread other(everyOther, 0);
  everyOther(1);
}

void notAtAll(void* /*context*/, int32_t /*workers*/, ferrule_work /*work*/, void* /*argument*/) {}

/// The first stands for the runtime's own pool.
constexpr std::array<ParallelFor, 5> kHosts = {nullptr, inOrder, inReverse, onTwoThreads, notAtAll};

TEST(Executor, RunsEachTaskOnceAndStepsInOrderUnderAnyHost) {
  constexpr std::array<int64_t, 8> kTaskCounts = {0, 1, 1, 2, 3, 7, 16, 61};
  std::mt19937 random(1);
  Executor executor;
  for (int round = 0; round < 200; ++round) {
    std::vector<int64_t> tasks(random() % 16);
    for (int64_t& count : tasks) count = kTaskCounts[random() % kTaskCounts.size()];
    Chain chain(tasks);
    const auto workers = static_cast<int32_t>(1 + random() % 6);
    ASSERT_EQ(chain.run(executor, workers, kHosts[round % kHosts.size()]), 0) << round;
    ASSERT_TRUE(chain.ran()) << round;
  }
}

TEST(Executor, StopsAfterAFailingStepWithItsLeastError) {
  const std::vector<int64_t> tasks = {9, 1, 1, 20, 1, 3, 3};
  Executor executor;
  for (const ParallelFor host : kHosts) {
    for (const int32_t workers : {1, 3}) {
      for (size_t step = 0; step < tasks.size(); ++step) {
        Chain chain(tasks);
        chain.makeFail(step);
        ASSERT_EQ(chain.run(executor, workers, host), 100 - (tasks[step] - 1));
        ASSERT_TRUE(chain.ran(step + 1)) << step;
      }
    }
  }
}

/// Returns only if all workers run at once.
void meet(ThreadPool& pool, int32_t workers) {
  std::atomic<int32_t> absent = workers;
  const ferrule_work work = [](void* argument, int32_t /*worker*/) {
    auto& absent = *static_cast<std::atomic<int32_t>*>(argument);
    for (--absent; absent > 0;) std::this_thread::yield();
  };
  pool.run(workers, work, &absent);
  EXPECT_EQ(absent, 0);
}

TEST(ThreadPool, WakesAfterParking) {
  ThreadPool pool;
  for (const int32_t workers : {2, 4, 3, 4}) {
    meet(pool, workers);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

TEST(ThreadPool, SurvivesFork) {
  auto used = std::make_unique<ThreadPool>();
  auto dropped = std::make_unique<ThreadPool>();
  meet(*used, 3);
  meet(*dropped, 2);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    dropped.reset();
    meet(*used, 3);
    used.reset();
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  meet(*used, 3);
}

}  // namespace
}  // namespace ferrule::runtime

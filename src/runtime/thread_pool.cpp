#include "runtime/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <tuple>

#include "runtime/os.h"
#include "runtime/spin.h"

namespace ferrule::runtime {

class alignas(kFalseSharingBytes) ThreadPool::Thread {
 public:
  explicit Thread(int32_t worker) : thread_([this, worker] { serve(worker); }) {}
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;

  ~Thread() {
    start(nullptr, nullptr);
    thread_.join();
  }

  /// No work ends the thread.
  void start(ferrule_work work, void* argument) {
    work_ = work;
    argument_ = argument;
    if (state_.exchange(kBusy, std::memory_order_release) == kParked) os::unpark(state_);
  }

  void finish() const {
    for (Backoff backoff; state_.load(std::memory_order_acquire) == kBusy;) backoff.wait();
  }

 private:
  static constexpr uint32_t kIdle = 0;
  static constexpr uint32_t kParked = 1;
  static constexpr uint32_t kBusy = 2;

  void awaitWork() {
    for (Backoff backoff; state_.load(std::memory_order_acquire) != kBusy;) {
      if (backoff.tired()) {
        uint32_t idle = kIdle;
        state_.compare_exchange_strong(idle, kParked, std::memory_order_relaxed);
        os::park(state_, kParked);
      } else {
        backoff.wait();
      }
    }
  }

  void serve(int32_t worker) {
    for (awaitWork(); work_ != nullptr; awaitWork()) {
      work_(argument_, worker);
      state_.store(kIdle, std::memory_order_release);
    }
  }

  std::atomic<uint32_t> state_ = kIdle;
  ferrule_work work_ = nullptr;
  void* argument_ = nullptr;
  std::thread thread_;  // last, since it reads the others at once
};

ThreadPool::ThreadPool() : generation_(os::forkGeneration()) {}

ThreadPool::~ThreadPool() { forgetThreadsAfterFork(); }

void ThreadPool::forgetThreadsAfterFork() {
  if (generation_ == os::forkGeneration()) return;
  generation_ = os::forkGeneration();
  // They stayed in the parent, so they cannot be joined, and their records are leaked.
  for (auto& thread : threads_) std::ignore = thread.release();
  threads_.clear();
}

void ThreadPool::grow(size_t count) {
  try {
    while (threads_.size() < count) {
      threads_.push_back(std::make_unique<Thread>(static_cast<int32_t>(threads_.size()) + 1));
    }
  } catch (const std::system_error&) {
    return;  // the call goes on with fewer
  }
}

void ThreadPool::run(int32_t workers, ferrule_work work, void* argument) {
  forgetThreadsAfterFork();
  grow(workers - 1);
  const int32_t started = std::min(workers - 1, static_cast<int32_t>(threads_.size()));
  for (int32_t index = 0; index < started; ++index) threads_[index]->start(work, argument);
  work(argument, 0);
  for (int32_t worker = started + 1; worker < workers; ++worker) work(argument, worker);
  for (int32_t index = 0; index < started; ++index) threads_[index]->finish();
}

}  // namespace ferrule::runtime

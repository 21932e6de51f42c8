// The threads of a host that lends none. They spin briefly between calls and then sleep, since two
// spinning pools in one process slow each other badly.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ferrule/runtime.h"

namespace ferrule::runtime {

/// Serves one caller at a time. Threads start when first needed, and again after a fork.
class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// Calls `work` for each worker. The caller is worker 0, and stands in for any thread that the
  /// system refuses to start.
  void run(int32_t workers, ferrule_work work, void* argument);

 private:
  class Thread;

  void forgetThreadsAfterFork();
  void grow(size_t count);

  std::vector<std::unique_ptr<Thread>> threads_;
  uint32_t generation_ = 0;
};

}  // namespace ferrule::runtime

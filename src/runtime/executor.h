// Runs the steps of one call, in a single parallel region.
//
// A model has hundreds of steps of some microseconds each, too short to wake threads for. So the
// workers walk the steps together. In each, a worker takes tasks from its own contiguous share,
// which keeps neighbouring data in its cache, and then from the others' shares. A step ends when
// its tasks are finished, not when all workers have arrived, so no worker waits for one that the
// host has yet to start.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ferrule/runtime.h"
#include "runtime/kernel_abi.h"
#include "runtime/spin.h"
#include "runtime/thread_pool.h"

namespace ferrule::runtime {

/// A step with its sizes and addresses worked out.
struct Launch {
  ferrule_kernel kernel = nullptr;
  void* const* buffers = nullptr;
  int64_t tasks = 0;
};

struct Plan {
  std::span<const Launch> launches;
  /// At least 1. No more than the most tasks of a launch can be kept busy.
  int32_t workers = 1;
  const int64_t* symbols = nullptr;
  std::byte* scratch = nullptr;
  int64_t scratchStride = 0;  ///< from one worker's scratch memory to the next one's
  /// If not empty, receives the duration of each launch.
  std::span<double> seconds = {};
};

/// Runs and reports the tasks as `ferrule_private_time_tasks` says. Returns 0 or the first error.
int64_t timeTasks(const Plan& plan, const ferrule_options& options);

/// Serves one call at a time.
class Executor {
 public:
  /// Returns 0, or the least error that a task of the first failing launch reported. The total of
  /// the tasks must fit in 64 bits.
  int64_t run(const Plan& plan, const ferrule_options& options);

 private:
  class Worker;

  // Tasks are numbered through the whole call. The counters below then only grow, so nothing is
  // reset between steps and a worker that lags behind sees its old steps as finished.

  /// The tasks of a worker's shares are taken up to this number.
  struct alignas(kFalseSharingBytes) Cursor {
    std::atomic<int64_t> next = 0;
  };

  struct alignas(kFalseSharingBytes) Progress {
    std::atomic<int64_t> finished = 0;
    std::atomic<int64_t> error = 0;
    std::atomic<bool> hasLeader = false;
  };

  Progress progress_;
  const Plan* plan_ = nullptr;
  std::vector<Cursor> cursors_;
  ThreadPool pool_;
};

}  // namespace ferrule::runtime

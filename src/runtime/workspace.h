// The memory and threads of one call, kept for the next so that a warm call allocates nothing.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/executor.h"
#include "runtime/gpu/workspace.h"
#include "runtime/os.h"
#include "runtime/signature.h"

namespace ferrule::runtime {

class GrowingBuffer {
 public:
  /// At least `bytes` long and aligned to a page. The contents are unspecified.
  std::byte* reserve(int64_t bytes);
  /// The same, but the contents stay.
  std::byte* extend(int64_t bytes);

 private:
  os::Pages pages_;
};

struct Workspace {
  Executor executor;
  Sizes sizes;
  GrowingBuffer arena;
  GrowingBuffer scratch;
  std::vector<GrowingBuffer> blocks;
  std::vector<int64_t> layout;  ///< the sizes and strides of the output being allocated
  std::vector<std::optional<void*>> outputs;  ///< those allocated so far
  std::vector<void*> operands;
  std::vector<Launch> launches;
  gpu::Workspace device;
};

/// Holds as many workspaces as there have been calls at once. It takes no lock, so that a fork
/// cannot leave one held.
class WorkspacePool {
 public:
  struct GiveBack {
    WorkspacePool* pool;
    void operator()(Workspace* workspace) const noexcept;
  };
  using Lease = std::unique_ptr<Workspace, GiveBack>;

  WorkspacePool() = default;
  WorkspacePool(const WorkspacePool&) = delete;
  WorkspacePool& operator=(const WorkspacePool&) = delete;
  ~WorkspacePool();

  Lease take();

 private:
  /// Each slot owns its workspace. Those that find no slot are freed after their call.
  std::array<std::atomic<Workspace*>, 256> idle_ = {};
};

}  // namespace ferrule::runtime

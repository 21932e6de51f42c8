// What the programs of one model share, so that each further specialisation costs only its code.
#pragma once

#include <dlpack/dlpack.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/os.h"
#include "runtime/program.h"
#include "runtime/workspace.h"

namespace ferrule::runtime {

/// The addresses of a program's weights and prepared buffers, in the program's order.
struct Constants {
  std::vector<void*> weights;
  std::vector<void*> prepared;
};

class Store {
 public:
  /// Copies the tensor's description and borrows its data.
  void bind(const std::string& name, const DLTensor& tensor);

  /// Checks the program's weights and finds its prepared buffers. If any of those is missing,
  /// `fill` is called to write all of them. Nothing is kept if it throws.
  Constants resolve(const Program& program, const std::function<void(const Constants&)>& fill);

  size_t preparedBytes() const { return preparedBytes_; }
  WorkspacePool& workspaces() { return workspaces_; }

 private:
  struct BoundWeight {
    DLTensor tensor;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
  };

  struct Buffer {
    void* data = nullptr;
    uint64_t bytes = 0;
  };

  std::vector<void*> findWeights(std::span<const Weight> weights) const;
  void prepareMissing(std::span<const Prepared> buffers, Constants constants,
                      const std::function<void(const Constants&)>& fill);

  std::mutex mutex_;
  std::map<std::string, BoundWeight> weights_;
  std::map<std::string, Buffer> prepared_;
  std::vector<os::Pages> blocks_;
  std::atomic<size_t> preparedBytes_ = 0;
  WorkspacePool workspaces_;
};

}  // namespace ferrule::runtime

// What the programs of one model share, so that each further specialisation costs only its code.
#pragma once

#include <dlpack/dlpack.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/gpu/residents.h"
#include "runtime/os.h"
#include "runtime/program.h"
#include "runtime/workspace.h"

namespace ferrule::runtime {

/// The addresses of a program's weights and prepared buffers, in the program's order.
struct Constants {
  std::vector<void*> weights;
  std::vector<void*> prepared;
};

/// When a program reads a weight. Later values of the enum ask for more.
enum class WeightUse : uint8_t { Never, ToPrepare, Always };

/// In the program's order.
std::vector<WeightUse> weightUses(const Program& program);

class Store {
 public:
  /// Copies the tensor's description and borrows its data.
  void bind(const std::string& name, const DLTensor& tensor);

  /// Ends the borrowing, unless a program has resolved the weight to read it at each call. Its
  /// packings stay, so the name must only ever be bound to the same values.
  void release(const std::string& name);

  /// Borrows the contents of the prepared buffers with this key. They are aligned to 64 bytes.
  void adopt(const std::string& key, std::span<const std::byte> bytes);

  /// The contents of a prepared buffer, which last as long as the store.
  std::optional<std::span<const std::byte>> packing(const std::string& key);

  /// Checks the program's weights and finds its prepared buffers. If any of those is missing,
  /// `fill` is called to write all of them. Nothing is kept if it throws. If none is, the weights
  /// that only "prepare" reads need not be bound.
  Constants resolve(const Program& program, const std::function<void(const Constants&)>& fill);

  /// Checks the weights of a GPU's program, and returns their addresses in main memory.
  std::vector<void*> originals(const Program& program);
  gpu::Residents& residents() { return residents_; }

  size_t preparedBytes() const { return preparedBytes_ + residents_.preparedBytes(); }
  WorkspacePool& workspaces() { return workspaces_; }

 private:
  struct BoundWeight {
    DLTensor tensor;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    bool inUse = false;
  };

  struct Buffer {
    void* data = nullptr;
    uint64_t bytes = 0;
  };

  std::vector<void*> findWeights(const Program& program, std::span<const WeightUse> uses,
                                 WeightUse needed) const;
  void prepareMissing(std::span<const Prepared> buffers, Constants constants,
                      const std::function<void(const Constants&)>& fill);

  std::mutex mutex_;
  std::map<std::string, BoundWeight> weights_;
  std::map<std::string, Buffer> prepared_;
  std::vector<os::Pages> blocks_;
  std::atomic<size_t> preparedBytes_ = 0;
  gpu::Residents residents_;
  WorkspacePool workspaces_;
};

}  // namespace ferrule::runtime

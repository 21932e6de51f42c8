#include "runtime/workspace.h"

namespace ferrule::runtime {

std::byte* GrowingBuffer::reserve(int64_t bytes) {
  if (!pages_ || bytes > static_cast<int64_t>(pages_.get_deleter().bytes)) {
    pages_.reset();  // first, so that the old and the new never coexist
    pages_ = os::allocatePages(bytes);
  }
  return pages_.get();
}

void WorkspacePool::GiveBack::operator()(Workspace* workspace) const noexcept {
  for (std::atomic<Workspace*>& slot : pool->idle_) {
    Workspace* empty = nullptr;
    if (slot.compare_exchange_strong(empty, workspace, std::memory_order_release,
                                     std::memory_order_relaxed)) {
      return;
    }
  }
  delete workspace;
}

WorkspacePool::~WorkspacePool() {
  for (std::atomic<Workspace*>& slot : idle_) delete slot.load();
}

WorkspacePool::Lease WorkspacePool::take() {
  for (std::atomic<Workspace*>& slot : idle_) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (Workspace* workspace = slot.exchange(nullptr, std::memory_order_acquire)) {
      return {workspace, GiveBack{this}};
    }
  }
  return {new Workspace(), GiveBack{this}};
}

}  // namespace ferrule::runtime

#include "runtime/workspace.h"

#include <algorithm>
#include <cstring>

namespace ferrule::runtime {

std::byte* GrowingBuffer::reserve(int64_t bytes) {
  if (!pages_ || bytes > static_cast<int64_t>(pages_.get_deleter().bytes)) {
    pages_.reset();  // first, so that the old and the new never coexist
    pages_ = os::allocatePages(bytes);
  }
  return pages_.get();
}

std::byte* GrowingBuffer::extend(int64_t bytes) {
  if (!pages_) return reserve(std::max<int64_t>(bytes, 0));
  const auto held = static_cast<int64_t>(pages_.get_deleter().bytes);
  if (bytes > held) {
    os::Pages larger = os::allocatePages(std::max(bytes, held + held / 2));
    std::memcpy(larger.get(), pages_.get(), held);
    pages_ = std::move(larger);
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

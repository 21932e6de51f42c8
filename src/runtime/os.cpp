// The Linux implementation of os.h.
#include "runtime/os.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "runtime/checked.h"

namespace ferrule::runtime::os {
namespace {

int64_t wholePages(int64_t bytes) {
  return roundUp(std::max<int64_t>(bytes, 1), sysconf(_SC_PAGESIZE));
}

std::byte* mapWritable(int64_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw Failure(FERRULE_OUT_OF_MEMORY, "out of memory: cannot allocate ", bytes, " bytes");
  }
  return static_cast<std::byte*>(address);
}

Pages smallPages(int64_t bytes) {
  const int64_t length = wholePages(bytes);
  return {mapWritable(length), Unmap{static_cast<size_t>(length)}};
}

/// mmap aligns only to small pages, so this maps one huge page too many and trims both ends.
Pages hugePages(int64_t bytes) {
  const int64_t length = roundUp(bytes, kHugePageBytes);
  std::byte* mapped = mapWritable(checkedAdd(length, kHugePageBytes));
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
  std::byte* aligned = mapped + before;
  if (before > 0) munmap(mapped, before);
  munmap(aligned + length, kHugePageBytes - before);
  preferHugePages(aligned, length);
  return {aligned, Unmap{static_cast<size_t>(length)}};
}

}  // namespace

void Unmap::operator()(std::byte* address) const noexcept { munmap(address, bytes); }

void preferHugePages(void* memory, int64_t bytes) {
  const auto before = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePageBytes);
  const int64_t length = (bytes - before) / kHugePageBytes * kHugePageBytes;
  // Small pages serve if this fails.
  if (length > 0) madvise(static_cast<std::byte*>(memory) + before, length, MADV_HUGEPAGE);
}

Pages allocatePages(int64_t bytes) {
  return bytes < kHugePageBytes / 4 ? smallPages(bytes) : hugePages(bytes);
}

Pages mapCode(std::span<const uint8_t> code) {
  Pages pages = smallPages(std::ssize(code));
  char* first = reinterpret_cast<char*>(pages.get());
  std::ranges::copy(code, first);
  __builtin___clear_cache(first, first + code.size());
  if (mprotect(first, pages.get_deleter().bytes, PROT_READ | PROT_EXEC) != 0) {
    throw Failure(FERRULE_INTERNAL_ERROR, "cannot make the compiled code executable (",
                  std::strerror(errno), "); this process must be allowed to generate code");
  }
  return pages;
}

void yield() { sched_yield(); }

void park(const std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void unpark(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
}

uint32_t forkGeneration() {
  // Written only while a child has a single thread. Comparing getpid() would cost a system call.
  static uint32_t generation = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

#if defined(__aarch64__)
bool hasNeon() { return (getauxval(AT_HWCAP) & HWCAP_ASIMD) != 0; }
#endif

}  // namespace ferrule::runtime::os

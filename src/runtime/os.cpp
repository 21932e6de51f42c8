// The Linux implementation of os.h.
#include "runtime/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>

#include "runtime/checked.h"
#include "runtime/quota.h"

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

class Descriptor {
 public:
  /// Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit Descriptor(const char* path)
      : number_(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

[[noreturn]] void failOnFile(std::string_view action) {
  const int error = errno;
  throw Failure(error == ENOMEM ? FERRULE_OUT_OF_MEMORY : FERRULE_FILE_ERROR, "cannot ", action,
                " the file: ", std::strerror(error));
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

Mapping mapFile(const char* path) {
  const Descriptor file(path);
  struct stat status = {};
  if (file.number() < 0 || fstat(file.number(), &status) != 0) failOnFile("open");
  if (!S_ISREG(status.st_mode)) {
    throw Failure(FERRULE_FILE_ERROR, "expected a regular file, got ",
                  S_ISDIR(status.st_mode) ? "a directory" : "a pipe or a device");
  }
  const auto bytes = static_cast<size_t>(status.st_size);
  if (bytes == 0) return {};
  void* address = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) failOnFile("map");
  preferHugePages(address, status.st_size);
  return {{static_cast<std::byte*>(address), Unmap{bytes}}, bytes, true};
}

std::string readSmallFile(const std::string& path) {
  const Descriptor file(path.c_str());
  std::array<char, 4096> text = {};
  const ssize_t length = file.number() < 0 ? 0 : read(file.number(), text.data(), text.size());
  return {text.data(), static_cast<size_t>(std::max<ssize_t>(length, 0))};
}

void prefault(std::span<const uint8_t> bytes) {
  constexpr int kPopulateRead = 22;  // since Linux 5.14; before that, the faults just happen
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<uint8_t*>(bytes.data()) - before, before + bytes.size(), kPopulateRead);
}

void unfault(std::span<const uint8_t> bytes) {
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<uint8_t*>(bytes.data()) - before, before + bytes.size(), MADV_DONTNEED);
}

int32_t processors() {
  cpu_set_t allowed;
  int64_t count = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  if (const int64_t quota = processorQuota(); quota > 0) count = std::min(count, quota);
  return static_cast<int32_t>(std::max<int64_t>(count, 1));
}

void* openLibrary(const char* name, bool onlyIfLoaded) {
  return dlopen(name, RTLD_NOW | RTLD_LOCAL | (onlyIfLoaded ? RTLD_NOLOAD : 0));
}

void* findSymbol(void* library, const char* name) { return dlsym(library, name); }

int64_t randomSeed() {
  // The clock serves where the system call is forbidden.
  int64_t seed = std::chrono::steady_clock::now().time_since_epoch().count();
  constexpr int kWithoutWaiting = 1;
  syscall(SYS_getrandom, &seed, sizeof(seed), kWithoutWaiting);
  return seed;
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
bool hasNeonDotProducts() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

}  // namespace ferrule::runtime::os

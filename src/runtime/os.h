// Everything that the runtime asks of the operating system.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace ferrule::runtime::os {

struct Unmap {
  size_t bytes;
  void operator()(std::byte* address) const noexcept;
};

/// Whole pages, which go back to the system with the pointer.
using Pages = std::unique_ptr<std::byte, Unmap>;

constexpr int64_t kHugePageBytes = int64_t{2} << 20;

/// Writable memory, never null. Large blocks lie in huge pages where the system grants them: a
/// matmul that streams its weights through small pages spends much of its time on TLB misses.
Pages allocatePages(int64_t bytes);

/// Asks for huge pages wherever whole ones fit in this memory. It changes no contents.
void preferHugePages(void* memory, int64_t bytes);

/// A copy of `code` that can be executed and cannot be written.
Pages mapCode(std::span<const uint8_t> code);

struct Mapping {
  Pages pages;  ///< null if there are no bytes
  size_t bytes = 0;
  bool isFile = false;
};

/// A regular file, read-only. Its pages are shared with every process that maps it.
Mapping mapFile(const char* path);

/// Its first few kilobytes, or nothing if it cannot be read.
std::string readSmallFile(const std::string& path);

/// Maps these bytes' pages in one go, which costs less than a fault for each few.
void prefault(std::span<const uint8_t> bytes);

/// Takes these bytes of a mapped file out of the process's memory, until they are read again.
void unfault(std::span<const uint8_t> bytes);

/// How many processors this process may use, by its affinity and its control group's quota.
int32_t processors();

/// Loads a shared library for the rest of the process. Null if that fails.
void* openLibrary(const char* name, bool onlyIfLoaded);
/// Null if the library lacks it.
void* findSymbol(void* library, const char* name);

int64_t randomSeed();

void yield();

/// Sleeps unless `word` differs from `value`. May return early.
void park(const std::atomic<uint32_t>& word, uint32_t value);
void unpark(const std::atomic<uint32_t>& word);

/// Differs in a child after fork(), where the parent's other threads do not exist.
uint32_t forkGeneration();

#if defined(__aarch64__)
bool hasNeon();
bool hasNeonDotProducts();
#endif

}  // namespace ferrule::runtime::os

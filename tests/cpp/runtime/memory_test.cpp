#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <sstream>

#include "runtime/os.h"
#include "runtime/workspace.h"

namespace ferrule::runtime {
namespace {

std::string permissionsAt(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions;
    if (begin <= address && address < end) return permissions;
  }
  return "unmapped";
}

TEST(Memory, CodeIsExecutableAndNotWritable) {
  const os::Pages code = os::mapCode(std::array<uint8_t, 3>{1, 2, 3});
  EXPECT_EQ(permissionsAt(code.get()), "r-xp");
  EXPECT_EQ(code.get()[2], std::byte{3});
}

TEST(Memory, LargeBlocksStartOnAHugePage) {
  const int64_t bytes = os::kHugePageBytes + 1;
  const os::Pages block = os::allocatePages(bytes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(block.get()) % os::kHugePageBytes, 0);
  EXPECT_EQ(permissionsAt(block.get() + bytes - 1), "rw-p");
}

TEST(Memory, ABufferIsReusedUntilItMustGrow) {
  GrowingBuffer buffer;
  std::byte* first = buffer.reserve(100000);
  first[7] = std::byte{1};
  EXPECT_EQ(buffer.reserve(10)[7], std::byte{1});
  EXPECT_EQ(permissionsAt(buffer.reserve(9000000) + 8999999), "rw-p");
}

TEST(Memory, EachConcurrentCallHasAWorkspaceThatIsThenReused) {
  WorkspacePool pool;
  auto first = pool.take();
  const auto second = pool.take();
  EXPECT_NE(first.get(), second.get());
  first->layout = {42};
  first.reset();
  EXPECT_EQ(pool.take()->layout, std::vector<int64_t>{42});
}

}  // namespace
}  // namespace ferrule::runtime

#include "runtime/overlap.h"

#include <random>
#include <set>

#include "runtime/harness.h"

namespace ferrule::runtime {
namespace {

/// A float32 matrix at a made-up address. Offset and strides count elements.
struct Matrix {
  int64_t offset;
  std::array<int64_t, 2> sizes;
  std::array<int64_t, 2> strides;

  DLTensor view() {
    return {.device = {kDLCPU, 0},
            .ndim = 2,
            .dtype = {kDLFloat, 32, 1},
            .shape = sizes.data(),
            .strides = strides.data(),
            .byte_offset = static_cast<uint64_t>(4096 + 4 * offset)};
  }

  std::set<int64_t> addresses() const {
    std::set<int64_t> result;
    for (int64_t row = 0; row < sizes[0]; ++row) {
      for (int64_t column = 0; column < sizes[1]; ++column) {
        result.insert(offset + row * strides[0] + column * strides[1]);
      }
    }
    return result;
  }
};

bool overlap(Matrix a, Matrix b) { return mayOverlap(a.view(), b.view()); }
bool overlap(Matrix a) { return mayOverlapItself(a.view()); }

TEST(Overlap, AcceptsDisjointSlicesOfOneMatrix) {
  EXPECT_FALSE(overlap({0, {2, 8}, {8, 1}}, {16, {2, 8}, {8, 1}}));  // rows
  EXPECT_FALSE(overlap({0, {4, 3}, {8, 1}}, {3, {4, 5}, {8, 1}}));   // columns
  EXPECT_FALSE(overlap({0, {4, 4}, {8, 2}}, {1, {4, 4}, {8, 2}}));   // even and odd columns
  EXPECT_FALSE(overlap({0, {0, 8}, {8, 1}}, {0, {2, 8}, {8, 1}}));   // no elements
  EXPECT_FALSE(overlap({0, {4, 8}, {1, 4}}));
  EXPECT_FALSE(overlap({0, {1, 8}, {0, 3}}));
}

TEST(Overlap, MissesNoneOfRandomLayouts) {
  std::mt19937 random(1);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random);
  };
  const auto matrix = [&] {
    return Matrix{between(0, 12), {between(1, 4), between(1, 4)}, {between(-8, 8), between(-3, 3)}};
  };
  for (int round = 0; round < 20000; ++round) {
    const Matrix a = matrix();
    const Matrix b = matrix();
    std::set<int64_t> all = a.addresses();
    ASSERT_TRUE(overlap(a) || std::ssize(all) == a.sizes[0] * a.sizes[1]) << round;
    std::set<int64_t> shared = b.addresses();
    all.merge(shared);  // leaves those that both have
    ASSERT_TRUE(overlap(a, b) || shared.empty()) << round;
  }
}

}  // namespace
}  // namespace ferrule::runtime

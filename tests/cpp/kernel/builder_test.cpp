// What the builder folds, shares, drops and refuses, read from the printed IR.
#include "kernel/builder.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>

#include "kernel/target.h"
#include "support/error.h"

namespace ferrule::kernel {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Type kFloats = {DType::F32, 8};

class KernelBuilder : public testing::Test {
 protected:
  Builder b{"f", {Type::address(), {DType::I64}}};
  Reg pointer = b.parameter(0);
  Reg n = b.parameter(1);
};

TEST_F(KernelBuilder, PrintsOnlyWhatHasAnEffect) {
  b.loop(b.integer(0), n, b.integer(8), [&](Reg i) {
    const Reg address = b.offset(pointer, i, 4);
    const Reg x = b.load(kFloats, address);
    b.mul(x, b.load(kFloats, pointer));
    b.when(b.less(i, n), [&] { b.add(i, b.integer(5)); });
    b.store(b.add(x, b.constant(0.5, {DType::F32})), address);
  });
  EXPECT_EQ(concat(b.finish()), R"(function @f(%0: ptr, %1: i64) {
  %2: i64 = constant 0
  %3: i64 = constant 8
  %4: f32x8 = constant 0.5
  loop %2, %1, %3 (%5: i64) {
    %6: ptr = offset %0, %5 [4]
    %7: f32x8 = load %6 [0]
    %8: f32x8 = add %7, %4
    store %8, %6
  }
}
)");
}

TEST(KernelText, DependsOnTheCodeAlone) {
  const auto text = [](const std::string& name, double value, bool withDeadCode) {
    Builder b(name, {Type::address()});
    if (withDeadCode) b.add(b.integer(2), b.load({DType::I64}, b.parameter(0)));
    b.store(b.constant(value, kFloats), b.parameter(0));
    b.store(b.integer(2), b.parameter(0));
    return concat(b.finish().body);
  };
  EXPECT_EQ(text("f", 1, false), text("g", 1, true));
  EXPECT_NE(text("f", 1, false), text("f", 1 + 0x1p-23, false));
  EXPECT_NE(text("f", 0.0, false), text("f", -0.0, false));
}

TEST_F(KernelBuilder, FoldsIntegersInTheirOwnWidth) {
  const auto byte = [&](int64_t value) { return b.constant(value, {DType::I8}); };
  const Reg lowest = b.integer(std::numeric_limits<int64_t>::min());
  EXPECT_EQ(b.known(b.add(byte(100), byte(100))), -56);
  EXPECT_EQ(b.known(b.cast(byte(-1), DType::U8)), 255);
  EXPECT_EQ(b.known(b.div(b.integer(-7), b.integer(2))), -3);
  EXPECT_EQ(b.known(b.apply(ScalarOp::Neg, {lowest})), b.known(lowest));
  EXPECT_EQ(b.known(b.apply(ScalarOp::Not, {b.less(byte(-1), byte(1))})), 0);
  EXPECT_EQ(b.known(b.div(lowest, b.integer(-1))), std::nullopt);
  EXPECT_EQ(b.known(b.div(lowest, b.integer(0))), std::nullopt);
}

TEST_F(KernelBuilder, AppliesIdentitiesToIntegersOnly) {
  EXPECT_EQ(b.add(b.integer(0), b.mul(n, b.integer(1))).id, n.id);
  EXPECT_EQ(b.known(b.mul(b.integer(0), n)), 0);
  EXPECT_EQ(b.known(b.equal(n, n)), 1);
  EXPECT_NE(b.sub(b.integer(0), n).id, n.id);
  EXPECT_EQ(b.offset(pointer, b.integer(0), 4).id, pointer.id);

  const Reg x = b.load(kFloats, pointer);
  EXPECT_NE(b.add(x, b.constant(0.0, kFloats)).id, x.id);
  EXPECT_EQ(b.known(b.equal(x, x)), std::nullopt);
}

TEST_F(KernelBuilder, SharesPureInstructionsWhileTheyAreInScope) {
  const Reg outer = b.mul(n, n);
  Reg inner;
  b.loop(b.integer(0), n, b.integer(1), [&](Reg) {
    EXPECT_EQ(b.mul(n, n).id, outer.id);
    inner = b.add(n, n);
  });
  EXPECT_NE(b.add(n, n).id, inner.id);
  EXPECT_THAT([&] { b.store(inner, pointer); },
              ThrowsMessage<InternalError>(HasSubstr("not in scope")));
}

TEST_F(KernelBuilder, SharesOnlyInvariantLoads) {
  EXPECT_NE(b.load(kFloats, pointer).id, b.load(kFloats, pointer).id);
  EXPECT_EQ(b.loadInvariant(kFloats, pointer).id, b.loadInvariant(kFloats, pointer).id);
  EXPECT_NE(b.loadInvariant(Type::address(), pointer).id, b.loadInvariant({}, pointer).id);
}

TEST_F(KernelBuilder, ConstantBoundsAndMasksLeaveNoControlFlow) {
  const auto storeAt = [&](Reg i) { b.store(i, pointer); };
  b.loop(b.integer(3), b.integer(3), b.integer(1), storeAt);
  b.loop(b.integer(3), b.integer(7), b.integer(4), storeAt);
  const Reg none = b.firstLanes(b.integer(0), 8);
  const Reg all = b.firstLanes(b.integer(8), 8);
  b.store(b.load(kFloats, pointer, all), pointer, none);
  b.store(b.load(kFloats, pointer, none), pointer, all);
  EXPECT_EQ(concat(b.finish().body), R"((%0: ptr, %1: i64) {
  %2: i64 = constant 3
  %3: f32x8 = constant 0
  store %2, %0
  store %3, %0
})");
}

TEST_F(KernelBuilder, RefusesWrongTypes) {
  const Reg x = b.load(kFloats, pointer);
  const Reg half = b.cast(x, DType::F16);
  EXPECT_THROW(b.add(x, n), InternalError);
  EXPECT_THROW(b.add(x, b.load({DType::F32, 4}, pointer)), InternalError);
  EXPECT_THROW(b.add(half, half), InternalError);
  EXPECT_THROW(b.add(pointer, n), InternalError);
  EXPECT_THROW(b.add(x, Reg{}), InternalError);
  EXPECT_THROW(b.apply(ScalarOp::Exp, {x}), InternalError);
  EXPECT_THROW(b.select(n, x, x), InternalError);
  EXPECT_THROW(b.store(x, pointer, b.firstLanes(n, 4)), InternalError);
  EXPECT_THROW(b.store(x, pointer, b.firstLanes(b.integer(4), 4)), InternalError);
  EXPECT_THROW(b.shuffle(x, x, {0, 16}), InternalError);
  EXPECT_THROW(b.loop(n, b.integer(9), n, {x}, [&](Reg, const Regs&) { return Regs{n}; }),
               InternalError);
}

TEST(Targets, NamesRoundTrip) {
  for (const Isa isa : {Isa::Avx2, Isa::Avx512, Isa::Neon}) EXPECT_EQ(parseIsa(name(isa)), isa);
  EXPECT_THAT([] { parseIsa("sse"); },
              ThrowsMessage<InvalidInput>(HasSubstr("avx2, avx512, neon")));
}

}  // namespace
}  // namespace ferrule::kernel

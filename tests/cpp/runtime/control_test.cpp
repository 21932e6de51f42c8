#include <gtest/gtest.h>

#include <algorithm>

#include "runtime/harness.h"

namespace ferrule::runtime {
namespace {

constexpr int64_t kLast = 3000;

/// Counts from 0 to `kLast` in a loop, measuring the count and growing a list by one each time.
Program listProgram() {
  using Kind = Step::Kind;
  Program program;
  Entry entry = emptyEntry("main");
  const SizeRef count = addSymbol(entry, {"count", 0, kLast, true});
  const SizeRef one = constant(entry, 1);
  entry.outputs.push_back({"list", kF32, {count}, {one}});
  entry.arenaBytes = constant(entry, 64);
  entry.growing.push_back({0, addSize(entry, SizeOp::Kind::Mul, count, constant(entry, 4))});
  const Operand word{Space::Arena, constant(entry, 0)};
  const Operand list{Space::Growing, 0};
  const auto add = [&](Kind kind, uint32_t argument, const std::vector<Operand>& operands,
                       ferrule_kernel kernel) {
    addStep(program, entry, kernel, one, operands);
    entry.steps.back().kind = kind;
    entry.steps.back().argument = argument;
  };
  add(Kind::Measure, 0, {word}, [](void* const* at, ferrule_kernel_context* context, int64_t) {
    *static_cast<int64_t*>(at[0]) = context->symbols[0] + 1;
  });
  add(Kind::End, 0, {list, word}, [](void* const* at, ferrule_kernel_context* context, int64_t) {
    const int64_t length = context->symbols[0];
    static_cast<float*>(at[0])[length - 1] = static_cast<float>(length);
    *static_cast<int64_t*>(at[1]) = kLast - length;
  });
  add(Kind::Kernel, 0, {list, {Space::Output, 0}},
      [](void* const* at, ferrule_kernel_context* context, int64_t) {
        std::copy_n(static_cast<float*>(at[0]), context->symbols[0], static_cast<float*>(at[1]));
      });
  program.entries.push_back(entry);
  return program;
}

TEST(Control, MemoryGrowsDuringACallAndKeepsItsContents) {
  const InstanceHandle instance = instantiate(listProgram());
  for (int call = 0; call < 2; ++call) {
    Host host;
    ASSERT_EQ(host.run(instance), kSuccess);
    ASSERT_EQ(host.outputs.at(0).sizes, Numbers{kLast});
    for (int64_t i = 0; i < kLast; ++i) ASSERT_EQ(host.outputs[0].values[i], i + 1);
  }
}

TEST(Control, TheHostCanStopALoop) {
  Host host;
  host.options.should_stop = [](void*) { return 1; };
  EXPECT_THAT(host.run(instantiate(listProgram())), failsWith(FERRULE_CANCELLED, "loop"));
  EXPECT_TRUE(host.outputs.empty());
}

TEST(Control, RefusesBadReferences) {
  const std::vector<void (*)(Entry&)> faults = {
      [](Entry& entry) { entry.steps[0].argument = 1; },
      [](Entry& entry) { entry.steps[0].operands.clear(); },
      [](Entry& entry) { entry.steps[1].argument = 4; },
      [](Entry& entry) { entry.steps[1].operands[0].index = 1; },
      [](Entry& entry) { entry.growing[0].block = 1; },
      [](Entry& entry) { entry.symbols[0].measured = false; },
  };
  for (const auto fault : faults) {
    Program program = listProgram();
    fault(program.entries[0]);
    EXPECT_THAT(tryLoad(serialize(program)), failsWith(FERRULE_BAD_PROGRAM, "damaged"));
  }
}

}  // namespace
}  // namespace ferrule::runtime

#include "kernel/plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernel/plan/arena.h"
#include "passes/passes.h"
#include "sketch.h"

namespace ferrule::test {
namespace {

using testing::ElementsAre;

class PlanTest : public testing::Test, protected Sketch {
 protected:
  /// What each kernel of the call computes.
  std::vector<std::string> kernels() {
    planned = passes::runAll(std::move(graph));
    plan = kernel::makePlan(planned);
    std::vector<std::string> texts;
    for (const kernel::Kernel& kernel : plan.kernels) {
      if (!kernel.prepares) texts.push_back(describe(plan, kernel));
    }
    return texts;
  }

  Graph planned;
  kernel::Plan plan;
};

TEST_F(PlanTest, BiasResidualAndActivationJoinTheMatmulAcrossAReshape) {
  const Value x = input({symbol(2), symbol(7), 32});
  const Value rows = builder.reshape(x, {x->size(0) * x->size(1), 32});
  const Value y = builder.reshape(builder.matmul(rows, weight({32, 32})), x->sizes());
  output(relu(apply(ScalarOp::Add, apply(ScalarOp::Add, y, weight({32})), x)));
  EXPECT_THAT(kernels(), ElementsAre("matmul+add+max f32[s0*s1, 32] from [s0*s1, 32]"));
}

TEST_F(PlanTest, AttentionReadsAndWritesHeadsThroughStrides) {
  const Value x = input({10, 64});
  const Value heads = builder.permute(builder.reshape(x, {10, 4, 16}), {1, 0, 2});
  const Value mixed = builder.add(prim::Attention{0.25, false}, {heads, heads, heads}, heads->type);
  output(builder.matmul(builder.reshape(builder.permute(mixed, {1, 0, 2}), {10, 64}),
                        weight({64, 8})));
  EXPECT_THAT(kernels(), ElementsAre("attention f32[4, 10, 16] from [4, 10, 16]",
                                     "matmul f32[10, 8] from [10, 64]"));
}

TEST_F(PlanTest, ASoftmaxIsOneKernelWithoutTemporaries) {
  output(softmax(input({symbol(100), 300}), 1));
  EXPECT_THAT(kernels(), ElementsAre("reduce+sub+exp+div f32[s0, 300]"));
  EXPECT_EQ(buffersUsed(plan, plan.kernels.front()).size(), 2);
}

TEST_F(PlanTest, AnUpdateIsComputedInItsInput) {
  const Value x = input({100, 300});
  graph.updates.push_back({0, apply(ScalarOp::Add, x, input({300}))});
  EXPECT_THAT(kernels(), ElementsAre("add f32[100, 300]"));
}

TEST_F(PlanTest, AnUpdateThatReadsOtherElementsOfItsInputIsCopied) {
  const Value x = input({30, 30});
  graph.updates.push_back({0, apply(ScalarOp::Add, x, builder.permute(x, {1, 0}))});
  EXPECT_THAT(kernels(), ElementsAre("add f32[30, 30]", "copy f32[30, 30]"));
}

TEST_F(PlanTest, WorkOnWeightsAloneIsDoneAhead) {
  const Value scale = builder.map(ScalarOp::Sqrt, {builder.broadcast(weight({8}), {50, 8})});
  output(apply(ScalarOp::Mul, input({50, 8}), scale));
  EXPECT_THAT(kernels(), ElementsAre("mul f32[50, 8]"));
  const auto prepared =
      std::ranges::find(plan.buffers, kernel::Buffer::Space::Prepared, &kernel::Buffer::space);
  ASSERT_NE(prepared, plan.buffers.end());
  EXPECT_EQ(prepared->elements, 8);
}

TEST_F(PlanTest, UpdatingOneRowOfAnInputCostsOneRow) {
  const Value cache = input({1000, 64});
  graph.updates.push_back({0, builder.insert(cache, input({64}), {7, Expr::variable(0, 64)})});
  EXPECT_THAT(kernels(), ElementsAre("copy f32[64]"));
}

TEST_F(PlanTest, ABaseThatIsReadLaterIsNotOverwritten) {
  const Value cache = input({1000, 64});
  graph.updates.push_back({0, builder.insert(cache, input({64}), {7, Expr::variable(0, 64)})});
  output(relu(cache));
  EXPECT_THAT(kernels(), ElementsAre("copy f32[1000, 64]", "copy f32[64]", "max f32[1000, 64]",
                                     "copy f32[1000, 64]"));
}

TEST_F(PlanTest, AChainOfLayersTakesTwoSlotsOfTheArena) {
  Value x = input({symbol(9), 32});
  for (int layer = 0; layer < 8; ++layer) x = relu(builder.matmul(x, weight({32, 32})));
  output(x);
  ASSERT_EQ(kernels().size(), 8);
  EXPECT_EQ(planArena(plan, false).slots.size(), 2);
}

}  // namespace
}  // namespace ferrule::test

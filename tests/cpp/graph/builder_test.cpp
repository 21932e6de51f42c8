#include "graph/builder.h"

#include <gtest/gtest.h>

#include "support/error.h"

namespace ferrule {
namespace {

class GraphBuilderTest : public testing::Test {
 protected:
  Value input(const Shape& sizes, DType dtype = DType::F32) {
    graph.inputs.push_back({"x", {dtype, sizes}, denseStrides(sizes)});
    return builder.input(static_cast<int>(graph.inputs.size()) - 1);
  }

  Graph graph;
  GraphBuilder builder{graph};
};

TEST_F(GraphBuilderTest, ViewsThatUndoEachOtherVanish) {
  const Value x = input({Expr::symbol(0, 2, 64, 8), 6, 4});
  const Value heads = builder.permute(builder.reshape(x, {x->size(0), 2, 12}), {1, 0, 2});
  EXPECT_EQ(builder.reshape(builder.permute(heads, {1, 0, 2}), x->sizes()), x);
}

TEST_F(GraphBuilderTest, IdenticalNodesAreOne) {
  const Value x = input({3});
  EXPECT_EQ(builder.map(ScalarOp::Exp, {x}), builder.map(ScalarOp::Exp, {x}));
  EXPECT_NE(builder.constant(0.0, DType::F32, {3}), builder.constant(-0.0, DType::F32, {3}));
}

TEST_F(GraphBuilderTest, ACastThroughAHalfTypeStays) {
  const Value half = builder.constant(0.1, DType::F16, {});
  EXPECT_TRUE(builder.cast(half, DType::F32)->is<prim::Map>());
}

TEST_F(GraphBuilderTest, SumsOverNothingAreZero) {
  const Value zeros = builder.constant(0, DType::F32, {2, 5});
  EXPECT_EQ(builder.matmul(input({2, 0}), input({0, 5})), zeros);
  EXPECT_EQ(builder.reduce(ScalarOp::Add, input({2, 0, 5}), {1}), zeros);
}

TEST_F(GraphBuilderTest, IllTypedNodesAreRejected) {
  EXPECT_THROW(builder.map(ScalarOp::Add, {input({3}), input({4})}), InternalError);
  EXPECT_THROW(builder.map(ScalarOp::Exp, {input({3}, DType::I64)}), InternalError);
  EXPECT_THROW(builder.matmul(input({2, 3}), input({4, 5})), InternalError);
  EXPECT_THROW(builder.view(input({3}), {3}, {Expr::variable(1, 3)}), InternalError);
}

}  // namespace
}  // namespace ferrule

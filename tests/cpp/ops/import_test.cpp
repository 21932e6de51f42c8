#include "ops/import.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "support/error.h"

namespace ferrule {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kPrelude = R"(ferrule-graph 1
symbol n "x.shape[0]" 2 inf 8
input %x "x" : f32[n, 4] strides [4, 1]
input %i "i" : i64[3] strides [1]
input %h "h" : bf16[4] strides [1]
)";

Graph imported(const std::string& lines) {
  Graph graph = importGraph(kPrelude + lines);
  verify(graph);
  return graph;
}

std::string refusalOf(const std::string& lines) {
  try {
    imported(lines);
  } catch (const Unsupported& refusal) {
    return refusal.what();
  }
  return "accepted";
}

template <typename P>
std::vector<P> primitives(const Graph& graph) {
  std::vector<P> found;
  for (const auto& node : graph.nodes) {
    if (const P* primitive = node->as<P>()) found.push_back(*primitive);
  }
  return found;
}

TEST(Import, ListsOperatorsByFullName) {
  EXPECT_THAT(supportedOperators(),
              AllOf(Contains("aten.relu.default"), Contains("aten.add.Tensor"),
                    Contains("prims.add.default")));
}

TEST(Import, AChangedSchemaRefusesOnlyTheCallsThatItBearsOn) {
  const std::string known = "aten::flip(Tensor self, int[] dims) -> Tensor";
  const auto flip = [&](const std::string& installed, const std::string& arguments) {
    return refusalOf(concat("schema aten.flip.default \"", known, "\" \"", installed, "\"\n",
                            "%y : f32[n, 4] = aten.flip.default(self=%x, ", arguments, ")\n",
                            "%z : f32[n, 4] = aten.relu.default(self=%y)\n"));
  };
  const std::string wider = "aten::flip(Tensor self, SymInt[]? dims, bool lazy=False) -> Tensor";
  EXPECT_EQ(flip(wider, "dims=[1]"), "accepted");
  EXPECT_THAT(flip(wider, "dims=none"), HasSubstr("dims was made optional"));
  EXPECT_THAT(flip(wider, "dims=[1], lazy=true"), HasSubstr("lazy was added"));

  const std::string renamed = "aten::flip(Tensor self, int[] axes) -> Tensor";
  EXPECT_EQ(flip(renamed, "axes=[1]"),
            concat("aten.flip.default\t\ttorch has changed its schema: argument dims was renamed ",
                   "to axes\twas: ", known, "\tnow: ", renamed));
  EXPECT_THAT(flip("aten::flip(", "dims=[1]"), HasSubstr("cannot read"));
}

TEST(Import, ALinearLayerIsOneMatmulOfRank2) {
  const Graph graph = imported(R"(weight %w "w" : f32[3, 2] strides [2, 1]
%v : f32[n, 2, 2] = aten.view.default(self=%x, size=[n, 2, -1])
%y : f32[n, 2, 3] = aten.linear.default(input=%v, weight=%w, bias?=none) @ "model.py:7"
output %y strides [6, 3, 1])");
  const Value product = graph.outputs.at(0).value->operands.at(0);
  EXPECT_TRUE(product->is<prim::Matmul>());
  EXPECT_EQ(product->sizes(), (Shape{2 * graph.symbols[0].value, 3}));
  EXPECT_EQ(product->source, "model.py:7");
}

TEST(Import, HalfTypesAreComputedInF32AndRoundedOnce) {
  const Graph graph =
      imported("%y : bf16[4] = aten.sigmoid.default(self=%h)\noutput %y strides [1]");
  const auto isHalfValued = [](const auto& node) { return node->dtype() == DType::BF16; };
  EXPECT_EQ(std::ranges::count_if(graph.nodes, isHalfValued), 2);
  EXPECT_EQ(graph.outputs.at(0).value->dtype(), DType::BF16);
}

TEST(Import, CollectsEveryRefusalOnce) {
  EXPECT_EQ(refusalOf(R"(%a : f32[n, 4] = aten.mystery.default(self=%x) @ "a.py:1"
%b : f32[n, 4] = aten.relu.default(self=%a) @ "a.py:2"
%c : f32[n, 4] = aten.mystery.default(self=%b) @ "a.py:1"
%d : f32[n, 4] = aten.relu.default(self=%c, leak=0.5) @ "a\n.py:3")"),
            "aten.mystery.default\ta.py:1\tno lowering\n"
            "aten.relu.default\ta .py:3\targument leak is supported only at its default");
}

TEST(Import, AcceptsAnUnreadArgumentOnlyAtItsDefault) {
  EXPECT_EQ(refusalOf("%y : f32[n, 4] = aten.relu.default(self=%x, leak?=0.0)"), "accepted");
  EXPECT_THAT(refusalOf("%y : f32[n, 4] = aten.relu.default(self=%x, leak=0.5)"),
              HasSubstr("argument leak is supported only at its default"));
}

TEST(Import, RefusesUnknownDTypesDevicesAndLayouts) {
  const std::string input = "input %z \"z\" : complex32[2] strides [1]\n";
  EXPECT_EQ(refusalOf(input), "input\tz\tcomplex32 input is not supported");
  EXPECT_EQ(refusalOf(input + "%y : f32[2] = aten.abs.default(self=%z)"),
            "aten.abs.default\t\tcomplex32 input is not supported");
  EXPECT_THAT(refusalOf("%y : uint16[0] = aten.zeros.default(size=[0])"), HasSubstr("uint16"));
  EXPECT_THAT(refusalOf(R"(%y : f32[2] = aten.zeros.default(size=[2], device="cuda:0"))"),
              HasSubstr("device cuda:0"));
  EXPECT_THAT(refusalOf(R"(%y : f32[0] = aten.zeros.default(size=[0], layout="sparse_coo"))"),
              HasSubstr("layout sparse_coo"));
}

TEST(Import, RefusesSizesThatDependOnData) {
  EXPECT_THAT(refusalOf(R"(%m : bool[3] = aten.gt.Scalar(self=%i, other=0)
%y : i64[2] = aten.index.Tensor(self=%i, indices=[%m]))"),
              HasSubstr("depend on data"));
}

TEST(Import, RunTimeFailuresNameTheOperatorAndTheLine) {
  const auto checks = primitives<prim::Check>(imported(
      R"(%y : f32[3, 4] = aten.index_select.default(self=%x, dim=0, index=%i) @ "m.py:1"
%z : i64[3] = aten.remainder.Tensor(self=%i, other=%i) @ "m.py:2"
)"));
  EXPECT_EQ(checks.at(0).message, "index out of range in aten.index_select.default at m.py:1");
  EXPECT_EQ(checks.at(1).message, "integer division by zero in aten.remainder.Tensor at m.py:2");
}

TEST(Import, ABoundThatCannotBeProvedBecomesAGuard) {
  const std::string select = "%y : f32[4] = aten.select.int(self=%x, dim=0, index=";
  EXPECT_TRUE(imported(select + "-2)").guards.empty());
  const Graph graph = imported(select + "5)");
  EXPECT_EQ(graph.guards.at(0).condition, graph.symbols[0].value - 6);
}

TEST(Import, RejectsCallsThatEagerWould) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%y : i64[n, 4] = aten.clone.default(self=%x)", "declared as i64"},
      {"%y : f32[n] = aten.relu.default(self=%x)", "declared as f32"},
      {"%y : f32[n, 4] = aten.relu.default()", "argument self is missing"},
      {"%y : f32[n, 4] = aten.add.Tensor(self=%x, other=%i)", "cannot broadcast"},
      {"%y : i64[4] = aten.view.default(self=%i, size=[4])", "cannot reshape"},
      {"%y : i64[] = aten.select.int(self=%i, dim=0, index=3)", "index out of range"},
      {"%y : i64[] = aten.select.int(self=%i, dim=1, index=0)", "dimension 1 is out of range"},
      {"%y : i64[3] = aten.slice.Tensor(self=%i, dim=0, start=1, step=1)", "index out of range"},
      {"= aten.relu.default(self=%x)", "result 0 is missing"},
  };
  for (const auto& [line, problem] : cases) {
    const std::string text = line;
    EXPECT_THAT([&] { imported(text); },
                ThrowsMessage<InvalidInput>(AllOf(HasSubstr("line 6: "), HasSubstr(problem))));
  }
}

// Every operator gets arguments of random kinds under every name that some lowering reads.
TEST(Import, NonsenseIsRejectedWithoutACrash) {
  const std::vector<std::string> types = {"f32[n, 4]", "i64[3]", "f32[]", "bool[2]",
                                          "f32[1, 2, 2, 2]"};
  const std::vector<std::string> tensors = {"%x", "%i", "%h", "%s", "%c", "%e"};
  const std::vector<std::string> others = {"0", "1", "-1", "2", "n", "[]", "[1]", "[0, 1]", "none"};
  const std::string inputs = R"(input %s "s" : f32[] strides []
input %c "c" : f32[1, 2, 2, 2] strides [8, 4, 2, 1]
input %e "e" : f32[0, 4] strides [4, 1]
)";
  std::mt19937 random(1);
  const auto pick = [&](const std::vector<std::string>& from) {
    return from[random() % from.size()];
  };
  int accepted = 0;
  for (const std::string& op : supportedOperators()) {
    for (int attempt = 0; attempt < 12; ++attempt) {
      std::vector<std::string> arguments;
      for (const char* name :
           {"self", "other", "input", "weight", "bias", "src", "index", "indices", "tensors",
            "mat2", "query", "key", "value", "values", "grad_output"}) {
        arguments.push_back(concat(name, "?=", pick(tensors)));
      }
      for (const char* name :
           {"dim", "dims", "step", "start", "stride", "padding", "pad", "dilation", "groups",
            "kernel_size", "eps", "dropout_p", "is_causal", "offset"}) {
        arguments.push_back(concat(name, "?=", pick(others)));
      }
      try {
        imported(concat(inputs, "%y : ", pick(types), " = ", op, "(", join(arguments), ")"));
        ++accepted;
      } catch (const InvalidInput& error) {
        EXPECT_THAT(error.what(), HasSubstr("line 9: ")) << op;
      } catch (const Unsupported& refusal) {
        EXPECT_THAT(refusal.what(), HasSubstr(op));
      }
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace ferrule

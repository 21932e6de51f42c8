#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "ops/import.h"
#include "support/error.h"

namespace ferrule {
namespace {

const std::string kPrelude = R"(ferrule-graph 1
symbol n "x.shape[0]" 2 inf 8
symbol m "y.shape[0]" 2 inf 8
measured u "the count" 0 inf 4
input %x "x" : f32[n] strides [1]
input %y "y" : f32[m] strides [1]
input %p "p" : bool[] strides []
)";
const std::string kBegin = "= ferrule.begin.default(condition=%p)\n";
const std::string kEnd = "= ferrule.end.default(repeat=%p)\n";
const std::string kMeasure = "= ferrule.measure.default(value=%p, size=u)\n";
const std::string kOnes = "%o : f32[u] = aten.ones.default(size=[u])\n";
const std::string kNegate = "%o : f32[n] = aten.neg.default(self=%x)\n";
const std::string kOutput = "output %o strides [1]\n";

template <typename P>
int64_t countOf(const Graph& graph) {
  return std::ranges::count_if(graph.nodes,
                               [](const auto& node) { return node->template is<P>(); });
}

TEST(Control, NothingIsUsedOutsideItsScope) {
  const std::vector<std::pair<std::string, std::string>> faults = {
      {kOnes + kMeasure + kOutput, "has not been measured"},
      {kBegin + kMeasure + kEnd + kOnes + kOutput, "has not been measured"},
      {"guard u \"text\"\n" + kMeasure, "has not been measured"},
      {kBegin + kNegate + kEnd + kOutput, "after the end of its region"},
      {kBegin, "has no end"},
      {kEnd, "has no beginning"},
  };
  for (const auto& fault : faults) {
    EXPECT_THAT([&] { importGraph(kPrelude + fault.first); },
                testing::ThrowsMessage<InvalidInput>(testing::HasSubstr(fault.second)));
  }
}

TEST(Control, ARegionsValuesAreNotReusedAfterIt) {
  const std::string inner = "%t : f32[n] = aten.neg.default(self=%x)\n";
  const Graph graph = importGraph(kPrelude + kBegin + inner + kEnd + kNegate + kOutput);
  EXPECT_EQ(graph.outputs.at(0).value, graph.nodes.back().get());
}

TEST(Control, AnAssumptionWaitsForItsSymbol) {
  const std::string assume = "= ferrule.assume.default(margin=u - 1, problem=\"none\")\n";
  const Graph graph = importGraph(kPrelude + assume + kMeasure + assume);
  EXPECT_EQ(countOf<prim::Assert>(graph), 1);
  EXPECT_TRUE(graph.nodes.back()->is<prim::Assert>());
  EXPECT_TRUE(graph.guards.empty());
}

TEST(Control, ASecondMeasurementMustAgreeWithTheFirst) {
  const Graph graph = importGraph(kPrelude + kMeasure + kMeasure);
  EXPECT_EQ(countOf<prim::Measure>(graph), 1);
  EXPECT_EQ(countOf<prim::Assert>(graph), 1);
}

TEST(Control, SizesThatAreTakenToBeEqualAreGuarded) {
  const Graph graph = importGraph(
      kPrelude + "%o : f32[n] = aten.add.Tensor(self=%x, other=%y, alpha?=1)\n" + kOutput);
  ASSERT_EQ(graph.guards.size(), 1);
  const auto margin = [&](int64_t n, int64_t m) {
    return graph.guards[0].condition.evaluate([&](const Atom& x) { return x.id == 0 ? n : m; });
  };
  EXPECT_GE(margin(5, 5), 0);
  EXPECT_LT(margin(5, 4), 0);
}

}  // namespace
}  // namespace ferrule

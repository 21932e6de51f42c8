// Each test shows a graph after one pass. tests/cpp/compiler checks that values do not change.
#include "passes/passes.h"

#include <gtest/gtest.h>

#include "ops/import.h"
#include "support/text.h"

namespace ferrule::passes {
namespace {

std::string after(Graph (*pass)(const Graph&), std::string_view text) {
  return concat('\n', removeDeadNodes(pass(importGraph(concat("ferrule-graph 1", text)))));
}

TEST(NarrowBroadcasts, ComputesARepeatedValueOnce) {
  EXPECT_EQ(after(narrowBroadcasts, R"(
input %x "x" : f32[3] strides [1]
%e : f32[5, 3] = aten.expand.default(self=%x, size=[5, 3], implicit?=false)
%y : f32[5, 3] = aten.exp.default(self=%e)
output %y strides [3, 1]
)"),
            R"(
%0 : f32[3] = input 0
%1 : f32[1, 3] = view [i1] %0
%2 : f32[1, 3] = exp %1
%3 : f32[5, 3] = view [0, i1] %2
output %3 strides [3, 1]
)");
}

TEST(SplitReductions, FoldsALongOuterAxisInPiecesAndLeavesRowsAlone) {
  const std::string text = after(splitReductions, R"(
input %x "x" : f32[320, 512] strides [512, 1]
%c : f32[512] = aten.sum.dim_IntList(self=%x, dim=[0], keepdim?=false, dtype?=none)
%r : f32[320] = aten.sum.dim_IntList(self=%x, dim=[1], keepdim?=false, dtype?=none)
output %c strides [1]
output %r strides [1]
)");
  EXPECT_NE(text.find("%2 : f32[512, 10] = reduce add 1 %1\n%3 : f32[512] = reduce add 1 %2\n"
                      "%4 : f32[320] = reduce add 1 %0\n"),
            std::string::npos)
      << text;
}

TEST(SimplifyConvolutions, APointwiseOneIsAMatmul) {
  EXPECT_EQ(after(simplifyConvolutions, R"(
input %x "x" : f32[1, 4, 9] strides [36, 9, 1]
weight %w "w" : f32[6, 4, 1] strides [4, 1, 1]
%y : f32[1, 6, 5] = aten.conv1d.default(input=%x, weight=%w, bias?=none, stride=[2], padding?=[0], dilation?=[1], groups?=1)
output %y strides [30, 5, 1]
)"),
            R"(
%0 : f32[1, 4, 9] = input 0
%1 : f32[6, 4, 1] = input 1
%2 : f32[5, 4] = view [0, i1, 2*i0] %0
%3 : f32[4, 6] = view [i1, i0, 0] %1
%4 : f32[5, 6] = matmul %2 %3
%5 : f32[1, 6, 5] = view [i2, i1] %4
output %5 strides [30, 5, 1]
)");
}

TEST(PackOperands, PacksAWeightAndRepeatsItsLastColumn) {
  EXPECT_EQ(after(packOperands, R"(
input %x "x" : f32[2, 4] strides [4, 1]
weight %w "w" : f32[4, 20] strides [20, 1]
%y : f32[2, 20] = aten.mm.default(self=%x, mat2=%w)
output %y strides [20, 1]
)"),
            R"(
%0 : f32[2, 4] = input 0
%1 : f32[4, 20] = input 1
%2 : f32[2, 4] = copy rows %0
%3 : f32[2, 4, 16] = view [i1, min(16*i0 + i2, 19)] %1
%4 : f32[2, 4, 16] = copy %3
%5 : f32[2, 20] = matmul packed %2 %4
output %5 strides [20, 1]
)");
}

TEST(PackOperands, LeavesALiveOperandToTheKernel) {
  EXPECT_EQ(after(packOperands, R"(
input %x "x" : f32[2, 4] strides [4, 1]
input %w "w" : f32[4, 20] strides [20, 1]
%y : f32[2, 20] = aten.mm.default(self=%x, mat2=%w)
output %y strides [20, 1]
)"),
            R"(
%0 : f32[2, 4] = input 0
%1 : f32[4, 20] = input 1
%2 : f32[2, 4] = copy rows or columns %0
%3 : f32[2, 20] = matmul %2 %1
output %3 strides [20, 1]
)");
}

TEST(SeparateUpdates, ASwapGoesThroughCopies) {
  EXPECT_EQ(after(separateUpdates, R"(
input %a "a" : f32[2] strides [1]
input %b "b" : f32[2] strides [1]
update %a = %b
update %b = %a
)"),
            R"(
%0 : f32[2] = input 0
%1 : f32[2] = input 1
%2 : f32[2] = copy %1
%3 : f32[2] = copy %0
update 0 = %2
update 1 = %3
)");
}

}  // namespace
}  // namespace ferrule::passes

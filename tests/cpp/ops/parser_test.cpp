#include "ops/parser.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "support/error.h"

namespace ferrule::ops {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kPrelude = R"(ferrule-graph 1
symbol n "x.shape[0]" 2 inf 8
input %x "x" : f32[n, 4] strides [4, 1]
)";

Literal literal(const std::string& text) {
  return parseGraph(kPrelude + "= op(a=" + text + ")").calls.at(0).arguments.at(0).value;
}

/// The value of a size where `n` is 8.
int64_t valueOf(const std::string& text) { return std::get<Expr>(literal(text).value).hint(); }

std::string repeated(const std::string& text, int count) {
  return join(std::vector<std::string>(count, text), "");
}

TEST(Parser, ReadsEveryKindOfStatement) {
  const ParsedGraph graph = parseGraph(kPrelude + R"(guard 511 - n "n < 512"
weight %w "linear.weight" : f32[3, 4] strides [4, 1]

%m : f32[n], _ : i64[n], none = aten.max.dim(self=%x, keepdim?=false) @ "model.py:13"
update %x = %x
output %m strides [1]
)");
  EXPECT_EQ(graph.symbols.at(0).name, "x.shape[0]");
  EXPECT_EQ(graph.guards.at(0).condition, 511 - graph.symbols[0].value);
  EXPECT_TRUE(graph.inputs.at(1).weight);
  const ParsedGraph::Call& call = graph.calls.at(0);
  EXPECT_EQ(call.line, 7);
  EXPECT_EQ(call.op, "aten.max.dim");
  EXPECT_EQ(call.source, "model.py:13");
  EXPECT_TRUE(graph[call.results.at(0).value()].used);
  EXPECT_FALSE(graph[call.results.at(1).value()].used);
  EXPECT_FALSE(call.results.at(2));
  EXPECT_FALSE(call.arguments.at(0).isDefault);
  EXPECT_TRUE(call.arguments.at(1).isDefault);
  EXPECT_EQ(graph.updates.at(0).input, 0);
  EXPECT_EQ(graph.outputs.at(0).tensor.position, call.results[0].value().position);
}

TEST(Parser, SizesMeanWhatTheyDoInPython) {
  EXPECT_EQ(valueOf("2*n + 1"), 17);
  EXPECT_EQ(valueOf("n-1-2"), 5);
  EXPECT_EQ(valueOf("-n // 3"), -3);
  EXPECT_EQ(valueOf("-7 % n"), 1);
  EXPECT_EQ(valueOf("n // 3 * 3"), 6);
  EXPECT_EQ(valueOf("min(n, 5) * max(1, (n - 6))"), 10);
  EXPECT_EQ(valueOf("-9223372036854775808"), std::numeric_limits<int64_t>::min());
}

TEST(Parser, ReadsLiterals) {
  const auto number = [](const char* text) { return std::get<double>(literal(text).value); };
  EXPECT_EQ(number("1e-05"), 1e-5);
  EXPECT_EQ(number("5e-324"), std::numeric_limits<double>::denorm_min());
  EXPECT_EQ(number("-3.5e+38"), -3.5e38);
  EXPECT_EQ(number("-inf"), -HUGE_VAL);
  EXPECT_TRUE(std::signbit(number("-0.0")));
  EXPECT_TRUE(std::isnan(number("nan")));
  EXPECT_EQ(std::get<std::string>(literal(R"("a\"b\\c\nd")").value), "a\"b\\c\nd");
  const auto list = std::get<Literal::List>(literal("[none, %x, true]").value);
  EXPECT_TRUE(list.at(0).as<std::monostate>() && list.at(1).as<TensorId>() &&
              list.at(2).as<bool>());
}

TEST(Parser, ReadsLayoutsAsTheyArePrinted) {
  for (const std::string layout : {"{dense 1 / 4, compressed 0 / 2, dense 0, dense 1}",
                                   "{compressed 0, singleton 1} unordered"}) {
    const ParsedGraph graph =
        parseGraph(concat(kPrelude, "%y : f32[2, 8] ", layout, " entries 3 = op()"));
    EXPECT_EQ(concat(graph.tensors.back().layout), layout);
    EXPECT_EQ(graph.tensors.back().entries, 3);
  }
}

TEST(Parser, NamesTheLineAndTheProblem) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"%y : f32[] = op(a=%y)", "%y is not defined"},
      {"%x : f32[] = op()", "%x is defined twice"},
      {"%y : f32[m] = op()", "symbol m is not defined"},
      {"%y : f32[-1] = op()", "negative"},
      {"%y : f32[n // 0] = op()", "divisor must be positive"},
      {"= op(a=1, a=2)", "given twice"},
      {"= op(a=\"open)", "closing quote"},
      {"= op(a=\"\\q\")", "after a backslash"},
      {"= op(a=99999999999999999999)", "fits in 64 bits"},
      {"= op(a=9223372036854775807 * 2)", "too large"},
      {"%y : f32[2, 2] {dense 0, compressed 2} entries 1 = op()", "out of range"},
      {"%y : f32[2] {compressed 0 / 0} entries 1 = op()", "out of range"},
      {"%y : f32[2] {} entries 1 = op()", "needs a level"},
      {"input %y \"y\" : f32[2] {compressed 0} entries n strides [1]", "as its arrays"},
      {"= op() extra", "the end of the line"},
      {"symbol m \"m\" -1 4 2", "0 <= MIN"},
      {"symbol m \"m\" 1 4 2", "no call can set it"},
      {"weight %w \"w\" : f32[n] strides [1]", "must be fixed"},
      {"input %y \"y\" : f32[2] strides []", "0 strides for 1 axes"},
      {"%y : f32[" + repeated("1, ", kMaxRank) + "1] = op()", "at most 16 axes"},
      {"= op(a=" + repeated("[", 100000), "nesting"},
      {"= op(a=" + repeated("(", 100000), "nesting"},
      {"= op(a=" + repeated("-", 100000), "nesting"},
      {"= op(a=n" + repeated(" * (n + 1) % (n + 7)", 1000) + ")", "a size"},
  };
  for (const auto& [line, problem] : cases) {
    const std::string text = kPrelude + line;
    EXPECT_THAT([&] { parseGraph(text); },
                ThrowsMessage<InvalidInput>(AllOf(HasSubstr("line 4: "), HasSubstr(problem))));
  }
}

TEST(Parser, ChecksUpdatesAndOutputs) {
  const auto rejects = [](const std::string& lines, const std::string& problem) {
    EXPECT_THAT([&] { parseGraph(kPrelude + "%y : f32[2, 3] = op()\n" + lines); },
                ThrowsMessage<InvalidInput>(HasSubstr(problem)));
  };
  rejects("update %y = %y", "only an input");
  rejects("update %x = %x\nupdate %x = %x", "only once");
  rejects("update %x = %y", "dtype and sizes");
  rejects("output %y strides [4, 1]", "dense");
}

TEST(Parser, RejectsOtherVersionsAndOversizedText) {
  EXPECT_THAT([] { parseGraph(""); }, ThrowsMessage<InvalidInput>(HasSubstr("empty")));
  EXPECT_THAT([] { parseGraph("ferrule-graph 2"); },
              ThrowsMessage<InvalidInput>(HasSubstr("version 2")));
  EXPECT_THAT([] { parseGraph(std::string(kMaxTextBytes + 1, ' ')); },
              ThrowsMessage<InvalidInput>(HasSubstr("the limit is")));
}

}  // namespace
}  // namespace ferrule::ops

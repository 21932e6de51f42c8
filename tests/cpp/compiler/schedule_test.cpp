// Seeded random shapes through each schedule, against the reference. The tiles of every instruction
// set run here, whatever the processor: LLVM splits or widens the vectors to fit it.
// `--gtest_random_seed=N` draws other shapes.
#include <ferrule/runtime.h>
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "compiler/compile.h"
#include "passes/passes.h"
#include "runner.h"
#include "sketch.h"
#include "support/text.h"

namespace ferrule::test {
namespace {

class Case : public Sketch {
 public:
  explicit Case(unsigned seed) : random_(seed) { dtype = seed % 4 == 3 ? DType::F64 : DType::F32; }

  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  bool coin() { return pick(0, 1) == 1; }
  int64_t oneOf(const std::vector<int64_t>& values) {
    return values[pick(0, std::ssize(values) - 1)];
  }
  Expr maybeSymbolic(int64_t value) {
    return value > 1 && pick(0, 2) == 0 ? symbol(value) : Expr(value);
  }

  std::vector<Elements> randomInputs() {
    std::vector<Elements> inputs;
    for (const Graph::Input& spec : graph.inputs) {
      for (double& value : inputs.emplace_back(product(spec.type.sizes).hint())) {
        value = std::normal_distribution<float>()(random_);
      }
    }
    return inputs;
  }

  std::string randomChoices(const Target& target) { return drawChoices(graph, target, random_); }

 private:
  std::mt19937 random_;
};

class ScheduleTest : public testing::TestWithParam<Isa> {
 protected:
  /// After `cases` with the default schedules come a few with knobs turned at random.
  static void check(int cases, const std::function<void(Case&)>& write) {
    for (int number = 0; number <= cases + cases / 4; ++number) {
      const unsigned run = 3 * GTEST_FLAG_GET(random_seed) + static_cast<unsigned>(GetParam());
      Case example(100 * run + number);
      write(example);
      SCOPED_TRACE(concat(example.graph));
      checkCase(example, number >= cases);
    }
  }

 private:
  static void checkCase(Case& example, bool tuned) {
    const std::vector<Elements> inputs = example.randomInputs();
    const std::vector<Elements> expected = interpret(example.graph, inputs);
    const std::vector<Graph::Input> specs = example.graph.inputs;
    Target target = Target::of(GetParam());
    target.isa = parseIsa(ferrule_instruction_set(0));
    const std::string choices = tuned ? example.randomChoices(target) : "";
    SCOPED_TRACE(choices);
    const runtime::Program program =
        compile(std::move(example.graph), {.cpu = {target}, .choices = choices});
    const std::vector<Elements> actual = run(program, specs, inputs, 1);
    EXPECT_TRUE(run(program, specs, inputs, 3) == actual) << "the bits depend on the threads";
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      expectClose(actual[i], expected[i], example.dtype == DType::F32 ? 1e-5 : 1e-12);
    }
  }

  static void expectClose(const Elements& actual, const Elements& expected, double tolerance) {
    double largest = 0;
    for (const double value : expected) largest = std::max(largest, std::abs(value));
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i)
      ASSERT_NEAR(actual[i], expected[i], tolerance * largest) << "element " << i;
  }
};

TEST_P(ScheduleTest, Matmul) {
  check(16, [](Case& c) {
    const bool frozen = c.coin();
    const auto size = [&](int64_t value) { return frozen ? Expr(value) : c.maybeSymbolic(value); };
    const Expr rows = c.maybeSymbolic(c.oneOf({1, 5, 7, 32, 61}));
    const Expr depth = size(c.oneOf({1, 3, 64, 77, 600}));
    const Expr columns = size(c.oneOf({1, 13, 24, 96, 301}));
    const Value right = c.coin() ? c.input({depth, columns}, frozen)
                                 : c.builder.permute(c.input({columns, depth}, frozen), {1, 0});
    const Value sums = c.builder.matmul(c.input({rows, depth}), right);
    const Value result = c.apply(ScalarOp::Add, sums, c.input({columns}));
    c.output(c.coin() ? result : c.builder.permute(result, {1, 0}));
  });
}

TEST_P(ScheduleTest, TallAndBatchedMatmul) {
  check(4, [](Case& c) {
    const Expr batch = c.maybeSymbolic(2);
    const Expr depth = c.oneOf({9, 530});
    const Value left = c.input({batch, c.maybeSymbolic(c.pick(580, 700)), depth});
    const Value right = c.coin() ? c.input({batch, depth, 5})
                                 : c.builder.broadcast(c.weight({depth, 5}), {batch, depth, 5});
    c.output(c.builder.matmul(left, right));
  });
}

TEST_P(ScheduleTest, MatmulOfATransposedLeftOperand) {
  check(6, [](Case& c) {
    const Expr rows = c.maybeSymbolic(c.oneOf({2, 7, 48, 61, 601}));
    const Expr depth = c.maybeSymbolic(c.oneOf({2, 16, 77, 401}));
    const Expr columns = c.maybeSymbolic(rows.hint() > 100 ? 3 : c.oneOf({1, 13, 401}));
    const Value left = c.builder.permute(c.input({depth, rows}), {1, 0});
    c.output(c.builder.matmul(left, c.input({depth, columns})));
  });
}

TEST_P(ScheduleTest, MatmulWithWindowsOnTheRight) {
  check(4, [](Case& c) {
    const int64_t channels = c.oneOf({3, 4, 24, 32});
    const Expr depth = c.maybeSymbolic(c.oneOf({1, 7, 530}));
    const Shape sizes = {depth, 3 * channels};
    const std::vector<Expr> at = axisVariables(sizes);
    const Value windows =
        c.builder.view(c.builder.slice(c.input({540, channels}), 0, 0, depth + 4), sizes,
                       {at[0] + floorDiv(at[1], channels) * 2, mod(at[1], channels)});
    c.output(c.builder.matmul(c.input({5, depth}), windows));
  });
}

void writeConvolution(Case& c, int64_t groups, int64_t channels, int64_t features) {
  prim::Convolution conv;
  Shape sizes = {c.maybeSymbolic(c.pick(1, 2))};
  Shape resultSizes = sizes;
  Shape weightSizes = {groups};
  for (int64_t axes = c.pick(1, 2); axes > 0; --axes) {
    conv.taps.push_back(c.oneOf({1, 2, 3, 3, 5}));
    conv.stride.push_back(c.pick(1, 2));
    conv.dilation.push_back(c.oneOf({1, 1, 2}));
    conv.padding.push_back(c.pick(0, 2));
    const int64_t reach = (conv.taps.back() - 1) * conv.dilation.back() + 1;
    sizes.push_back(c.maybeSymbolic(reach + c.pick(0, axes == 1 ? 30 : 3)));
    resultSizes.push_back(
        floorDiv(sizes.back() + 2 * conv.padding.back() - reach, conv.stride.back()) + 1);
    weightSizes.emplace_back(conv.taps.back());
  }
  sizes.emplace_back(groups * channels);
  resultSizes.emplace_back(groups * features);
  weightSizes.insert(weightSizes.end(), {channels, features});
  const std::vector<Value> operands = {c.input(sizes), c.input(weightSizes, c.coin())};
  const Value sums = c.builder.add(conv, operands, {c.dtype, resultSizes});
  c.output(c.relu(c.apply(ScalarOp::Add, sums, c.weight({groups * features}))));
}

TEST_P(ScheduleTest, Convolution) {
  check(16, [](Case& c) {
    const int64_t channels = c.oneOf({1, 3, 20, 90, 530});
    const int64_t features = channels > 20 ? 3 : c.oneOf({7, 16, 70});
    writeConvolution(c, c.oneOf({1, 1, 2}), channels, features);
  });
}

TEST_P(ScheduleTest, WinogradConvolution) {
  check(2, [](Case& c) {
    c.dtype = DType::F32;
    const int64_t features = c.oneOf({32, 37, 270});
    const int64_t channels = features > 100 ? 32 : c.oneOf({32, 45});
    const prim::Convolution conv{{3, 3}, {1, 1}, {c.pick(0, 2), c.pick(0, 2)}, {1, 1}};
    const Shape sizes = {c.maybeSymbolic(2), c.maybeSymbolic(c.pick(10, 11)),
                         c.maybeSymbolic(c.pick(10, 11)), channels};
    const Shape result = {sizes[0], sizes[1] + 2 * conv.padding[0] - 2,
                          sizes[2] + 2 * conv.padding[1] - 2, features};
    const std::vector<Value> operands = {c.input(sizes), c.weight({1, 3, 3, channels, features})};
    const Value sums = c.builder.add(conv, operands, {c.dtype, result});
    c.output(c.apply(ScalarOp::Add, sums, c.input(result)));
    const std::string offers = offerChoices(passes::removeDeadNodes(c.graph), {});
    EXPECT_NE(offers.find("winograd\t1 0"), std::string::npos);
  });
}

TEST_P(ScheduleTest, DepthwiseConvolution) {
  check(12, [](Case& c) { writeConvolution(c, c.oneOf({2, 16, 24, 45, 300}), 1, 1); });
}

TEST_P(ScheduleTest, Attention) {
  check(12, [](Case& c) {
    const Expr heads = c.maybeSymbolic(c.pick(1, 2));
    const Expr queries = c.maybeSymbolic(c.oneOf({1, 7, 40, 300}));
    const Expr keys = c.maybeSymbolic(c.oneOf({1, 16, 45, 270}));
    const Expr depth = c.oneOf({3, 16, 41});
    const Expr width = c.oneOf({1, 8, 21});
    std::vector<Value> operands = {c.input({heads, queries, depth}), c.input({heads, keys, depth}),
                                   c.input({heads, keys, width})};
    if (c.coin()) {
      const Value open = c.apply(ScalarOp::Less, c.input({queries, keys}), c.input({queries, 1}));
      operands.push_back(c.builder.broadcast(open, {heads, queries, keys}));
    }
    c.output(c.builder.add(prim::Attention{0.2, c.coin()}, operands,
                           {c.dtype, {heads, queries, width}}));
  });
}

TEST_P(ScheduleTest, AttentionWithABandOfKeys) {
  check(3, [](Case& c) {
    const Shape scores = {c.maybeSymbolic(c.oneOf({7, 90})), c.maybeSymbolic(c.oneOf({45, 300}))};
    const std::vector<Expr> at = axisVariables(scores);
    const Value distance = c.builder.index(max(at[1] - 3 * at[0], at[0] - at[1]), scores);
    const Value mask =
        c.apply(ScalarOp::Less, distance, c.builder.constant(c.pick(0, 40), DType::I64, {}));
    const std::vector<Value> operands = {c.input({scores[0], 9}), c.input({scores[1], 9}),
                                         c.input({scores[1], 5}), mask};
    c.output(c.builder.add(prim::Attention{0.2, c.coin()}, operands, {c.dtype, {scores[0], 5}}));
  });
}

TEST_P(ScheduleTest, AttentionOfOneQuery) {
  check(10, [](Case& c) {
    const Expr heads = c.maybeSymbolic(c.pick(1, 3));
    const Expr keys = c.maybeSymbolic(c.oneOf({1, 16, 45, 256, 530}));
    const Expr depth = c.oneOf({16, 64});
    const Expr width = c.oneOf({16, 48});
    std::vector<Value> operands = {c.input({heads, 1, depth}), c.input({heads, keys, depth}),
                                   c.input({heads, keys, width})};
    if (c.coin()) {
      operands.push_back(
          c.apply(ScalarOp::Less, c.input({heads, 1, keys}), c.input({heads, 1, 1})));
    }
    const bool causal = c.pick(0, 3) == 0;
    c.output(c.builder.add(prim::Attention{0.2, causal}, operands, {c.dtype, {heads, 1, width}}));
  });
}

TEST_P(ScheduleTest, AttentionToOneKey) {
  check(1, [](Case& c) {
    const std::vector<Value> operands = {c.input({5, 16}), c.input({1, 16}), c.input({1, 3})};
    c.output(c.builder.add(prim::Attention{0.2, false}, operands, {c.dtype, {5, 3}}));
  });
}

TEST_P(ScheduleTest, ShallowMatmul) {
  check(8, [](Case& c) {
    const Expr depth = c.oneOf({1, 6, 40});
    const Expr columns = c.oneOf({1, 7, 24, 35, 72, 300});
    const Value left = c.input({c.maybeSymbolic(c.pick(96, 110)), depth});
    const Value sums = c.builder.matmul(left, c.weight({depth, columns}));
    c.output(c.apply(ScalarOp::Add, sums, c.input(sums->sizes())));
  });
}

TEST_P(ScheduleTest, LoopsAndReductions) {
  check(16, [](Case& c) {
    const int64_t inner = c.oneOf({1, 3, 24, 77, 9001});
    const Shape sizes = {c.maybeSymbolic(c.pick(1, 3)),
                         c.maybeSymbolic(inner > 100 ? 2 : c.oneOf({2, 19, 300})),
                         c.maybeSymbolic(inner)};
    Value x = c.input(sizes);
    if (c.coin()) x = c.builder.permute(x, {2, 0, 1});
    c.output(c.softmax(x, static_cast<int>(c.pick(0, 2))));
    c.output(c.builder.reduce(ScalarOp::Add, c.relu(x), {0, 1, 2}));
  });
}

INSTANTIATE_TEST_SUITE_P(Tiles, ScheduleTest, testing::Values(Isa::Avx2, Isa::Avx512, Isa::Neon),
                         [](const auto& info) { return std::string(name(info.param)); });

TEST(Compile, EveryInstructionSetLinksAndRepeatsItsBytes) {
  const auto bytes = [](Isa isa, int threads) {
    Case c(0);
    writeConvolution(c, 1, 20, 7);
    writeConvolution(c, 24, 1, 1);
    const Value x = c.softmax(c.input({2, c.symbol(9), 20}), 2);
    c.output(c.builder.add(prim::Attention{0.2, true}, {x, x, x}, x->type));
    return serialize(compile(std::move(c.graph), {{Target::of(isa), threads}}));
  };
  for (const Isa isa : {Isa::Avx2, Isa::Avx512, Isa::Neon})
    EXPECT_TRUE(bytes(isa, 1) == bytes(isa, 2)) << name(isa);
}

}  // namespace
}  // namespace ferrule::test

// Narrow products in the tiles and operand layouts of every target, on whatever processor this is.
// Where it lacks their instructions, the code generator spells the dot products out.
#include <ferrule/runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "compiler/compile.h"
#include "runner.h"
#include "runtime/isa.h"
#include "sketch.h"

namespace ferrule::test {
namespace {

constexpr int64_t kDepth = 1100;
constexpr int64_t kColumns = 150;

/// Small integers, which BF16 holds exactly.
Elements integers(int64_t count, std::mt19937& random) {
  Elements values(count);
  for (double& value : values) value = std::uniform_int_distribution(-20, 20)(random);
  return values;
}

/// The error of a product, relative to its size.
double errorOf(const char* targetName, Precision precision, int64_t rows) {
  Sketch sketch;
  sketch.graph.precision = precision;
  const Value left = sketch.input({rows, kDepth});
  sketch.output(sketch.builder.matmul(left, sketch.weight({kDepth, kColumns})));
  std::mt19937 random(rows);
  const std::vector<Elements> inputs = {integers(rows * kDepth, random),
                                        integers(kDepth * kColumns, random)};
  const Elements expected = interpret(sketch.graph, inputs).front();
  const std::vector<Graph::Input> specs = sketch.graph.inputs;
  Target target = parseTarget(targetName);
  target.isa = parseIsa(ferrule_instruction_set(0));
  // AVX2 has no BF16 extension, so its code does without. Others are dropped if this CPU lacks
  // them.
  if (std::ranges::count(runtime::extensions(), name(target)) == 0 &&
      target.nativeExtension() != Extension::None) {
    target.extension = Extension::None;
  }
  const runtime::Program program = compile(std::move(sketch.graph), {{target}});
  const Elements actual = run(program, specs, inputs, 1).front();
  EXPECT_TRUE(run(program, specs, inputs, 3).front() == actual) << "the bits depend on the threads";
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error = std::hypot(error, actual.at(i) - expected[i]);
    size = std::hypot(size, expected[i]);
  }
  return error / size;
}

TEST(NarrowTest, BF16) {
  for (const char* target : {"avx2", "avx512", "avx512-bf16", "neon"}) {
    for (const int64_t rows : {1, 11})
      EXPECT_EQ(errorOf(target, Precision::BF16, rows), 0) << target;
  }
}

TEST(NarrowTest, Int8) {
  for (const char* target : {"avx2", "avx512", "avx512-vnni", "neon-dot"}) {
    for (const int64_t rows : {1, 11}) {
      const double error = errorOf(target, Precision::Int8, rows);
      EXPECT_GT(error, 0) << target;
      EXPECT_LT(error, 0.02) << target;
    }
  }
}

}  // namespace
}  // namespace ferrule::test

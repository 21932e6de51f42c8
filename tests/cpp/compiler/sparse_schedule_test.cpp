// Seeded random matrices through the schedules of Owners, SparseMatmul and SampledMatmul, with the
// tiles of every instruction set. The elements are small integers, so that results are exact.
#include <ferrule/runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <utility>

#include "compiler/compile.h"
#include "graph/malformed.h"
#include "kernel/plan/plan.h"
#include "passes/passes.h"
#include "runner.h"
#include "sketch.h"
#include "support/text.h"

namespace ferrule::test {
namespace {

using enum ScalarOp;
using Lengths = std::vector<int64_t>;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr int64_t kColumns = 23;

double folded(ScalarOp op, double a, double b) {
  if (op == Add || op == Mul) return op == Add ? a + b : a * b;
  if (std::isnan(a) || std::isnan(b)) return kNaN;
  return op == Min ? std::min(a, b) : std::max(a, b);
}

/// A graph whose first inputs are the positions and coordinates of a matrix, and its inputs and
/// results. No entry names column 0, where the dense operands hold NaN.
class Case : public Sketch {
 public:
  Case(Isa isa, const Lengths& lengths, DType indices, bool symbolic)
      : isa_(isa), symbolic_(symbolic), random_(GTEST_FLAG_GET(random_seed) + lengths.size()) {
    Elements starts = {0};
    for (const int64_t length : lengths) {
      owners.insert(owners.end(), length, static_cast<double>(starts.size() - 1));
      starts.push_back(static_cast<double>(owners.size()));
    }
    rows_ = size(std::ssize(lengths) + 1) - 1;
    entries_ = size(std::ssize(owners));
    columns_ = size(kColumns);
    dtype = indices;
    positions_ = input({rows_ + 1});
    inputs.push_back(starts);
    coordinates_ = drawn({entries_}, 1, kColumns - 1);
    dtype = DType::F32;
  }

  void addOwners() {
    output(builder.add(prim::Owners{"S"}, {positions_}, {DType::I64, {entries_}}));
    expected.push_back(owners);
  }

  /// With N = 0, a fold of the values alone. The dense operand is stored with its axes reversed if
  /// `turned`. Sums are followed by a bias and relu.
  void addMatmul(ScalarOp op, const std::array<int64_t, 4>& sizes, bool turned = false) {
    const auto [h, m, k, width] = sizes;
    const int64_t n = std::max<int64_t>(width, 1);
    const Shape shape = {size(h), size(m), size(k), size(n)};
    const int low = dtype == DType::Bool ? 0 : -2;
    const int high = dtype == DType::Bool ? 1 : 2;
    std::vector<Value> operands = {positions_,
                                   drawn({entries_, shape[0], shape[1], shape[2]}, low, high)};
    if (isFloat(dtype) && op != Add) inputs.back().at(5) = kNaN;
    const Elements values = inputs.back();
    Elements dense;
    if (width > 0) {
      operands.push_back(coordinates_);
      operands.push_back(denseOperand({columns_, shape[0], shape[2], shape[3]}, low, high, turned));
      dense = dense_;
    }
    Value result = builder.add(prim::SparseMatmul{op, "S"}, operands,
                               {dtype, {rows_, shape[0], shape[1], shape[3]}});
    const double start = std::get<double>(convert(identity(op, dtype), DType::F64));
    Elements& sums = expected.emplace_back(rows_.hint() * h * m * n, start);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t entry = i / (h * m * k);
      const int64_t head = i / (m * k) % h;
      const int64_t to = static_cast<int64_t>(owners[entry]) * h * m + i / k % (h * m);
      const int64_t from = (static_cast<int64_t>(inputs[1][entry]) * h + head) * k + i % k;
      for (int64_t j = 0; j < n; ++j) {
        double& sum = sums[to * n + j];
        sum = folded(op, sum, values[i] * (width > 0 ? dense[from * n + j] : 1));
      }
    }
    if (op == Add) {
      result = relu(apply(Add, result, drawn({shape[3]}, 0, 9)));
      for (size_t i = 0; i < sums.size(); ++i)
        sums[i] = std::max(sums[i] + inputs.back()[i % n], 0.0);
    }
    output(result);
  }

  /// Scaled by the values.
  void addSampled(const std::array<int64_t, 3>& sizes, bool turned = false) {
    const auto [m, n, k] = sizes;
    const Shape shape = {size(m), size(n), size(k)};
    const Value left = drawn({rows_, shape[0], shape[2]}, -2, 2);
    const Elements a = inputs.back();
    const Value right = denseOperand({columns_, shape[1], shape[2]}, -2, 2, turned);
    const Value sampled =
        builder.add(prim::SampledMatmul{"S"}, {positions_, coordinates_, left, right},
                    {dtype, {entries_, shape[0], shape[1]}});
    output(apply(Mul, sampled, drawn(sampled->sizes(), 1, 3)));
    Elements& results = expected.emplace_back(inputs.back());
    for (int64_t i = 0; i < std::ssize(results); ++i) {
      const auto x = a.begin() + (static_cast<int64_t>(owners[i / (m * n)]) * m + i / n % m) * k;
      const auto y =
          dense_.begin() + (static_cast<int64_t>(inputs[1][i / (m * n)]) * n + i % n) * k;
      results[i] *= std::inner_product(x, x + k, y, 0.0);
    }
  }

  void compileGraph() {
    specs_ = graph.inputs;
    Target target = Target::of(isa_);
    target.isa = parseIsa(ferrule_instruction_set(0));
    // The tiles of one instruction set also get knobs turned at random.
    std::mt19937 random(random_());
    const std::string choices = isa_ == Isa::Neon ? drawChoices(graph, target, random) : "";
    program = compile(std::move(graph), {.cpu = {target}, .choices = choices});
  }

  std::vector<Elements> results(int threads) const { return run(program, specs_, inputs, threads); }

  void check() {
    SCOPED_TRACE(concat(graph));
    compileGraph();
    const std::vector<Elements> actual = results(3);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(actual[i].size(), expected[i].size());
      const auto same = [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      };
      const auto [got, wanted] = std::ranges::mismatch(actual[i], expected[i], same);
      ASSERT_TRUE(got == actual[i].end()) << "element " << got - actual[i].begin() << " of result "
                                          << i << " is " << *got << ", not " << *wanted;
    }
  }

  Elements owners;
  std::vector<Elements> inputs;
  std::vector<Elements> expected;
  runtime::Program program;

 private:
  Expr size(int64_t value) {
    if (!symbolic_ || value == 1) return value;
    const int id = static_cast<int>(graph.symbols.size());
    graph.symbols.push_back({"size", Expr::symbol(id, 0, Expr::kUnbounded, value)});
    return graph.symbols.back().value;
  }

  Value drawn(const Shape& sizes, int low, int high) {
    for (double& value : inputs.emplace_back(product(sizes).hint())) {
      value = low + static_cast<int>(random_() % (high - low + 1));
    }
    return input(sizes);
  }

  Value denseOperand(const Shape& sizes, int low, int high, bool turned) {
    const Expr rest = product({sizes.begin() + 1, sizes.end()});
    Value operand = drawn(turned ? Shape{rest, sizes[0]} : sizes, low, high);
    Elements& stored = inputs.back();
    dense_ = stored;
    for (int64_t i = 0; i < std::ssize(stored); ++i) {
      if (i < rest.hint() && isFloat(dtype)) dense_[i] = kNaN;
      stored[turned ? i % rest.hint() * kColumns + i / rest.hint() : i] = dense_[i];
    }
    if (turned) operand = builder.permute(operand, {1, 0});
    return builder.reshape(operand, sizes);
  }

  Isa isa_;
  bool symbolic_;
  std::minstd_rand random_;
  Expr rows_;
  Expr entries_;
  Expr columns_;
  Value positions_;
  Value coordinates_;
  Elements dense_;  ///< the last dense operand, row-major
  std::vector<Graph::Input> specs_;
};

/// Empty and short rows, in more than one batch, and then these.
Lengths mixedRows(int count, int longest, const Lengths& more = {}) {
  std::minstd_rand random(GTEST_FLAG_GET(random_seed) + 1);
  Lengths lengths;
  for (int row = 0; row < count; ++row) lengths.push_back(row % 5 == 0 ? 0 : random() % longest);
  lengths.insert(lengths.begin() + count / 2, more.begin(), more.end());
  return lengths;
}

class SparseScheduleTest : public testing::TestWithParam<Isa> {};

TEST_P(SparseScheduleTest, ShortAndLongRows) {
  for (const bool symbolic : {false, true}) {
    Case c(GetParam(), mixedRows(150, 45, {2048, 4500, 512}), symbolic ? DType::I64 : DType::I32,
           symbolic);
    c.dtype = symbolic ? DType::F32 : DType::F64;
    c.addOwners();
    c.addMatmul(Add, {1, 1, 1, 1});
    c.addMatmul(Add, {1, 1, 1, 0});
    c.addMatmul(Add, {1, 1, 1, 3});
    c.addSampled({1, 1, 5});
    c.check();
  }
}

TEST_P(SparseScheduleTest, WidthsHeadsAndBlocks) {
  Case c(GetParam(), mixedRows(70, 5), DType::I64, false);
  for (const std::array<int64_t, 4>& sizes : std::vector<std::array<int64_t, 4>>{{1, 1, 1, 64},
                                                                                 {1, 1, 1, 141},
                                                                                 {4, 1, 1, 6},
                                                                                 {3, 1, 1, 0},
                                                                                 {2, 3, 1, 1},
                                                                                 {1, 8, 8, 20},
                                                                                 {2, 7, 3, 5},
                                                                                 {1, 4, 4, 1},
                                                                                 {3, 1, 19, 1}}) {
    c.addMatmul(Add, sizes, sizes[3] == 20);
  }
  for (const std::array<int64_t, 3>& sizes : std::vector<std::array<int64_t, 3>>{
           {1, 1, 1}, {1, 1, 64}, {1, 1, 403}, {4, 8, 19}, {3, 2, 32}}) {
    c.addSampled(sizes, sizes[2] == 19);
  }
  c.check();
}

TEST_P(SparseScheduleTest, SymbolicSizes) {
  Case c(GetParam(), mixedRows(9, 5), DType::I32, true);
  c.addMatmul(Add, {2, 3, 2, 75});
  c.addMatmul(Add, {1, 2, 21, 1});
  c.addMatmul(Max, {5, 1, 1, 0});
  c.addSampled({2, 3, 70});
  c.check();
}

TEST_P(SparseScheduleTest, OtherFoldsAndDtypes) {
  Case c(GetParam(), mixedRows(21, 40), DType::I32, false);
  for (const auto& [op, dtype] :
       {std::pair(Max, DType::F32), std::pair(Min, DType::F64), std::pair(Mul, DType::F64),
        std::pair(Add, DType::I64), std::pair(Min, DType::I8), std::pair(Max, DType::Bool)}) {
    c.dtype = dtype;
    c.addMatmul(op, {1, 1, 1, op == Mul ? 0 : 1});
    c.addMatmul(op, {1, 1, op == Min ? 3 : 1, op == Min ? 1 : 9});
  }
  c.check();
}

TEST_P(SparseScheduleTest, NeighbouringColumns) {
  Case c(GetParam(), Lengths(600, 8), GetParam() == Isa::Avx2 ? DType::I32 : DType::I64, false);
  Elements& columns = c.inputs[1];
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i] = i % 4 == 0 ? std::min<double>(columns[i], kColumns - 4) : columns[i - 1] + 1;
  }
  // One batch only begins like the others.
  for (size_t i = 701; i < 740; i += 5) columns[i] = 1;
  c.addMatmul(Add, {1, 1, 1, 1});
  c.check();
}

TEST(SparseSchedules, PrefetchesStopAtTheLastEntry) {
  Case c(Isa::Avx2, {2, 3}, DType::I32, false);
  c.inputs[1] = {1, 9, 4, 7, kColumns - 1};
  c.addMatmul(Add, {1, 1, 1, 4000});
  c.addSampled({1, 1, 4000});
  c.check();
}

TEST(SparseSchedules, EpiloguesFuseAndNothingIsCopied) {
  Case c(Isa::Avx2, {2, 3}, DType::I32, false);
  c.addMatmul(Add, {1, 1, 1, 1}, /*turned=*/true);
  c.addMatmul(Add, {1, 2, 2, 8});
  c.addSampled({1, 1, 8});
  const Graph graph = passes::runAll(std::move(c.graph));
  EXPECT_EQ(kernel::makePlan(graph).kernels.size(), 3);
}

TEST(SparseSchedules, NoRowsOrNoEntries) {
  for (const auto& [lengths, symbolic] :
       {std::pair(Lengths{}, false), std::pair(Lengths(3), false), std::pair(Lengths(3), true)}) {
    Case c(Isa::Avx2, lengths, DType::I64, symbolic);
    c.addOwners();
    c.addMatmul(Add, {1, 1, 1, 1});
    c.addMatmul(Add, {1, 2, 2, 9});
    c.addMatmul(Add, {1, 2, 0, 9});
    c.addSampled({1, 1, 9});
    c.check();
  }
}

TEST(SparseSchedules, NoDepth) {
  Case c(Isa::Avx2, {2, 0, 11}, DType::I64, false);
  c.addMatmul(Add, {1, 1, 0, 1});
  c.addSampled({1, 1, 0});
  c.addSampled({2, 2, 0});
  c.check();
}

TEST(SparseSchedules, BitsDoNotDependOnThreads) {
  Case c(Isa::Avx2, mixedRows(900, 50, {5000}), DType::I32, false);
  c.addMatmul(Add, {1, 1, 1, 1});
  c.addSampled({1, 1, 9});
  c.compileGraph();
  for (size_t i = 2; i < c.inputs.size(); ++i) {
    for (double& value : c.inputs[i]) value /= 7;
  }
  EXPECT_TRUE(c.results(1) == c.results(3));
}

TEST(SparseSchedules, LongSumsStayAccurate) {
  constexpr int64_t kLength = 100'000;
  Case c(Isa::Avx2, {kLength}, DType::I32, false);
  c.addMatmul(Add, {1, 1, 1, 0});
  c.addMatmul(Add, {2, 1, 1, 0});
  c.compileGraph();
  for (size_t i = 2; i < c.inputs.size(); ++i) std::ranges::fill(c.inputs[i], 0.1);
  // One running sum would be off by 1.4.
  for (const Elements& sums : c.results(1)) EXPECT_NEAR(sums[0], 0.1 * (kLength + 1), 0.1);
}

/// Each fault goes at the ends of its array, in a whole vector, and among the last few of a batch.
void expectRefusals(Case& c, size_t array, const Elements& faults, const std::string& message) {
  const size_t last = c.inputs[array].size() - 1;
  for (const size_t place : {size_t{0}, size_t{3}, size_t{64}, last / 2, last - 1, last}) {
    for (const double fault : faults) {
      const double sound = std::exchange(c.inputs[array][place], fault);
      if (sound == fault) continue;
      EXPECT_THAT([&] { c.results(2); },
                  testing::ThrowsMessage<std::exception>(testing::HasSubstr(message)))
          << fault << " at " << place;
      c.inputs[array][place] = sound;
    }
  }
}

TEST(SparseSchedules, MalformedArraysAreRefused) {
  const std::vector<std::function<void(Case&)>> kernels = {
      [](Case& c) { c.addOwners(); }, [](Case& c) { c.addMatmul(Add, {1, 1, 1, 1}); },
      [](Case& c) { c.addMatmul(Add, {1, 1, 1, 16}); }, [](Case& c) { c.addSampled({1, 1, 16}); }};
  for (size_t i = 0; i < kernels.size(); ++i) {
    const bool wide = i % 2 == 1;
    Case c(Isa::Avx2, Lengths(333, 21), wide ? DType::I64 : DType::I32, wide);
    kernels[i](c);
    c.compileGraph();
    const double huge = std::ldexp(1, wide ? 63 : 31);
    const double beyond = static_cast<double>(c.owners.size()) + 1;
    expectRefusals(c, 0, {-1, 1, beyond, huge - 1024, -huge}, badPositions("S"));
    if (i > 0) expectRefusals(c, 1, {-1, kColumns, huge / 2, -huge}, badCoordinate("S"));
  }
}

INSTANTIATE_TEST_SUITE_P(Tiles, SparseScheduleTest,
                         testing::Values(Isa::Avx2, Isa::Avx512, Isa::Neon),
                         [](const auto& info) { return std::string(name(info.param)); });

}  // namespace
}  // namespace ferrule::test

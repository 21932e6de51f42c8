// Products of matrices with compressed rows, against maps. The values are small integers, so every
// order of summation gives the same result.
#include "graph/sparse_product.h"

#include <ferrule/runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "compiler/compile.h"
#include "kernel/plan/plan.h"
#include "runner.h"
#include "sketch.h"
#include "support/text.h"

namespace ferrule::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

struct Matrix {
  int64_t columns = 0;
  Elements positions = {0};
  Elements coordinates = {};
  Elements values = {};

  void add(double column, double value) {
    coordinates.push_back(column);
    values.push_back(value);
  }
  void endRow() { positions.push_back(static_cast<double>(values.size())); }
  size_t begin(size_t row) const { return static_cast<size_t>(positions[row]); }
  std::vector<Elements> arrays() const { return {positions, coordinates, values}; }
};

/// The columns are in no order, and may repeat.
Matrix randomMatrix(int rows, int columns, int longestRow, unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return std::uniform_int_distribution(0, end - 1)(random); };
  Matrix matrix{columns};
  for (int row = 0; row < rows; ++row) {
    for (int left = below(longestRow + 1); left > 0; --left) {
      const int column = below(columns);
      matrix.add(column, below(7) - 3);
    }
    matrix.endRow();
  }
  return matrix;
}

Matrix expectedProduct(const Matrix& left, const Matrix& right) {
  Matrix product{right.columns};
  for (size_t row = 0; row + 1 < left.positions.size(); ++row) {
    std::map<double, double> sums;
    for (size_t i = left.begin(row); i < left.begin(row + 1); ++i) {
      const auto inner = static_cast<size_t>(left.coordinates[i]);
      for (size_t j = right.begin(inner); j < right.begin(inner + 1); ++j) {
        sums[right.coordinates[j]] += left.values[i] * right.values[j];
      }
    }
    for (const auto& [column, sum] : sums) product.add(column, sum);
    product.endRow();
  }
  return product;
}

struct Form {
  DType values = DType::F32;
  DType indices = DType::I32;
  Isa isa = Isa::Avx2;
  bool symbolic = true;
  bool weights = false;
};

/// One compiled product. If its sizes are symbolic, it takes operands of any sizes.
class Product {
 public:
  explicit Product(const Form& form, const Matrix& left = {}, const Matrix& right = {})
      : form_(form) {
    Graph graph = sketch(left, right);
    Target target = Target::of(form.isa);
    target.isa = parseIsa(ferrule_instruction_set(0));
    // The tiles of one instruction set also get knobs turned at random.
    std::mt19937 random(GTEST_FLAG_GET(random_seed));
    const std::string choices = form.isa == Isa::Neon ? drawChoices(graph, target, random) : "";
    program_ = compile(std::move(graph), {.cpu = {target}, .choices = choices});
  }

  std::vector<Elements> operator()(const Matrix& left, const Matrix& right, int threads = 3) const {
    std::vector<Elements> inputs = left.arrays();
    std::ranges::copy(right.arrays(), std::back_inserter(inputs));
    inputs.emplace_back(right.columns);
    return run(program_, sketch(left, right).inputs, inputs, threads);
  }

  Graph sketch(const Matrix& left, const Matrix& right) const {
    Sketch sketch;
    const auto size = [&](size_t value, int64_t least) -> Expr {
      const auto hint = static_cast<int64_t>(value);
      if (!form_.symbolic) return hint;
      const auto id = static_cast<int>(sketch.graph.symbols.size());
      sketch.graph.symbols.push_back({"size", Expr::symbol(id, least, Expr::kUnbounded, hint)});
      return sketch.graph.symbols.back().value;
    };
    const auto input = [&](DType dtype, const Expr& length) {
      sketch.dtype = dtype;
      return sketch.input({length}, form_.weights);
    };
    // The runner has no narrow types.
    const DType outside = byteSize(form_.values) < 4 ? DType::I32 : form_.values;
    const auto operand = [&](const Matrix& matrix, const std::string& name) -> CompressedRows {
      const Expr entries = size(matrix.values.size(), 0);
      return {input(form_.indices, size(matrix.positions.size(), 1)), input(form_.indices, entries),
              sketch.builder.cast(input(outside, entries), form_.values), name};
    };
    const CompressedRows a = operand(left, "left");
    const CompressedRows b = operand(right, "right");
    const Expr columns = input(DType::F32, size(right.columns, 0))->size(0);
    const CompressedRows product =
        multiplyRows(sketch.builder, a, b, columns, form_.indices,
                     [&](Value count) { return sketch.builder.measure(count, 100); });
    sketch.output(product.positions);
    sketch.output(product.coordinates);
    sketch.output(sketch.builder.cast(product.values, outside));
    return std::move(sketch.graph);
  }

 private:
  Form form_;
  runtime::Program program_;
};

void check(const Product& product, const Matrix& left, const Matrix& right) {
  EXPECT_TRUE(product(left, right) == expectedProduct(left, right).arrays())
      << left.values.size() << " entries times " << right.values.size();
}

TEST(SparseProduct, MatchesForShortLongAndCrowdedRows) {
  for (const Form& form : {Form{DType::F32, DType::I32}, Form{DType::F64, DType::I64, Isa::Neon},
                           Form{DType::I64, DType::I32, Isa::Avx512}}) {
    const Product product(form, {}, {.columns = form.isa == Isa::Avx2 ? 50000 : 100});
    check(product, randomMatrix(400, 300, 12, 1), randomMatrix(300, 2000, 20, 2));
    check(product, randomMatrix(6, 200, 200, 3), randomMatrix(200, 50000, 60, 4));
    check(product, randomMatrix(40, 30, 90, 5), randomMatrix(30, 70, 40, 6));
    check(product, randomMatrix(3, 1, 4, 7), randomMatrix(1, 1, 5, 8));

    // Rows of every length up to several blocks of the sort, and so of every network.
    Matrix identity{300};
    Matrix right{10000};
    Elements columns(right.columns);
    std::iota(columns.begin(), columns.end(), 0);
    std::ranges::shuffle(columns, std::mt19937(9));
    for (int row = 0; row < identity.columns; ++row) {
      identity.add(row, 1);
      identity.endRow();
      for (int i = 0; i < row; ++i) right.add(columns[20 * row + i], i);
      right.endRow();
    }
    check(product, identity, right);
  }
}

TEST(SparseProduct, ReusesThePatternOfARowOnlyWhereItRepeats) {
  const auto band = [](int rows, int columns, int width, int rowStep, int columnStep) {
    Matrix matrix{columns};
    for (int row = 0; row < rows; ++row) {
      // Some rows are empty, some too long for the queue, and some differ in their last column.
      const int length = row % 23 == 5 ? 0 : row % 41 == 7 ? 60 * width : width;
      for (int i = 0; i < length; ++i) {
        const int moved = row % 29 == 3 && i + 1 == length ? 1 : 0;
        matrix.add((row * rowStep + i * columnStep + moved) % columns, (row + i) % 5 - 2);
      }
      matrix.endRow();
    }
    return matrix;
  };
  const Product product({});
  check(product, band(200, 200, 3, 1, 1), band(200, 150, 5, 1, 1));
  check(product, band(200, 200, 3, 1, 1), band(200, 900, 5, 1, 7));
  check(product, band(50, 200, 4, 0, 2), band(200, 90, 6, 0, 1));
  // The columns leave 9 bits of a key, and reach its sign.
  check(product, band(60, 60, 5, 1, 1), band(60, 5'000'000, 7, 83'000, 70'001));
}

TEST(SparseProduct, GivesTheSameBitsOnAnyNumberOfThreads) {
  Matrix left = randomMatrix(600, 100, 30, 1);
  for (double& value : left.values) value /= 7;
  const Matrix right = randomMatrix(100, 50, 30, 2);
  const Product product({});
  EXPECT_TRUE(product(left, right, 1) == product(left, right, 5));
}

TEST(SparseProduct, AddsBoolsWithOrAndWrapsNarrowIntegers) {
  Matrix left = randomMatrix(30, 20, 9, 1);
  Matrix right = randomMatrix(20, 40, 25, 2);
  for (double& value : left.values) value *= 40;
  Matrix expected = expectedProduct(left, right);
  for (double& value : expected.values) value = static_cast<int8_t>(static_cast<int>(value));
  EXPECT_EQ(Product({DType::I8})(left, right), expected.arrays());

  for (Matrix* matrix : {&left, &right}) {
    for (double& value : matrix->values) value = value > 0 ? 1 : 0;
  }
  expected = expectedProduct(left, right);
  for (double& value : expected.values) value = std::min(value, 1.0);
  EXPECT_EQ(Product({DType::Bool})(left, right), expected.arrays());
}

TEST(SparseProduct, TakesEmptyOperandsOfFixedAndVaryingSizes) {
  const Product varying({});
  const std::vector<std::pair<Matrix, Matrix>> cases = {
      {randomMatrix(0, 5, 0, 1), randomMatrix(5, 4, 3, 2)},
      {randomMatrix(3, 0, 0, 1), randomMatrix(0, 4, 0, 2)},
      {randomMatrix(3, 5, 4, 1), randomMatrix(5, 0, 0, 2)},
      {randomMatrix(3, 5, 4, 1), randomMatrix(5, 4, 0, 2)}};
  for (const auto& [left, right] : cases) {
    check(varying, left, right);
    check(Product({.symbolic = false}, left, right), left, right);
  }
}

TEST(SparseProduct, RejectsMalformedOperands) {
  const Matrix good{3, {0, 2, 2, 3}, {0, 2, 1}, {1, 2, 3}};
  const auto rejects = [&](const Product& product, const Matrix& bad, const std::string& problem) {
    for (const bool onLeft : {true, false}) {
      const std::string name = onLeft ? "left" : "right";
      EXPECT_THAT([&] { product(onLeft ? bad : good, onLeft ? good : bad); },
                  ThrowsMessage<std::exception>(
                      HasSubstr(concat(name, " is a malformed sparse tensor: ", problem))));
    }
  };
  for (const Form& form :
       {Form{}, Form{.indices = DType::I64, .symbolic = false, .weights = true}}) {
    const Product product(form, good, good);
    check(product, good, good);
    const double huge = form.indices == DType::I32 ? 0x7fffffff : 0x100000001;
    for (const Elements& positions : std::vector<Elements>{{1, 2, 2, 3},
                                                           {0, 2, 1, 3},
                                                           {0, 2, 2, 2},
                                                           {0, 2, 2, 4},
                                                           {0, huge, 2, 3},
                                                           {0, -9, 2, 3}}) {
      rejects(product, {3, positions, good.coordinates, good.values}, "its compressed indices");
    }
    for (const double column : {-1.0, 3.0, huge, -huge}) {
      rejects(product, {3, good.positions, {0, 2, column}, good.values}, "an index is out");
    }
  }
}

TEST(SparseProduct, WritesStraightIntoTheResults) {
  const Matrix matrix = randomMatrix(5, 5, 3, 1);
  const Graph graph = Product({.indices = DType::I64}).sketch(matrix, matrix);
  const kernel::Plan plan = kernel::makePlan(graph);
  const kernel::Kernel& last = plan.kernels.back();
  ASSERT_TRUE(last.anchor != nullptr && last.anchor->is<prim::SparseProduct>());
  ASSERT_EQ(last.stages.size(), 2);
  for (const kernel::Stage& stage : last.stages) {
    EXPECT_EQ(plan.buffers[stage.destination.buffer].space, kernel::Buffer::Space::Output);
  }
}

}  // namespace
}  // namespace ferrule::test

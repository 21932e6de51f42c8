// Every scalar operation and cast, on edge values, against C++.
#include <algorithm>
#include <bit>
#include <limits>
#include <optional>

#include "codegen/harness.h"
#include "support/text.h"

namespace ferrule {
namespace {

using enum ScalarOp;
using namespace harness;
using kernel::Reg;
using kernel::Regs;
using Bytes = std::vector<uint8_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
/// A scalar, an odd width, a native one, and several registers.
constexpr std::array kWidths = {1, 3, 8, 32};
constexpr size_t kCommonMultiple = 96;
constexpr std::array kDTypes = {DType::Bool, DType::U8,  DType::I8,   DType::I16, DType::I32,
                                DType::I64,  DType::F16, DType::BF16, DType::F32, DType::F64};

/// Rounds to nearest even in a format with this precision and these extreme exponents.
double roundTo(double x, int digits, int minExponent, int maxExponent) {
  if (!std::isfinite(x) || x == 0) return x;
  const int unit = std::max(std::ilogb(x), minExponent) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  return std::ilogb(rounded) > maxExponent ? std::copysign(kInfinity, x) : rounded;
}

Scalar roundedTo(Scalar value, DType dtype) {
  value = convert(value, dtype);
  if (dtype == DType::F16) return roundTo(std::get<double>(value), 11, -14, 15);
  if (dtype == DType::BF16) return roundTo(std::get<double>(value), 8, -126, 127);
  return value;
}

uint64_t bitsOfF16(double x) {
  const uint64_t sign = std::signbit(x) ? 0x8000 : 0;
  if (!std::isfinite(x)) return sign | (std::isnan(x) ? 0x7E00 : 0x7C00);
  const int exponent = std::max(std::ilogb(x), -14);
  return sign + ((exponent + 14) << 10) + static_cast<int>(std::ldexp(std::abs(x), 10 - exponent));
}

uint64_t bitsOf(Scalar value, DType dtype) {
  if (!isFloat(dtype)) return std::get<int64_t>(value);
  const double x = std::get<double>(value);
  if (dtype == DType::F64) return std::bit_cast<uint64_t>(x);
  if (dtype == DType::F16) return bitsOfF16(x);
  return std::bit_cast<uint32_t>(static_cast<float>(x)) >> (dtype == DType::BF16 ? 16 : 0);
}

std::vector<Scalar> samples(DType dtype) {
  std::vector<Scalar> values;
  if (isFloat(dtype)) {
    for (const double x : {0.0,        0.5,         1.0,
                           1.5,        2.5,         1 + 0x1p-8,
                           1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x1p-11 + 0x1p-30,
                           0.1,        200.75,      65519.0,
                           65520.0,    1e-7,        1e-40,
                           3.4e38,     1e300,       0x1p40,
                           kInfinity,  kNaN}) {
      values.push_back(roundedTo(x, dtype));
      values.push_back(roundedTo(-x, dtype));
    }
    return values;
  }
  const int width = 8 * byteSize(dtype);
  for (const int64_t x : {0, 1, -1, 2, 7, -7, 100, width - 1, width, 256, (1 << 24) + 1}) {
    values.push_back(convert(x, dtype));
  }
  values.push_back(identity(Min, dtype));
  values.push_back(identity(Max, dtype));
  return values;
}

/// One function at every width, with its inputs and what it must give.
struct Case {
  std::string label;
  std::vector<DType> inputs;
  DType result;
  std::function<Reg(Kernel&, const Regs&)> compute;
  /// None where the result is unspecified.
  std::function<std::optional<Scalar>(const std::vector<Scalar>&)> expected;
};

std::vector<std::vector<Scalar>> combinations(const std::vector<DType>& dtypes) {
  std::vector<std::vector<Scalar>> rows = {{}};
  for (const DType dtype : dtypes) {
    std::vector<Scalar> values = samples(dtype);
    if (rows.size() > 1000) values = {values[0], values[5], values.back()};
    std::vector<std::vector<Scalar>> longer;
    for (const auto& row : rows) {
      for (const Scalar& value : values) longer.emplace_back(row).push_back(value);
    }
    rows = std::move(longer);
  }
  while (rows.size() % kCommonMultiple != 0) rows.push_back(rows[0]);
  return rows;
}

bool matches(const uint8_t* actual, Scalar expected, DType dtype) {
  const int size = byteSize(dtype);
  uint64_t bits = 0;
  std::memcpy(&bits, actual, size);
  if (isFloat(dtype) && std::isnan(std::get<double>(expected))) {
    return (bits & ~bitsOf(-0.0, dtype)) > bitsOf(kInfinity, dtype);
  }
  const uint64_t expectedBits = bitsOf(expected, dtype);
  return std::memcmp(&bits, &expectedBits, size) == 0;
}

void checkCase(const Code& code, size_t firstFunction, const Case& test) {
  const auto rows = combinations(test.inputs);
  std::vector<Bytes> arrays;
  for (size_t column = 0; column < test.inputs.size(); ++column) {
    const int size = byteSize(test.inputs[column]);
    Bytes& array = arrays.emplace_back(rows.size() * size);
    for (size_t i = 0; i < rows.size(); ++i) {
      const uint64_t bits = bitsOf(rows[i][column], test.inputs[column]);
      std::memcpy(&array[i * size], &bits, size);
    }
  }
  const int size = byteSize(test.result);
  Bytes& output = arrays.emplace_back();
  for (size_t width = 0; width < kWidths.size(); ++width) {
    output.assign(rows.size() * size, 0x55);
    code.run(firstFunction + width, {arrays.begin(), arrays.end()}, std::ssize(rows));
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::optional<Scalar> expected = test.expected(rows[i]);
      if (!expected || matches(&output[i * size], *expected, test.result)) continue;
      std::ostringstream text;
      for (const Scalar& operand : rows[i]) text << ' ' << operand;
      text << " is not " << *expected;
      FAIL() << test.label << " in " << kWidths[width] << " lanes of" << text.str();
    }
  }
}

void check(const std::vector<Case>& cases) {
  std::vector<kernel::Function> functions;
  for (const Case& test : cases) {
    for (const int lanes : kWidths)
      functions.push_back(elementwise(test.inputs, lanes, test.compute));
  }
  onEveryIsa(functions, [&](const Code& code) {
    for (size_t i = 0; i < cases.size(); ++i) checkCase(code, i * kWidths.size(), cases[i]);
  });
}

template <typename T>
int64_t compare(ScalarOp op, T a, T b) {
  if (op == Equal || op == NotEqual) return (a == b) == (op == Equal);
  return op == Less ? a < b : a <= b;
}

std::optional<Scalar> onIntegers(ScalarOp op, DType dtype, int64_t a, int64_t b) {
  const auto wrap = [&](uint64_t x) { return convert(static_cast<int64_t>(x), dtype); };
  const uint64_t x = a;
  const uint64_t y = b;
  const bool shiftsAllOut = y >= 8U * byteSize(dtype);
  // clang-format off
  switch (op) {
    case Neg: return wrap(-x);
    case Abs: return wrap(a < 0 ? -x : x);
    case Add: return wrap(x + y);
    case Sub: return wrap(x - y);
    case Mul: return wrap(x * y);
    case Div: return b == 0 ? std::nullopt : std::optional(wrap(b == -1 ? -x : a / b));
    case Rem: return b == 0 ? std::nullopt : std::optional(wrap(b == -1 ? 0 : a % b));
    case Min: return std::min(a, b);
    case Max: return std::max(a, b);
    case Not: return wrap(dtype == DType::Bool ? x ^ 1 : ~x);
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case ShiftLeft: return wrap(shiftsAllOut ? 0 : x << y);
    case ShiftRight: return a >> (shiftsAllOut ? 63 : b);
    default: return compare(op, a, b);
  }
  // clang-format on
}

template <typename T>
std::optional<Scalar> onFloats(ScalarOp op, const std::vector<Scalar>& operands) {
  const auto a = static_cast<T>(std::get<double>(operands.front()));
  const auto b = static_cast<T>(std::get<double>(operands.back()));
  if (op == Min || op == Max) {
    if (std::isnan(a) || std::isnan(b)) return kNaN;
    if (a == b && std::signbit(a) != std::signbit(b)) return std::nullopt;
  }
  // clang-format off
  switch (op) {
    case Neg: return -a;
    case Abs: return std::abs(a);
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Min: return std::min(a, b);
    case Max: return std::max(a, b);
    case Fma: return std::fma(a, static_cast<T>(std::get<double>(operands[1])), b);
    case CopySign: return std::copysign(a, b);
    case Floor: return std::floor(a);
    case Ceil: return std::ceil(a);
    case Trunc: return std::trunc(a);
    case Round: return std::nearbyint(a);
    case Sqrt: return std::sqrt(a);
    default: return compare(op, a, b);
  }
  // clang-format on
}

std::optional<Scalar> reference(ScalarOp op, DType dtype, const std::vector<Scalar>& operands) {
  if (op == Select) return operands[std::get<int64_t>(operands[0]) != 0 ? 1 : 2];
  if (dtype == DType::F32) return onFloats<float>(op, operands);
  if (dtype == DType::F64) return onFloats<double>(op, operands);
  return onIntegers(op, dtype, std::get<int64_t>(operands[0]), std::get<int64_t>(operands.back()));
}

Case operation(ScalarOp op, DType dtype) {
  std::vector<DType> inputs(arity(op), dtype);
  if (op == Select) inputs[0] = DType::Bool;
  return {concat(op), inputs, isComparison(op) ? DType::Bool : dtype,
          [=](Kernel& k, const Regs& operands) { return k.apply(op, operands); },
          [=](const auto& operands) { return reference(op, dtype, operands); }};
}

Case withConstant(ScalarOp op, DType dtype, Scalar number, bool isFirst) {
  const Scalar value = convert(number, dtype);
  return {concat(op, " with a constant"),
          {dtype},
          dtype,
          [=](Kernel& k, const Regs& x) {
            const Reg constant = k.constant(value, {dtype});
            return k.apply(op, isFirst ? Regs{constant, x[0]} : Regs{x[0], constant});
          },
          [=](const std::vector<Scalar>& x) {
            return reference(op, dtype, {isFirst ? value : x[0], isFirst ? x[0] : value});
          }};
}

std::optional<Scalar> referenceCast(Scalar value, DType dtype) {
  const double* real = std::get_if<double>(&value);
  if (real != nullptr && isInteger(dtype)) {
    if (!(std::abs(*real) < (dtype == DType::I64 ? 0x1p63 : 0x1p31))) return std::nullopt;
    value = static_cast<int64_t>(*real);
  }
  return roundedTo(value, dtype);
}

class Arithmetic : public testing::TestWithParam<DType> {};

TEST_P(Arithmetic, OperationsMatchCpp) {
  std::vector<Case> cases;
  for (int i = static_cast<int>(Select); i <= static_cast<int>(Lgamma); ++i) {
    const auto op = static_cast<ScalarOp>(i);
    if (kernel::isInstruction(op, GetParam()) && accepts(op, GetParam())) {
      cases.push_back(operation(op, GetParam()));
    }
  }
  check(cases);
}

TEST_P(Arithmetic, CastsMatchTorch) {
  std::vector<Case> cases;
  cases.reserve(kDTypes.size());
  for (const DType dtype : kDTypes) {
    cases.push_back({concat("cast to ", dtype),
                     {GetParam()},
                     dtype,
                     [=](Kernel& k, const Regs& x) { return k.cast(x[0], dtype); },
                     [=](const auto& x) { return referenceCast(x[0], dtype); }});
  }
  check(cases);
}

TEST_P(Arithmetic, ConstantsAreRoundedToTheirType) {
  const DType dtype = GetParam();
  std::vector<Case> cases;
  for (const Scalar value : {Scalar(0.1), identity(Min, dtype), identity(Max, dtype)}) {
    cases.push_back({"constant",
                     {dtype},
                     dtype,
                     [=](Kernel& k, const Regs& x) { return k.constant(value, x[0].type); },
                     [=](const auto&) { return roundedTo(value, dtype); }});
  }
  check(cases);
}

INSTANTIATE_TEST_SUITE_P(EveryDType, Arithmetic, testing::ValuesIn(kDTypes),
                         testing::PrintToStringParamName());

TEST(ConstantOperands, DivisionNeverTraps) {
  std::vector<Case> cases;
  for (const DType dtype : {DType::U8, DType::I32, DType::I64}) {
    for (const int64_t divisor : {0, -1, 1, 7}) {
      for (const ScalarOp op : {Div, Rem}) cases.push_back(withConstant(op, dtype, divisor, false));
    }
  }
  check(cases);
}

TEST(ConstantOperands, MinAndMaxKeepNaN) {
  std::vector<Case> cases;
  for (const ScalarOp op : {Min, Max}) {
    for (const double bound : {0.0, 1.5, -kInfinity, kNaN}) {
      for (const bool isFirst : {false, true}) {
        cases.push_back(withConstant(op, DType::F32, bound, isFirst));
      }
    }
  }
  check(cases);
}

TEST(Casts, EveryNaNStaysOneInBF16) {
  const auto narrow = [](Kernel& k, const Regs& x) { return k.cast(x[0], DType::BF16); };
  onEveryIsa({elementwise({DType::F32}, 4, narrow)}, [](const Code& code) {
    std::vector<uint32_t> input = {0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF808000};
    std::vector<uint16_t> output(4);
    code.run(0, {input, output}, 4);
    for (const uint16_t bits : output) EXPECT_GT(bits & 0x7FFF, 0x7F80);
  });
}

TEST(Casts, ARoundTripThroughAHalfTypeRounds) {
  std::vector<Case> cases;
  for (const DType half : {DType::F16, DType::BF16}) {
    for (const DType wide : {DType::F32, DType::F64}) {
      cases.push_back({concat("by way of ", half),
                       {wide},
                       wide,
                       [=](Kernel& k, const Regs& x) { return k.cast(k.cast(x[0], half), wide); },
                       [=](const auto& x) { return roundedTo(x[0], half); }});
    }
  }
  check(cases);
}

}  // namespace
}  // namespace ferrule

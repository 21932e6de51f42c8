#include "graph/scalar_op.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <ostream>

#include "support/error.h"

namespace ferrule {
namespace {

constexpr unsigned kBool = 1, kInteger = 2, kFloat = 4, kHalf = 8;
constexpr unsigned kNumber = kInteger | kFloat;
constexpr unsigned kBits = kBool | kInteger;
constexpr unsigned kComputed = kBool | kNumber;
constexpr unsigned kAny = kComputed | kHalf;

struct Description {
  std::string_view name;
  int arity = 1;
  unsigned dtypes = kFloat;
};

// clang-format off
constexpr auto kDescriptions = std::to_array<Description>({
    {"cast", 1, kAny}, {"bitcast", 1, kNumber | kHalf}, {"select", 3, kAny},
    {"neg", 1, kNumber}, {"abs", 1, kNumber}, {"add", 2, kNumber}, {"sub", 2, kNumber},
    {"mul", 2, kNumber}, {"div", 2, kNumber}, {"rem", 2, kNumber},
    {"min", 2, kComputed}, {"max", 2, kComputed},
    {"equal", 2, kComputed}, {"not_equal", 2, kComputed},
    {"less", 2, kComputed}, {"less_equal", 2, kComputed},
    {"not", 1, kBits}, {"and", 2, kBits}, {"or", 2, kBits}, {"xor", 2, kBits},
    {"shift_left", 2, kInteger}, {"shift_right", 2, kInteger},
    {"fma", 3}, {"copysign", 2}, {"floor"}, {"ceil"}, {"trunc"}, {"round"}, {"sqrt"},
    {"exp"}, {"expm1"}, {"log"}, {"log1p"}, {"log2"}, {"log10"}, {"pow", 2},
    {"sin"}, {"cos"}, {"tan"}, {"asin"}, {"acos"}, {"atan"}, {"atan2", 2},
    {"sinh"}, {"cosh"}, {"tanh"}, {"asinh"}, {"acosh"}, {"atanh"}, {"erf"}, {"erfc"}, {"lgamma"},
});
// clang-format on
static_assert(kDescriptions.size() == static_cast<size_t>(ScalarOp::Lgamma) + 1);

const Description& describe(ScalarOp op) { return kDescriptions.at(static_cast<size_t>(op)); }

int64_t truncated(double value) {
  constexpr double kLimit = 0x1p63;
  return std::abs(value) < kLimit ? static_cast<int64_t>(value)
                                  : std::numeric_limits<int64_t>::min();
}

int64_t wrapped(int64_t value, DType dtype) {
  if (dtype == DType::U8) return value & 0xff;
  const int spare = 64 - 8 * byteSize(dtype);
  return (value << spare) >> spare;
}

}  // namespace

std::string_view name(ScalarOp op) { return describe(op).name; }
std::ostream& operator<<(std::ostream& out, ScalarOp op) { return out << name(op); }
int arity(ScalarOp op) { return describe(op).arity; }
bool isComparison(ScalarOp op) { return op >= ScalarOp::Equal && op <= ScalarOp::LessEqual; }

bool accepts(ScalarOp op, DType dtype) {
  const unsigned allowed = describe(op).dtypes;
  if (dtype == DType::Bool) return (allowed & kBool) != 0;
  if (isHalf(dtype)) return (allowed & kHalf) != 0;
  return (allowed & (isFloat(dtype) ? kFloat : kInteger)) != 0;
}

Scalar convert(Scalar value, DType dtype) {
  if (dtype == DType::Bool) return std::visit([](auto x) { return int64_t{x != 0}; }, value);
  if (dtype == DType::F64) return std::visit([](auto x) { return static_cast<double>(x); }, value);
  if (isFloat(dtype)) {
    return std::visit([](auto x) { return static_cast<double>(static_cast<float>(x)); }, value);
  }
  const auto* real = std::get_if<double>(&value);
  return wrapped(real != nullptr ? truncated(*real) : std::get<int64_t>(value), dtype);
}

Scalar identity(ScalarOp op, DType dtype) {
  if (op == ScalarOp::Add) return convert(int64_t{0}, dtype);
  if (op == ScalarOp::Mul) return convert(int64_t{1}, dtype);
  FERRULE_CHECK(op == ScalarOp::Min || op == ScalarOp::Max, op, " has no identity");
  const bool highest = op == ScalarOp::Min;
  if (isFloat(dtype)) return (highest ? 1 : -1) * std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool) return int64_t{highest};
  if (dtype == DType::U8) return int64_t{highest ? 255 : 0};
  const int64_t top = std::numeric_limits<int64_t>::max() >> (64 - 8 * byteSize(dtype));
  return highest ? top : -top - 1;
}

std::ostream& operator<<(std::ostream& out, const Scalar& value) {
  std::array<char, 32> text{};
  const char* end = std::visit(
      [&](auto x) { return std::to_chars(text.data(), text.data() + text.size(), x).ptr; }, value);
  return out.write(text.data(), end - text.data());
}

}  // namespace ferrule

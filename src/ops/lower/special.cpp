// Functions of how a number is represented, and the families of `torch.special`.
#include <cmath>

#include "ops/lower/approximation.h"

namespace ferrule::ops {
namespace {

struct FloatFormat {
  int digits;
  int lowestExponent;  ///< of a normal number
  int highestExponent;
};

FloatFormat formatOf(DType dtype) {
  if (dtype == DType::F16) return {11, -14, 15};
  if (dtype == DType::BF16) return {8, -126, 127};
  return dtype == DType::F32 ? FloatFormat{24, -126, 127} : FloatFormat{53, -1022, 1023};
}

/// Adding a little over half a unit in the last place rounds to the neighbour.
Tensor nextAfter(Call& call) {
  const auto [digits, lowestExponent, highestExponent] = formatOf(call.dtype());
  const Tensor x = call.operand("self");
  const Tensor goal = call.operand("other");
  const Tensor direction = select(less(x, goal), x.full(1.0, {}), -1);
  const double unit = std::ldexp(1.0, 1 - digits);
  const Tensor normal = multiplyAdd(abs(x), direction * (unit / 2 * (1 + unit)), x);
  const Tensor tiny = x + direction * std::ldexp(unit, lowestExponent);
  const Tensor finite = select(less(abs(x), std::ldexp(2.0, lowestExponent)), tiny, normal);
  const Tensor next = select(isInfinite(x), std::ldexp(2 - unit, highestExponent), finite);
  const Tensor moved = map(ScalarOp::CopySign, {next, select(equal(x, 0), direction, x)});
  return select(isNan(x) | isNan(goal), kNan, select(equal(x, goal), goal, moved));
}

Results splitExponent(Call& call) {
  const Tensor x = call.tensor("self").widen().cast(DType::F64);
  const Tensor plain = less(0, abs(x)) & ~isInfinite(x);
  // The logarithm may round up to a whole number. One power of two could overflow.
  const Tensor guess = select(plain, floor(map(ScalarOp::Log2, {abs(x)})), 0);
  const Tensor half = floor(guess / 2);
  const Tensor scaled = x * map(ScalarOp::Pow, {2, -half}) * map(ScalarOp::Pow, {2, half - guess});
  const Tensor carry = (plain & lessEqual(1, abs(scaled))).cast(DType::F64);
  return {(scaled / (1 + carry)).cast(call.dtype()), (guess + carry).cast(DType::I32)};
}

Tensor scaleByPowerOfTwo(Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor exponent = call.tensor("other");
  if (isFloat(exponent.dtype()) || !isFloat(x.dtype())) {
    // Eager rounds the power to the exponent's dtype, unless that is only of rank 0.
    const bool promotes = exponent.rank() == 0 && isFloat(x.dtype()) && x.dtype() != DType::F32;
    const DType own = isFloat(exponent.dtype()) ? exponent.dtype() : call.dtype();
    const DType dtype = promotes ? call.dtype() : own;
    const Tensor power = map(ScalarOp::Pow, {2, exponent.cast(dtype).widen()}).cast(dtype);
    return call.operand("self") * power.cast(call.dtype()).widen();
  }
  // The power alone may overflow. The largest step comes last, so that only it rounds.
  const Tensor total = exponent.cast(DType::I32).cast(DType::F64);
  const auto upTo = [&](int limit) { return minimum(maximum(total, -limit), limit); };
  Tensor result = x.widen().cast(DType::F64);
  for (const int limit : {3000, 2000, 1000}) {
    result = result * map(ScalarOp::Pow, {2, upTo(limit) - upTo(limit - 1000)});
  }
  return result.cast(call.dtype());
}

/// Euclid's algorithm, unrolled for its worst case: neighbouring Fibonacci numbers.
Tensor greatestDivisor(const Tensor& a, const Tensor& b) {
  const auto steps = static_cast<int>(8 * byteSize(a.dtype()) / std::log2(std::numbers::phi)) + 2;
  std::vector<Tensor> rests = {abs(b), abs(a)};
  for (int step = 0; step < steps; ++step) {
    rests.push_back(map(ScalarOp::Rem, {rests[step], rests[step + 1]}));
  }
  // What follows the first 0 means nothing.
  Tensor divisor = rests.back();
  for (int step = steps; step >= 0; --step) {
    divisor = select(equal(rests[step + 1], 0), rests[step], divisor);
  }
  return divisor;
}

Lowering commonFactors(bool multiple) {
  return [multiple](Call& call) {
    if (!isInteger(call.dtype())) refuse(call.dtype(), " is not supported");
    const Tensor a = call.operand("self");
    const Tensor b = call.operand("other");
    const Tensor divisor = greatestDivisor(a, b);
    if (!multiple) return divisor;
    // Eager multiplies narrower integers as 32-bit ones.
    const DType wide = a.dtype() == DType::I64 ? DType::I64 : DType::I32;
    const Tensor product = a.cast(wide) / divisor.cast(wide) * b.cast(wide);
    return select(equal(divisor, 0), 0, abs(product).cast(a.dtype()));
  };
}

}  // namespace

void addSpecialFunctions(OperatorTable& table) {
  table.add("nextafter prims.nextafter", nextAfter);
  table.add("frexp.Tensor prims.frexp", splitExponent);
  table.add("ldexp.Tensor", scaleByPowerOfTwo);
  table.add("gcd prims.gcd", commonFactors(/*multiple=*/false));
  table.add("lcm", commonFactors(/*multiple=*/true));
  addBesselFunctions(table);
  addErrorFunctions(table);
  addGammaFunctions(table);
  addOrthogonalPolynomials(table);
}

}  // namespace ferrule::ops

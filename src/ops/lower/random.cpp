// Random operators. They have eager's distributions, but not its numbers.
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/lower/positions.h"
#include "ops/lower/random_bits.h"
#include "ops/table.h"

namespace ferrule::ops {
namespace {

/// For operators that draw once for each element. The declared result says all about its type.
RandomBits bitsForResult(Call& call) {
  call.readTensorOptions();
  call.ignore({"self", "size", "shape", "stride"});
  return {call, call.sizes()};
}

/// Eager raises for what this refuses, so fallback gives eager's own error.
void demand(bool condition, std::string_view rule) {
  if (!condition) refuse(rule);
}

/// The dtype that a continuous distribution is computed in.
DType realType(const Call& call) {
  demand(isFloat(call.dtype()), "the result must have a float dtype");
  return computeType(call.dtype());
}

/// The bits of a float's significand, or of an integer without its sign.
int digits(DType dtype) {
  if (dtype == DType::Bool) return 1;
  if (isInteger(dtype)) return 8 * byteSize(dtype) - (dtype == DType::U8 ? 0 : 1);
  if (isHalf(dtype)) return dtype == DType::BF16 ? 8 : 11;
  return dtype == DType::F32 ? 24 : 53;
}

/// Up to here, the dtype holds every integer.
int64_t largestInteger(DType dtype) {
  return static_cast<int64_t>((uint64_t{1} << digits(dtype)) - (isFloat(dtype) ? 0 : 1));
}

int64_t smallestInteger(DType dtype) {
  if (dtype == DType::Bool || dtype == DType::U8) return 0;
  return -largestInteger(dtype) - (isFloat(dtype) ? 0 : 1);
}

double largestFloat(DType dtype) {
  if (dtype == DType::F64) return std::numeric_limits<double>::max();
  return std::ldexp(1 - std::ldexp(1.0, -digits(dtype)), dtype == DType::F16 ? 16 : 128);
}

Tensor uniformBetween(Call& call, double low, double high) {
  const DType dtype = call.dtype();
  const Tensor unit = bitsForResult(call).uniform(realType(call));
  demand(low <= high, "the lower bound must not exceed the upper one");
  demand(std::max({-low, high, high - low}) <= largestFloat(dtype), "the bounds are too large");
  const Tensor value = multiplyAdd(unit, high - low, low).cast(dtype);
  // Rounding may reach the upper bound, which is excluded.
  return select(less(value.widen(), value.full(high, {}).widen()), value, low);
}

Lowering uniform(Call::Name low, Call::Name high) {
  return [=](Call& call) { return uniformBetween(call, call.number(low), call.number(high)); };
}

Tensor standardNormal(Call& call) { return bitsForResult(call).normal(realType(call)); }

Tensor normal(Call& call) {
  constexpr std::string_view kRule = "std must be at least 0";
  const Tensor unit = standardNormal(call);
  Tensor deviation = call.coefficient("std");
  if (const auto number = call.asNumber("std")) {
    demand(*number >= 0, kRule);
  } else {
    deviation = deviation.check(lessEqual(0, deviation), call.failure(kRule));
  }
  return multiplyAdd(unit, deviation, call.coefficient("mean"));
}

Tensor logNormal(Call& call) {
  demand(call.number("std") > 0, "std must be above 0");
  return exp(normal(call));
}

Tensor exponential(Call& call) {
  const double rate = call.number("lambd");
  demand(rate > 0, "lambd must be above 0");
  return log(bitsForResult(call).openUniform(realType(call))) * (-1 / rate);
}

Tensor cauchy(Call& call) {
  const double scale = call.number("sigma");
  demand(scale > 0, "sigma must be above 0");
  const Tensor angle = (bitsForResult(call).openUniform(DType::F64) - 0.5) * std::numbers::pi;
  return (map(ScalarOp::Tan, {angle}) * scale + call.number("median")).cast(realType(call));
}

Tensor geometric(Call& call) {
  const double p = call.number("p");
  demand(p > 0 && p < 1, "p must be between 0 and 1");
  const Tensor trials = log(bitsForResult(call).openUniform(DType::F64)) / std::log1p(-p);
  return map(ScalarOp::Ceil, {trials}).cast(call.dtype());
}

Tensor bernoulli(Call& call) {
  constexpr std::string_view kRule = "a probability must be from 0 to 1";
  const Call::Name name = call.declares("p") ? "p" : "self";
  RandomBits bits = bitsForResult(call);
  if (!call.isTensor(name)) {
    const double p = call.number(name);
    demand(p >= 0 && p <= 1, kRule);
    return bits.chance(p).cast(call.dtype());
  }
  const Tensor p = call.tensor(name).widen();
  demand(isFloat(p.dtype()), "the probabilities must have a float dtype");
  const Tensor valid = p.check(lessEqual(0, p) & lessEqual(p, 1), call.failure(kRule));
  return less(bits.uniform(p.dtype()), valid).cast(call.dtype());
}

/// Serves `randint` and `random_`, which name their bounds differently and may leave them out.
Lowering integers(Call::Name lowName, Call::Name highName) {
  return [=](Call& call) {
    constexpr std::string_view kRule = "the range must not be empty, and must fit the dtype";
    const DType dtype = call.dtype();
    const auto constant = [&](int64_t value) {
      return Tensor(call.builder(), call.builder().constant(value, DType::I64, {}));
    };
    const auto bound = [&](Call::Name name) { return call.tensor(name, DType::I64).reshape({}); };
    const Tensor least = constant(smallestInteger(dtype));
    const Tensor most = constant(largestInteger(dtype));
    const Tensor low = call.has(lowName) ? bound(lowName) : constant(0);
    const Tensor last = call.has(highName) ? bound(highName) - 1 : most;
    const Tensor valid = lessEqual(least, low) & lessEqual(low, last) & lessEqual(last, most);
    // Eager draws from a range too wide for a float dtype, and only warns that it is not uniform.
    if (isFloat(dtype)) {
      for (const Call::Name name : {lowName, highName}) {
        const auto number = call.has(name) ? call.asNumber(name) : std::nullopt;
        demand(std::abs(number.value_or(0)) <= std::ldexp(1.0, digits(dtype)) + 1, kRule);
      }
    }
    const Tensor range = (last - low + 1).check(valid, call.failure(kRule));
    return (low + bitsForResult(call).below(range)).cast(dtype);
  };
}

/// The positions that put the last axis in descending order.
Tensor ranking(const Tensor& keys) {
  return keys.with(
      keys.builder().add(prim::Sort{true}, {keys.value()}, {DType::I64, keys.sizes()}));
}

Tensor permutation(Call& call) {
  call.ignore({"n"});
  call.require(call.rank() == 1, "the result must be a vector");
  const Tensor order = ranking(bitsForResult(call).word());
  const Tensor fits = lessEqual(order, order.full(largestInteger(call.dtype()), {}));
  return order.check(fits, call.failure("n is too large for the dtype")).cast(call.dtype());
}

/// For each target, how many of its row's ascending `totals` are at most that, by bisection.
Tensor bucket(const Tensor& totals, const Tensor& targets) {
  constexpr int64_t kMostCategories = int64_t{1} << 24;  // as in eager
  const int axis = totals.rank() - 1;
  const Tensor count = totals.index(totals.size(axis), {});
  const auto most = static_cast<uint64_t>(totals.size(axis).constant().value_or(kMostCategories));
  Tensor passed = count.full(int64_t{0}, targets.sizes());
  for (auto step = static_cast<int64_t>(std::bit_floor(most - 1)); step > 0; step /= 2) {
    const Tensor next = minimum(passed + count.full(step, {}), count - 1);
    const Tensor total = read(totals, locateElements(totals, axis, next - 1));
    passed = select(lessEqual(total, targets), next, passed);
  }
  return passed;
}

Tensor multinomial(Call& call) {
  call.ignore({"num_samples"});
  const Tensor given = call.tensor("self");
  call.require(given.rank() == call.rank() && given.rank() > 0, "the ranks differ");
  demand(isFloat(given.dtype()) && !given.isEmpty(), "the probabilities must be some floats");
  const int axis = given.rank() - 1;
  const Expr& samples = call.sizes().back();
  call.requireLessEqual(given.size(axis), int64_t{1} << 24, "too many categories");

  const Tensor weights = given.widen().cast(DType::F64);
  const Tensor lightest = weights.reduceKeeping(ScalarOp::Min, {axis});
  const Tensor heaviest = weights.reduceKeeping(ScalarOp::Max, {axis});
  const auto checked = [&](const Tensor& picks) {
    return picks.check(lessEqual(0, lightest) & less(0, heaviest) & less(heaviest, HUGE_VAL),
                       call.failure("probabilities must be finite, at least 0 and not all 0"));
  };
  if (call.flag("replacement") || samples == 1) {
    const Tensor totals = (weights / heaviest).scan(ScalarOp::Add, axis);
    const Tensor whole = totals.slice(axis, totals.size(axis) - 1, 1);
    return checked(bucket(totals, RandomBits(call, call.sizes()).uniform(DType::F64) * whole));
  }
  // Each category waits an exponential time at its own rate, and the first to arrive are taken.
  call.requireLessEqual(samples, weights.size(axis), "more samples than categories");
  const Tensor waits = -log(RandomBits(call, weights.sizes()).openUniform(DType::F64));
  return checked(ranking(weights / heaviest / waits).slice(axis, 0, samples));
}

}  // namespace

void addRandom(OperatorTable& table) {
  table.add("rand rand_like", [](Call& call) { return uniformBetween(call, 0, 1); });
  table.add("uniform", uniform("from", "to"));
  table.add("prims.uniform", uniform("low", "high"));
  table.add("randn randn_like", standardNormal);
  table.add(
      "normal_functional normal.float_float normal.float_Tensor normal.Tensor_float "
      "normal.Tensor_Tensor prims.normal",
      normal);
  table.add("log_normal", logNormal);
  table.add("exponential", exponential);
  table.add("cauchy", cauchy);
  table.add("geometric", geometric);
  table.add("bernoulli bernoulli.p bernoulli.Tensor", bernoulli);
  table.add("randint randint.low randint_like randint_like.low_dtype randint_like.Tensor",
            integers("low", "high"));
  table.add("random random.to random.from", integers("from", "to"));
  table.add("randperm", permutation);
  table.add("multinomial", multinomial);
}

}  // namespace ferrule::ops

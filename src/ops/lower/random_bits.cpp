#include "ops/lower/random_bits.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

namespace ferrule::ops {
namespace {

Tensor bitsLike(const Tensor& x, uint64_t bits) { return x.full(std::bit_cast<int64_t>(bits), {}); }

/// A shift that brings in zeros.
Tensor shiftDown(const Tensor& x, int count) {
  return map(ScalarOp::ShiftRight, {x, count}) & bitsLike(x, ~uint64_t{0} >> count);
}

Tensor lessUnsigned(const Tensor& a, const Tensor& b) {
  const Tensor sign = bitsLike(a, uint64_t{1} << 63);
  return less(map(ScalarOp::Xor, {a, sign}), map(ScalarOp::Xor, {b, sign}));
}

/// Element `counter` of the sequence. The multipliers define SplitMix64.
Tensor splitMix(const Tensor& counter) {
  const auto fold = [](const Tensor& x, int count) {
    return map(ScalarOp::Xor, {x, shiftDown(x, count)});
  };
  Tensor x = counter * bitsLike(counter, 0x9e3779b97f4a7c15);
  x = fold(x, 30) * bitsLike(x, 0xbf58476d1ce4e5b9);
  x = fold(x, 27) * bitsLike(x, 0x94d049bb133111eb);
  return fold(x, 31);
}

/// The leading bits as a fraction. Without AVX-512, only 32-bit integers convert in vectors.
Tensor fraction(const Tensor& word, int bits, DType dtype) {
  const Tensor leading = shiftDown(word, 64 - bits);
  return (bits < 32 ? leading.cast(DType::I32) : leading).cast(dtype) * std::ldexp(1.0, -bits);
}

int digits(DType dtype) {
  return dtype == DType::F64 ? std::numeric_limits<double>::digits
                             : std::numeric_limits<float>::digits;
}

/// F32 takes more bits than it has digits, which lengthens the tail of the logarithm.
Tensor openFraction(const Tensor& word, DType dtype) {
  const int bits = dtype == DType::F64 ? digits(dtype) : 31;
  const Tensor centred = fraction(word, bits, dtype) + std::ldexp(0.5, -bits);
  return minimum(centred, 1 - std::ldexp(1.0, -digits(dtype)));
}

Tensor streamOf(Call& call) {
  if (call.has("generator")) refuse("an explicit generator is not supported");
  if (!call.has("seed")) refuse("it has no seed");
  const Tensor seed = call.tensor("seed");
  call.require(seed.dtype() == DType::I64 && seed.rank() == 0, "the seed must be one i64");
  return seed + call.tensor("stream", DType::I64);
}

}  // namespace

RandomBits::RandomBits(Call& call, Shape sizes) : key_(streamOf(call)), sizes_(std::move(sizes)) {}

Tensor RandomBits::word() {
  key_ = splitMix(key_);  // each draw starts at a random place in the one sequence
  return splitMix(key_ + key_.index(dot(axisVariables(sizes_), denseStrides(sizes_)), sizes_));
}

Tensor RandomBits::below(const Tensor& range) {
  const Tensor x = word();
  // An unsigned remainder from a signed one. A range of 2^63 or more fits into x at most once.
  const Tensor halved = map(ScalarOp::Rem, {shiftDown(x, 1), maximum(range, 1)});
  const Tensor rest = select(less(0, range), halved * 2 + (x & 1), x);
  return select(lessUnsigned(rest, range), rest, rest - range);
}

Tensor RandomBits::chance(double probability) {
  constexpr int kBits = 62;
  const auto threshold = static_cast<uint64_t>(std::ldexp(probability, kBits));
  return less(shiftDown(word(), 64 - kBits), bitsLike(key_, threshold));
}

Tensor RandomBits::uniform(DType dtype) { return fraction(word(), digits(dtype), dtype); }

Tensor RandomBits::openUniform(DType dtype) { return openFraction(word(), dtype); }

/// Box and Muller's transform. For F32, the halves of one word give the radius and the angle.
Tensor RandomBits::normal(DType dtype) {
  const Tensor first = word();
  const Tensor second = dtype == DType::F64 ? word() : map(ScalarOp::ShiftLeft, {first, 32});
  const Tensor radius = sqrt(log(openFraction(first, dtype)) * -2);
  return radius * map(ScalarOp::Cos, {fraction(second, digits(dtype), dtype) * std::numbers::pi});
}

}  // namespace ferrule::ops

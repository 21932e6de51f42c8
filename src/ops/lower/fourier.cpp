// Discrete Fourier transforms, as a few products with small matrices. A length that has no small
// factors, or that varies between calls, becomes a convolution of a length that does.
#include <numbers>
#include <ranges>
#include <span>

#include "ops/complex/complex_tensors.h"
#include "ops/complex/parts.h"

namespace ferrule::ops {
namespace {

constexpr int64_t kLargestRadix = 32;
/// Up to this length one product is faster than two with a transposition between them.
constexpr int64_t kLongestUnsplit = 64;
/// Up to this length one product is faster than a convolution.
constexpr int64_t kLongestPrime = 256;
/// A length that varies ends in one product, whose matrix must stay of a moderate size.
constexpr int64_t kLongestVarying = 2048;

bool isZero(const Tensor& x) {
  const auto* constant = x.value()->as<prim::Constant>();
  return constant != nullptr && constant->value == Scalar(0.0);
}

Complex reshaped(const Complex& z, const Shape& sizes) {
  return z.each([&](const Tensor& part) { return part.reshape(sizes); });
}

Complex moved(const Complex& z, int from, int to) {
  return z.each([&](const Tensor& part) { return part.moveAxis(from, to); });
}

/// Exchanges the last two axes.
Complex transposed(const Complex& z) { return moved(z, z.rank() - 1, z.rank() - 2); }

Shape withLast(const Complex& z, const Shape& last) {
  Shape sizes(z.sizes().begin(), z.sizes().end() - 1);
  sizes.insert(sizes.end(), last.begin(), last.end());
  return sizes;
}

/// Transforms along the last axis, in one direction and without scaling.
class Transform {
 public:
  Transform(Call& call, bool forward) : call_(call), forward_(forward) {}

  Complex along(const Complex& z, int axis) const {
    const int last = z.rank() - 1;
    return moved(ofAnyLength(moved(z, axis, last)), last, axis);
  }

 private:
  Complex ofAnyLength(const Complex& z) const {
    std::optional<int64_t> rest = z.sizes().back().constant();
    if (!rest) return byConvolution(z);
    Shape factors;
    for (int64_t radix = kLargestRadix; radix > 1; --radix) {
      for (; *rest > kLongestUnsplit && *rest % radix == 0; *rest /= radix) {
        factors.emplace_back(radix);
      }
    }
    if (*rest > kLongestPrime) return byConvolution(z);
    factors.emplace_back(*rest);
    return byFactors(z, factors);
  }

  /// `exp(∓2πi * steps / period)`, from exact integers and exact at quarter turns.
  Complex roots(const Tensor& steps, const Expr& period) const {
    const Tensor whole = steps.index(period, {});
    const Tensor rest = map(ScalarOp::Rem, {steps, whole});
    const Tensor turn = rest.cast(DType::F64) / whole.cast(DType::F64);
    const Tensor angle = turn * (forward_ ? -2 * std::numbers::pi : 2 * std::numbers::pi);
    const Tensor cosine = select(equal(abs(turn - 0.5), 0.25), 0, map(ScalarOp::Cos, {angle}));
    const Tensor sine = select(equal(turn, 0.5), 0, map(ScalarOp::Sin, {angle}));
    return {cosine.cast(call_.dtype()), sine.cast(call_.dtype())};
  }

  Tensor positions(const Expr& count) const {
    return {call_.builder(), call_.builder().index(axisVariables({count})[0], {count})};
  }

  /// The roots for each row's position times each column's.
  Complex table(const Expr& rows, const Expr& columns, const Expr& period) const {
    return roots(positions(rows).unsqueeze(1) * positions(columns), period);
  }

  Complex byMatrix(const Complex& z) const {
    const Expr length = z.sizes().back();
    if (length == 1) return z;
    const Complex rows = reshaped(z, {product(withLast(z, {})), length});
    const Complex matrix = table(length, length, length);
    const auto times = [&](const Tensor& part) {
      return matrix.each([&](const Tensor& factor) {
        return part.with(part.builder().matmul(part.value(), factor.value()));
      });
    };
    const Complex first = times(rows.real);
    if (isZero(rows.imaginary)) return reshaped(first, z.sizes());
    const Complex second = times(rows.imaginary);
    return reshaped({first.real - second.imaginary, first.imaginary + second.real}, z.sizes());
  }

  /// Cooley and Tukey's method. The factors multiply to the length.
  Complex byFactors(const Complex& z, std::span<const Expr> factors) const {
    if (factors.size() == 1) return byMatrix(z);
    const Expr& radix = factors.front();
    const Expr rest = product({factors.begin() + 1, factors.end()});
    const Complex columns = byMatrix(transposed(reshaped(z, withLast(z, {radix, rest}))));
    const Complex turned = columns * table(rest, radix, radix * rest);
    return reshaped(transposed(byFactors(transposed(turned), factors.subspan(1))), z.sizes());
  }

  /// Small factors whose product is a little over `least`.
  Shape factorsCovering(const Expr& least) const {
    Shape factors = {kLargestRadix};
    while (ceilDiv(least, product(factors)).hint() > kLongestUnsplit) {
      factors.emplace_back(kLargestRadix);
    }
    factors.push_back(ceilDiv(least, product(factors)));
    call_.requireLessEqual(factors.back(), kLongestVarying, "length far beyond the example's");
    return factors;
  }

  /// Bluestein's method: `2jk = j^2 + k^2 - (k - j)^2`.
  Complex byConvolution(const Complex& z) const {
    const Expr length = z.sizes().back();
    const Shape factors = factorsCovering(2 * length);
    const Expr padded = product(factors);
    const auto chirp = [&](const Tensor& at) { return roots(at * at, 2 * length); };
    const Tensor at = positions(padded);
    const Complex filter = chirp(minimum(at, at.index(padded, {}) - at)).conjugate();
    const Complex signal = (z * chirp(positions(length))).each([&](const Tensor& part) {
      return part.full(0.0, withLast(z, {padded})).insert(part, axisVariables(z.sizes()));
    });
    const Complex response =
        byFactors(filter, factors).each([](const Tensor& part) { return part / part.count({0}); });
    const Complex spectrum = byFactors(signal, factors) * response;
    const Complex convolved = Transform(call_, !forward_).byFactors(spectrum, factors);
    const auto start = [&](const Tensor& part) { return part.slice(-1, 0, length); };
    return convolved.each(start) * chirp(positions(length));
  }

  Call& call_;
  bool forward_;
};

std::vector<int> transformedAxes(Call& call, const Complex& z) {
  if (call.dtype() != DType::F32 && call.dtype() != DType::F64) {
    refuse("a transform in ", call.dtype(), " is not supported");
  }
  return call.axes("dim", z.rank());
}

/// `signal` has the full length along each axis.
Complex normalized(Call& call, const Complex& z, const Tensor& signal,
                   const std::vector<int>& axes) {
  enum Mode : uint8_t { kNone, kByRoot, kByLength };
  const int64_t mode = call.integer("normalization");
  call.require(mode >= kNone && mode <= kByLength, "unknown normalization");
  if (mode == kNone) return z;
  const Tensor length = signal.count(axes);
  const Tensor scale = 1 / (mode == kByRoot ? sqrt(length) : length);
  return z.each([&](const Tensor& part) { return part * scale; });
}

/// Where the spectrum of a real signal is its own conjugate along an axis of this length.
Tensor isOwnMirror(const Tensor& spectrum, int axis, const Expr& length) {
  const Shape sizes = {spectrum.size(axis)};
  const Tensor twice = spectrum.index(2 * axisVariables(sizes)[0], sizes);
  return (equal(twice, 0) | equal(twice, twice.index(length, {}))).along(axis, spectrum.rank());
}

Tensor complexToComplex(Call& call) {
  Complex z = Complex::ofPairs(call.tensor("self"));
  const std::vector<int> axes = transformedAxes(call, z);
  const Transform transform(call, call.flag("forward"));
  for (const int axis : axes) z = transform.along(z, axis);
  return normalized(call, z, z.real, axes).pairs();
}

Tensor realToComplex(Call& call) {
  call.ignore({"onesided"});  // the result's sizes say
  const Tensor x = call.tensor("self");
  Complex z = Complex::ofReal(x);
  const std::vector<int> axes = transformedAxes(call, z);
  call.require(!axes.empty() && call.rank() == x.rank() + 1, "no axis to transform");
  Tensor isReal = x.full(1.0, {}).cast(DType::Bool);
  for (const int axis : axes | std::views::reverse) {
    const Expr& kept = call.sizes()[axis];
    call.requireLessEqual(kept, x.size(axis), "result longer than the signal");
    z = Transform(call, /*forward=*/true).along(z, axis).each([&](const Tensor& part) {
      return part.slice(axis, 0, kept);
    });
    isReal = isReal & isOwnMirror(z.real, axis, x.size(axis));
  }
  z = normalized(call, z, x, axes);
  // Rounding errors here would turn a phase of π into -π.
  return Complex{z.real, select(isReal, 0, z.imaginary)}.pairs();
}

Tensor complexToReal(Call& call) {
  call.ignore({"last_dim_size"});
  Complex z = Complex::ofPairs(call.tensor("self"));
  const std::vector<int> axes = transformedAxes(call, z);
  call.require(!axes.empty() && call.rank() == z.rank(), "no axis to transform");
  const Transform transform(call, /*forward=*/false);
  for (const int axis : std::span(axes).first(axes.size() - 1)) z = transform.along(z, axis);

  const int last = axes.back();
  const Expr& length = call.sizes()[last];
  call.requireLessEqual(floorDiv(length, 2) + 1, z.sizes()[last], "spectrum too short");
  std::vector<Expr> index = axisVariables(call.sizes());
  index[last] = min(index[last], length - index[last]);
  z = z.each([&](const Tensor& part) { return part.view(call.sizes(), index); });
  const Tensor mirrored = less(z.real.index(length, {}), 2 * z.real.positions(last));
  z.imaginary =
      select(isOwnMirror(z.real, last, length), 0, select(mirrored, -z.imaginary, z.imaginary));
  return normalized(call, transform.along(z, last), z.real, axes).real;
}

}  // namespace

void addFourier(OperatorTable& table) {
  addComplexOperators(table);
  table.add("_fft_c2c", complexToComplex);
  table.add("_fft_r2c", realToComplex);
  table.add("_fft_c2r", complexToReal);
}

}  // namespace ferrule::ops

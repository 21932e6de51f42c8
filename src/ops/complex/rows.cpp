// The operators that take or give complex tensors. Most run their row of the main table on each
// part.
#include <cmath>

#include "ops/complex/complex_call.h"

namespace ferrule::ops {
namespace {

using ComplexLowering = std::function<Results(const ComplexCall&)>;
using Part = ComplexCall::Part;

/// For operators that move, add up or drop elements of these arguments, and never multiply them.
Results linear(const ComplexCall& call) {
  const auto on = [&](Part part) {
    std::map<Call::Name, Part> parts;
    for (const Call::Name name : {"self", "a", "b", "inp", "other", "tensors", "src", "source",
                                  "weight", "value", "values", "fill_value", "s", "grad_in"}) {
      parts.emplace(name, part);
    }
    return call.lowerOnParts(parts);
  };
  std::vector<Tensor> results = on(&Complex::real);
  const std::vector<Tensor> imaginary = on(&Complex::imaginary);
  for (size_t result = 0; result < results.size(); ++result) {
    // A cast to a real dtype drops the imaginary part, unless it is to Bool.
    if (call.isResultComplex(result)) {
      results[result] = Complex{results[result], imaginary[result]}.pairs();
    } else if (results[result].dtype() == DType::Bool) {
      results[result] = results[result] | imaginary[result];
    }
  }
  return results;
}

/// For factories whose elements are real.
Tensor realValued(const ComplexCall& call) {
  const Tensor x = call.lowerOnParts({{"self", &Complex::real}}).front();
  return call.isResultComplex() ? Complex::ofReal(x).pairs() : x;
}

/// For products of `self` and another argument.
ComplexLowering bilinear(Call::Name right) {
  return [right](const ComplexCall& call) {
    const auto of = [&](Part first, Part second) {
      return call.lowerOnParts({{"self", first}, {right, second}}).front();
    };
    constexpr Part kReal = &Complex::real;
    constexpr Part kImaginary = &Complex::imaginary;
    return Complex{of(kReal, kReal) - of(kImaginary, kImaginary),
                   of(kReal, kImaginary) + of(kImaginary, kReal)}
        .pairs();
  };
}

/// As in eager, even a factor of 1 is multiplied out, so an infinite part makes the other NaN.
ComplexLowering scaledSum(Call::Name first, Call::Name second, double sign) {
  return [=](const ComplexCall& call) {
    const Complex term = call.operand(second);
    const Complex alpha = call.onPairs().has("alpha") ? call.operand("alpha")
                                                      : Complex::ofReal(term.real.full(1.0, {}));
    const Complex factor = alpha.each([&](const Tensor& part) { return part * sign; });
    return (call.operand(first) + term * factor).pairs();
  };
}

Tensor divide(const ComplexCall& call) {
  if (call.onPairs().has("rounding_mode")) refuse("complex numbers cannot be rounded");
  return (call.operand("self") / call.operand("other")).pairs();
}

Complex reciprocal(const Complex& z) { return Complex::ofReal(z.real.full(1.0, {})) / z; }

Complex squareRoot(const ComplexCall& call, const Complex& z) {
  const Tensor large = sqrt(abs(z.real) / 2 + call.magnitude(z) / 2);
  const Tensor steep = isInfinite(z.imaginary);
  const Tensor small =
      select(steep, large, select(equal(large, 0), 0, abs(z.imaginary) / (2 * large)));
  const Tensor left = less(z.real, 0);
  const Tensor height = select(steep, HUGE_VAL, select(left, large, small));
  return {select(steep, HUGE_VAL, select(left, small, large)),
          map(ScalarOp::CopySign, {height, z.imaginary})};
}

Tensor power(const ComplexCall& call) {
  const Complex z = call.operand("self");
  const std::optional<double> exponent = call.onPairs().asNumber("exponent");
  if (exponent == 0) return Complex::ofReal(z.real.full(1.0, z.sizes())).pairs();
  if (exponent == 1) return z.pairs();
  if (exponent == 2) return (z * z).pairs();
  if (exponent == 3) return (z * z * z).pairs();
  if (exponent == -1) return reciprocal(z).pairs();
  if (exponent == -2) return reciprocal(z * z).pairs();
  if (exponent == 0.5) return squareRoot(call, z).pairs();
  refuse("a complex base is supported only with the exponents -2, -1, 0, 0.5, 1, 2 and 3");
}

/// In two steps, since the magnitude may overflow where the parts do not.
Complex exponential(const ComplexCall& /*call*/, const Complex& z) {
  const Tensor half = exp(z.real / 2);
  const Complex result = fromPolar(half, z.imaginary).each([&](const Tensor& part) {
    return select(equal(z.real, -HUGE_VAL), 0, part * half);
  });
  const Tensor unbounded = equal(z.real, HUGE_VAL) & isNan(result.real);
  return {select(unbounded, HUGE_VAL, result.real),
          select(equal(z.imaginary, 0), z.imaginary, result.imaginary)};
}

Tensor angle(const Complex& z) { return map(ScalarOp::Atan2, {z.imaginary, z.real}); }

Complex logarithm(const ComplexCall& call, const Complex& z) {
  return {log(call.magnitude(z)), angle(z)};
}

Complex direction(const ComplexCall& call, const Complex& z) {
  const Tensor size = call.magnitude(z);
  return z.each([&](const Tensor& part) { return select(equal(size, 0), 0, part / size); });
}

ComplexLowering unary(Complex (*function)(const ComplexCall&, const Complex&)) {
  return
      [function](const ComplexCall& call) { return function(call, call.operand("self")).pairs(); };
}

Tensor areEqual(const ComplexCall& call) {
  const DType common = call.promotedType("self", "other");
  const Complex a = call.operand("self", common);
  const Complex b = call.operand("other", common);
  return equal(a.real, b.real) & equal(a.imaginary, b.imaginary);
}

/// `combine` joins what the real operator says of each part.
ComplexLowering predicate(ScalarOp combine) {
  return [combine](const ComplexCall& call) {
    return map(combine, {call.lowerOnParts({{"self", &Complex::real}}).front(),
                         call.lowerOnParts({{"self", &Complex::imaginary}}).front()});
  };
}

class ComplexTable {
 public:
  ComplexTable() {
    addLinearOperators();
    addArithmetic();
    add("view_as_real view_as_real_copy view_as_complex view_as_complex_copy complex polar "
        "_fft_r2c _fft_c2r _fft_c2c ferrule.assign ferrule.read",
        [](const ComplexCall& call) { return call.realRow()(call.onPairs()); });
    add("ones ones_like new_ones eye eye.m", realValued);
    add("eq.Tensor eq.Scalar prims.eq", areEqual);
    add("ne.Tensor ne.Scalar prims.ne", [](const ComplexCall& call) { return ~areEqual(call); });
    add("isnan isinf", predicate(ScalarOp::Or));
    add("isfinite prims.isfinite", predicate(ScalarOp::And));
  }

  const ComplexLowering& row(const std::string& op) const {
    const auto found = rows_.find(op);
    if (found == rows_.end()) refuse("complex tensors are not supported here");
    return found->second;
  }

 private:
  void add(std::string_view names, const ComplexLowering& lowering) {
    OperatorTable spelled;
    spelled.add(names, {});
    for (const auto& [name, unused] : spelled.rows()) rows_.emplace(name, lowering);
  }

  void addLinearOperators() {
    add("alias alias_copy detach detach_copy clone lift_fresh lift_fresh_copy prims.clone "
        "prims.view_of _to_copy prims.convert_element_type copy view view_copy _unsafe_view "
        "reshape prims.reshape squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim "
        "squeeze_copy.dims unsqueeze unsqueeze_copy prims.squeeze prims.collapse "
        "prims.collapse_view prims.split_dim expand expand_copy prims.broadcast_in_dim permute "
        "permute_copy prims.transpose transpose.int transpose_copy.int t t_copy slice.Tensor "
        "slice_copy.Tensor select.int select_copy.int diagonal diagonal_copy as_strided "
        "as_strided_copy split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy "
        "unbind.int unbind_copy.int flip prims.rev repeat roll unfold unfold_copy",
        linear);
    add("cat prims.cat slice_scatter select_scatter diagonal_scatter as_strided_scatter "
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d tril triu where.self prims.where masked_fill.Scalar "
        "masked_fill.Tensor embedding index_select gather take index.Tensor _unsafe_index.Tensor "
        "index_put _unsafe_index_put scatter.src scatter.value scatter_add index_copy index_add "
        "masked_scatter put unfold_backward",
        linear);
    add("zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided "
        "empty_permuted new_empty new_empty_strided full full_like new_full fill.Scalar "
        "fill.Tensor scalar_tensor neg prims.neg _neg_view _neg_view_copy sum sum.dim_IntList "
        "prims.sum mean mean.dim cumsum",
        linear);
  }

  void addArithmetic() {
    add("add.Tensor add.Scalar prims.add", scaledSum("self", "other", 1));
    add("sub.Tensor sub.Scalar prims.sub", scaledSum("self", "other", -1));
    add("rsub.Tensor rsub.Scalar", scaledSum("other", "self", -1));
    add("mul.Tensor mul.Scalar prims.mul", [](const ComplexCall& call) {
      return (call.operand("self") * call.operand("other")).pairs();
    });
    add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims.div", divide);
    add("mm bmm", bilinear("mat2"));
    add("matmul", bilinear("other"));
    add("mv", bilinear("vec"));
    add("dot", bilinear("tensor"));
    add("pow.Tensor_Scalar", power);
    add("_conj _conj_copy _conj_physical",
        [](const ComplexCall& call) { return call.operand("self").conjugate().pairs(); });
    add("reciprocal prims.reciprocal",
        [](const ComplexCall& call) { return reciprocal(call.operand("self")).pairs(); });
    add("sqrt prims.sqrt", unary(squareRoot));
    add("exp prims.exp", unary(exponential));
    add("log prims.log", unary(logarithm));
    add("sgn", unary(direction));
    add("abs prims.abs",
        [](const ComplexCall& call) { return call.magnitude(call.operand("self")); });
    add("angle", [](const ComplexCall& call) { return angle(call.operand("self")); });
  }

  std::map<std::string, ComplexLowering> rows_;
};

}  // namespace

Results lowerComplex(Call& call, const ParsedGraph::Call& text, const ComplexTensors& complex) {
  static const ComplexTable table;
  return table.row(text.op)(ComplexCall(call, text, complex));
}

void addComplexOperators(OperatorTable& table) {
  table.add(
      "view_as_real view_as_real_copy view_as_complex view_as_complex_copy _conj _conj_copy "
      "_conj_physical",
      [](Call& call) { return call.tensor("self"); });
  table.add("_neg_view _neg_view_copy", [](Call& call) {
    if (call.dtype() == DType::Bool) refuse("bool cannot be negated");
    return -call.operand("self");
  });
  table.add("complex",
            [](Call& call) { return Complex{call.operand("real"), call.operand("imag")}.pairs(); });
  table.add("polar", [](Call& call) {
    return fromPolar(call.operand("abs"), call.operand("angle")).pairs();
  });
}

}  // namespace ferrule::ops

#include "ops/complex/complex_call.h"

#include <algorithm>

#include "ops/promotion.h"

namespace ferrule::ops {
namespace {

/// Graph text writes a complex number as the list of its parts.
std::optional<std::pair<double, double>> asComplexNumber(const Literal& literal) {
  const auto* list = literal.as<Literal::List>();
  if (list == nullptr || list->size() != 2) return std::nullopt;
  const auto* real = list->front().as<double>();
  const auto* imaginary = list->back().as<double>();
  if (real == nullptr || imaginary == nullptr) return std::nullopt;
  return std::pair(*real, *imaginary);
}

}  // namespace

/// A call of the main table that is not in the text, as a graph of its own.
class ComplexCall::RealCall {
 public:
  RealCall(const ParsedGraph::Call& origin, const std::string& op) {
    text_.line = origin.line;
    text_.op = op;
    text_.source = origin.source;
  }

  Literal operand(const Tensor& tensor) {
    return {declare(tensor.dtype(), tensor.sizes(), tensor.value())};
  }
  void addArgument(ParsedGraph::Argument argument) {
    text_.arguments.push_back(std::move(argument));
  }
  void addResult(DType dtype, const Shape& sizes) {
    text_.results.emplace_back(declare(dtype, sizes, nullptr));
  }

  std::vector<Tensor> lower(GraphBuilder& builder) const {
    Call call(builder, graph_, text_, values_);
    std::vector<Tensor> results = operatorTable().rows().at(text_.op)(call).tensors;
    call.refuseUnreadArguments();
    for (size_t result = 0; result < results.size(); ++result) {
      results[result] = results[result].cast(call.dtype(result)).broadcast(call.sizes(result));
    }
    return results;
  }

 private:
  TensorId declare(DType dtype, const Shape& sizes, Value value) {
    graph_.tensors.push_back({std::string(name(dtype)), sizes});
    values_.push_back(value);
    return {values_.size() - 1};
  }

  ParsedGraph graph_;
  ParsedGraph::Call text_;
  std::vector<Value> values_;
};

bool ComplexCall::isResultComplex(size_t result) const {
  const std::optional<TensorId>& id = text_.results.at(result);
  return id && complex_.contains(*id);
}

const Literal& ComplexCall::literal(Call::Name name) const {
  call_.isTensor(name);  // which requires it, and counts as reading it
  return std::ranges::find(text_.arguments, name, &ParsedGraph::Argument::name)->value;
}

Complex ComplexCall::partsOf(const Literal& literal, const Tensor& tensor) const {
  return complex_.occurIn(literal) ? Complex::ofPairs(tensor) : Complex::ofReal(tensor);
}

Complex ComplexCall::operand(Call::Name name, DType dtype) const {
  if (const auto number = asComplexNumber(literal(name))) {
    GraphBuilder& builder = call_.builder();
    return {{builder, builder.constant(number->first, dtype, {})},
            {builder, builder.constant(number->second, dtype, {})}};
  }
  if (!call_.isTensor(name)) return Complex::ofReal(call_.tensor(name, dtype));
  const auto cast = [&](const Tensor& part) { return part.cast(dtype); };
  return partsOf(literal(name), call_.tensor(name)).each(cast);
}

DType ComplexCall::promotedType(Call::Name first, Call::Name second) const {
  const auto describe = [&](Call::Name name) -> Promotable {
    if (!call_.isTensor(name)) return {DType::F32, Priority::Number};
    const Tensor part = partsOf(literal(name), call_.tensor(name)).real;
    return {part.dtype(), part.rank() > 0 ? Priority::Tensor : Priority::RankZero};
  };
  const DType dtype = promote(describe(first), describe(second));
  if (isHalf(dtype)) refuse("complex numbers of half precision are not supported");
  return dtype;
}

const Lowering& ComplexCall::realRow() const { return operatorTable().rows().at(text_.op); }

Literal ComplexCall::partOf(Call::Name name, Part part, RealCall& real) const {
  const Literal& whole = literal(name);
  const bool isReal = part == &Complex::real;
  if (const auto number = asComplexNumber(whole)) return {isReal ? number->first : number->second};
  if (call_.isTensor(name)) return real.operand(partsOf(whole, call_.tensor(name)).*part);
  const auto* list = whole.as<Literal::List>();
  if (list == nullptr) return isReal || !call_.has(name) ? whole : Literal{0.0};
  Literal::List parts;
  for (const Tensor& tensor : call_.tensors(name)) {
    parts.push_back(real.operand(partsOf(list->at(parts.size()), tensor).*part));
  }
  return {std::move(parts)};
}

std::vector<Tensor> ComplexCall::lowerOnParts(const std::map<Call::Name, Part>& parts) const {
  RealCall real(text_, text_.op);
  for (auto argument : text_.arguments) {
    const Call::Name name = argument.name;
    if (const auto part = parts.find(name); part != parts.end()) {
      argument.value = partOf(name, part->second, real);
    } else if (complex_.occurIn(argument.value)) {
      refuse("a complex ", name, " is not supported");
    } else if (call_.isTensor(name)) {
      argument.value = real.operand(call_.tensor(name));
    } else if (auto* list = std::get_if<Literal::List>(&argument.value.value)) {
      const auto isTensor = [](const Literal& item) { return item.as<TensorId>() != nullptr; };
      if (std::ranges::any_of(*list, isTensor)) {
        list->clear();
        for (const auto& index : call_.optionalTensors(name)) {
          list->push_back(index ? real.operand(*index) : Literal());
        }
      }
    }
    real.addArgument(std::move(argument));
  }
  for (size_t result = 0; result < call_.resultCount(); ++result) {
    const Shape& sizes = call_.sizes(result);
    real.addResult(call_.dtype(result),
                   {sizes.begin(), sizes.end() - (isResultComplex(result) ? 1 : 0)});
  }
  return real.lower(call_.builder());
}

Tensor ComplexCall::magnitude(const Complex& z) const {
  RealCall real(text_, "aten.hypot.default");
  real.addArgument({"self", false, real.operand(z.real)});
  real.addArgument({"other", false, real.operand(z.imaginary)});
  real.addResult(z.real.dtype(), z.sizes());
  return real.lower(call_.builder()).front();
}

}  // namespace ferrule::ops

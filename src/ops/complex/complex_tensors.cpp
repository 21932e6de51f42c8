#include "ops/complex/complex_tensors.h"

#include <algorithm>

namespace ferrule::ops {

ComplexTensors::ComplexTensors(ParsedGraph& parsed) {
  for (size_t position = 0; position < parsed.tensors.size(); ++position) {
    ParsedGraph::Tensor& tensor = parsed.tensors[position];
    if (tensor.dtypeName != "c64" && tensor.dtypeName != "c128") continue;
    positions_.insert(position);
    tensor.dtypeName = name(tensor.dtypeName == "c64" ? DType::F32 : DType::F64);
    tensor.sizes.emplace_back(2);
  }
  const auto countInParts = [&](TensorId id, Shape& strides) {
    if (!contains(id)) return;
    for (Expr& stride : strides) stride = 2 * stride;
    strides.emplace_back(1);
  };
  for (auto& input : parsed.inputs) countInParts(input.tensor, input.strides);
  for (auto& output : parsed.outputs) countInParts(output.tensor, output.strides);
}

bool ComplexTensors::occurIn(const Literal& literal) const {
  if (const auto* id = literal.as<TensorId>()) return contains(*id);
  const auto* list = literal.as<Literal::List>();
  return list != nullptr &&
         std::ranges::any_of(*list, [&](const Literal& item) { return occurIn(item); });
}

bool ComplexTensors::occurIn(const ParsedGraph::Call& text) const {
  return std::ranges::any_of(text.results, [&](const auto& id) { return id && contains(*id); }) ||
         std::ranges::any_of(text.arguments, [&](const auto& item) { return occurIn(item.value); });
}

void ComplexTensors::declare(const ParsedGraph& parsed, Signature& signature) const {
  for (size_t input = 0; input < parsed.inputs.size(); ++input) {
    if (contains(parsed.inputs[input].tensor)) signature.complexInputs.push_back(input);
  }
  for (size_t output = 0; output < parsed.outputs.size(); ++output) {
    if (contains(parsed.outputs[output].tensor)) signature.complexOutputs.push_back(output);
  }
}

}  // namespace ferrule::ops

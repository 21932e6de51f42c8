#include "schema/cpp_signature.h"

#include <algorithm>
#include <array>
#include <utility>

namespace ferrule::schema {
namespace {

/// Any other capitalised name is itself in the namespace `at`.
constexpr auto kNames = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"int", "int64_t"},
    {"float", "double"},
    {"bool", "bool"},
    {"complex", "c10::complex<double>"},
    {"str", "::std::string_view"},
    {"SymInt", "c10::SymInt"},
    {"SymBool", "c10::SymBool"},
    {"SymFloat", "c10::SymFloat"},
    {"Any", "c10::IValue"},
});

std::string namedType(const std::string& name) {
  for (const auto& [schemaName, cppName] : kNames) {
    if (name == schemaName) return std::string(cppName);
  }
  if (const size_t dot = name.rfind('.'); dot != std::string::npos) {
    return "c10::intrusive_ptr<" + name.substr(dot + 1) + ">";
  }
  const bool variable = name.front() >= 'a' && name.front() <= 'z';
  return variable ? "c10::IValue" : "at::" + name;
}

bool isMask(const Type& type) { return type.size && type.elements.front().is("bool"); }

/// The type that holds a value, as a result does.
std::string owningType(const Type& type) {
  if (type.kind == Type::Kind::Named) return namedType(type.name);
  std::string inner;
  for (const Type& element : type.elements) {
    inner += (inner.empty() ? "" : ",") + owningType(element);
  }
  if (isMask(type)) return "::std::array<bool," + std::to_string(*type.size) + ">";
  if (type.isList()) return "::std::vector<" + inner + ">";
  if (type.isOptional()) return "::std::optional<" + inner + ">";
  if (type.kind == Type::Kind::Tuple) return "::std::tuple<" + inner + ">";
  return type.name == "Dict" ? "c10::Dict<" + inner + ">" : "c10::IValue";
}

/// The type that refers to a list's elements, and any other type as it is held.
std::string borrowingType(const Type& type, CppStyle style) {
  if (!type.isList() || isMask(type)) return owningType(type);
  const Type& element = type.elements.front();
  if (element.is("int")) return "at::IntArrayRef";
  if (element.is("SymInt")) return "c10::SymIntArrayRef";
  if (element.is("Dimname")) return "at::DimnameList";
  if (element.is("Tensor")) {
    return style.structured ? "const at::ITensorListRef &" : "at::TensorList";
  }
  if (element.required().is("Tensor")) return "const c10::List<" + owningType(element) + "> &";
  return "at::ArrayRef<" + owningType(element) + ">";
}

std::string resultType(const Argument& result, CppStyle style) {
  if (!result.type.is("Tensor") || !result.isWritten()) return owningType(result.type);
  return style.constMutableTensors ? "const at::Tensor &" : "at::Tensor &";
}

bool isOutVariant(const Schema& schema) {
  return std::ranges::any_of(schema.arguments, [](const Argument& argument) {
    return argument.keywordOnly && argument.isWritten();
  });
}

}  // namespace

std::string cppArgumentType(const Argument& argument, CppStyle style) {
  const Type& type = argument.type;
  const Type& required = type.required();
  if (required.is("Tensor") && argument.isWritten() && !style.constMutableTensors) {
    return "at::Tensor &";
  }
  if (required.is("Tensor") || required.is("Scalar")) return "const " + owningType(type) + " &";
  if (!type.isOptional()) return borrowingType(type, style);
  if (required.isList() && required.elements.front().is("int")) return "at::OptionalIntArrayRef";
  if (required.isList() && required.elements.front().is("SymInt")) {
    return "at::OptionalSymIntArrayRef";
  }
  return "::std::optional<" + borrowingType(required, style) + ">";
}

std::string cppResultType(const Schema& schema, CppStyle style) {
  if (schema.results.empty()) return "void";
  std::string types;
  for (const Argument& result : schema.results) {
    types += (types.empty() ? "" : ",") + resultType(result, style);
  }
  return schema.results.size() == 1 ? types : "::std::tuple<" + types + ">";
}

std::string cppSignature(const Schema& schema, CppStyle style) {
  const std::string name =
      schema.name.substr(schema.name.rfind(':') + 1) + (isOutVariant(schema) ? "_out" : "");
  if (schema.variadicArguments || schema.variadicResults) {  // only a boxed kernel can serve these
    return "void " + name + "(const c10::OperatorHandle & op, torch::jit::Stack * stack)";
  }
  std::string arguments;
  for (const Argument& argument : schema.arguments) {
    if (!arguments.empty()) arguments += ", ";
    arguments += cppArgumentType(argument, style) + " " + argument.name;
  }
  return cppResultType(schema, style) + " " + name + "(" + arguments + ")";
}

}  // namespace ferrule::schema

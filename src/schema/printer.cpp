#include <algorithm>

#include "schema/defaults.h"
#include "schema/schema.h"
#include "support/text.h"

namespace ferrule::schema {
namespace {

/// Torch keeps some declared types only as the type that carries them.
std::string registeredName(const std::string& name) {
  if (name == "Dimname") return "str";
  if (name == "DeviceIndex" || name == "ConstQuantizerPtr") return "int";
  return name == "None" ? "NoneType" : name;
}

std::string annotation(const std::optional<Alias>& alias) {
  if (!alias) return "";
  std::string text = "(" + join(alias->before, "|") + (alias->written ? "!" : "");
  if (alias->after != alias->before) text += " -> " + join(alias->after, "|");
  return text + ")";
}

std::string brackets(const Type& list) {
  return list.size ? "[" + std::to_string(*list.size) + "]" : "[]";
}

/// A list of several equal ints is printed as one of them.
std::string printDefault(const Type& type, const std::string& value) {
  const size_t comma = value.find(',');
  if (!type.isList() || !type.elements.front().is("int") || comma == std::string::npos) {
    return value;
  }
  const std::string first = value.substr(1, comma - 1);
  const size_t count = std::ranges::count(value, ',') + 1;
  const bool repeats =
      value.size() == count * (first.size() + 2) && value == repeatedList(first, count);
  return repeats ? first : value;
}

void addItem(std::string& list, const std::string& item) {
  if (!list.empty()) list += ", ";
  list += item;
}

}  // namespace

std::string toString(const Type& type) {
  if (type.kind == Type::Kind::Named) return registeredName(type.name);
  std::string inner;
  for (const Type& element : type.elements) addItem(inner, toString(element));
  if (type.isOptional()) return inner + "?";
  if (type.isList()) return inner + brackets(type);
  return type.name + "(" + inner + ")";
}

std::string annotatedType(const Argument& argument) {
  const Type& type = argument.type.required();
  const std::string text = type.isList() ? toString(type.elements.front()) +
                                               annotation(argument.elementAlias) + brackets(type)
                                         : toString(type);
  return text + annotation(argument.alias) + (argument.type.isOptional() ? "?" : "");
}

std::string toString(const Argument& argument) {
  std::string text = annotatedType(argument);
  if (!argument.name.empty()) text += " " + argument.name;
  if (argument.defaultValue) text += "=" + printDefault(argument.type, *argument.defaultValue);
  return text;
}

std::string toString(const Schema& schema) {
  std::string arguments;
  bool keywordOnly = false;
  for (const Argument& argument : schema.arguments) {
    if (argument.keywordOnly && !keywordOnly) addItem(arguments, "*");
    keywordOnly = argument.keywordOnly;
    addItem(arguments, toString(argument));
  }
  if (schema.variadicArguments) addItem(arguments, "...");

  std::string results;
  for (const Argument& result : schema.results) addItem(results, toString(result));
  if (schema.variadicResults) addItem(results, "...");
  // A lone tuple would read as several results.
  if (schema.results.size() + (schema.variadicResults ? 1 : 0) != 1 || results.starts_with('(')) {
    results = "(" + results + ")";
  }
  return schema.fullName() + "(" + arguments + ") -> " + results;
}

}  // namespace ferrule::schema

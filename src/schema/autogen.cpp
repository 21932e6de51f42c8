#include "schema/autogen.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"

namespace ferrule::schema {
namespace {

constexpr auto kTensorOptions =
    std::to_array<std::string_view>({"dtype", "layout", "device", "pin_memory"});

const std::optional<Alias>& aliasOf(const Argument& argument) {
  return argument.alias ? argument.alias : argument.elementAlias;
}

bool isWritten(const Argument& argument) { return argument.isWritten(); }
bool holdsTensors(const Argument& argument) { return argument.type.innermost().is("Tensor"); }

Argument plain(Argument argument) {
  argument.alias.reset();
  argument.elementAlias.reset();
  return argument;
}

/// `add_` or `__iand__`
bool isInPlace(const Schema& schema) {
  const std::string name = schema.name.substr(schema.name.rfind(':') + 1);
  const bool named = name.starts_with("__") ? name.starts_with("__i") : name.ends_with('_');
  return named && !schema.arguments.empty() && schema.arguments.front().isWritten();
}

/// Without annotations, out arguments, and the options that an out argument would fix.
std::vector<Argument> functionalArguments(const Schema& base) {
  std::vector<Argument> arguments;
  for (const Argument& argument : base.arguments) {
    if (!argument.keywordOnly || !argument.isWritten()) arguments.push_back(plain(argument));
  }
  const auto options =
      std::ranges::search(arguments, kTensorOptions, [](const Argument& argument, auto name) {
        return argument.keywordOnly && argument.name == name;
      });
  arguments.erase(options.begin(), options.end());
  return arguments;
}

/// Whatever `base` writes and does not return becomes a result.
void makeFunctional(const Schema& base, Schema& variant) {
  if (std::ranges::none_of(base.arguments, isWritten)) {
    throw InvalidInput(concat("cannot generate ", variant.fullName(),
                              ": it is no out variant, and ", base.fullName(),
                              " writes to no argument"));
  }
  variant.arguments = functionalArguments(base);
  for (const Argument& result : base.results) variant.results.push_back(plain(result));
  for (const Argument& argument : base.arguments) {
    const auto returnsIt = [&](const Argument& result) {
      return aliasOf(result) && aliasOf(result)->before == aliasOf(argument)->before;
    };
    if (argument.isWritten() && std::ranges::none_of(base.results, returnsIt)) {
      variant.results.push_back({.name = argument.name + "_out", .type = argument.type});
    }
  }
}

/// The write to `self` moves to a new argument.
void makeOutFromInPlace(const Schema& base, Schema& variant) {
  Argument out = base.arguments.front();
  out.name = "out";
  out.keywordOnly = true;
  variant.arguments = base.arguments;
  variant.arguments.front() = plain(base.arguments.front());
  variant.arguments.push_back(std::move(out));
  variant.results = base.results;
}

/// The first letter from `from` on that names no alias set of `schema`.
char freeSet(const Schema& schema, char from) {
  for (char letter = from; letter <= 'z'; ++letter) {
    const auto usesIt = [&](const Argument& argument) {
      return aliasOf(argument) && aliasOf(argument)->before.contains(std::string(1, letter));
    };
    if (std::ranges::none_of(schema.arguments, usesIt)) return letter;
  }
  throw InvalidInput(concat(schema.fullName(), " has too many results for an out variant"));
}

/// Each result that holds tensors becomes an argument. They are returned if all are plain tensors.
void makeOut(const Schema& base, Schema& variant) {
  if (std::ranges::none_of(base.results, holdsTensors)) {
    throw InvalidInput(concat("cannot generate ", variant.fullName(), ": ", base.fullName(),
                              " returns no tensor"));
  }
  const bool mutates = std::ranges::any_of(base.arguments, isWritten);
  variant.arguments = mutates ? base.arguments : functionalArguments(base);
  const bool onlyTensors = std::ranges::all_of(
      base.results, [](const Argument& result) { return result.type.is("Tensor"); });
  char letter = 'a';
  for (size_t index = 0; index < base.results.size(); ++index) {
    const Argument& result = base.results[index];
    letter = freeSet(base, letter);
    const std::string set(1, letter++);
    if (!holdsTensors(result)) {
      variant.results.push_back(result);
      continue;
    }
    Argument out{.type = result.type};
    (result.type.required().isList() ? out.elementAlias : out.alias) = Alias{{set}, {set}, true};
    if (onlyTensors) variant.results.push_back(out);
    out.name = base.results.size() == 1 ? "out" : "out" + std::to_string(index);
    out.keywordOnly = true;
    variant.arguments.push_back(std::move(out));
  }
}

}  // namespace

Schema generatedVariant(const Schema& base, std::string_view name) {
  Schema variant;
  try {
    variant = parseSchema(concat(name, "() -> ()"));
  } catch (const InvalidInput&) {
    throw InvalidInput("expected the names of operators after autogen, such as add.Scalar_out");
  }
  if (variant.name.find(':') == std::string::npos) {
    variant.name.insert(0, base.name, 0, base.name.rfind(':') + 1);
  }
  if (variant.overload != "out" && !variant.overload.ends_with("_out")) {
    makeFunctional(base, variant);
  } else if (isInPlace(base)) {
    makeOutFromInPlace(base, variant);
  } else {
    makeOut(base, variant);
  }
  return variant;
}

}  // namespace ferrule::schema

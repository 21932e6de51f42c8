#include "compiler/schema_queries.h"

#include "schema/autogen.h"
#include "schema/changes.h"
#include "schema/cpp_signature.h"
#include "support/error.h"

namespace ferrule {
namespace {

using schema::parseSchema;

std::string row(std::initializer_list<std::string_view> fields) {
  std::string text;
  for (const std::string_view field : fields) text.append(field).push_back('\t');
  text.back() = '\n';
  return text;
}

std::string_view flag(bool value) { return value ? "1" : ""; }

std::string read(std::string_view text, std::string_view variant, schema::CppStyle style) {
  schema::Schema parsed = parseSchema(text);
  if (!variant.empty()) parsed = generatedVariant(parsed, variant);
  return row({toString(parsed), cppSignature(parsed, style)});
}

std::string changes(std::string_view before, std::string_view after) {
  std::string rows;
  for (const schema::Change& change : compare(parseSchema(before), parseSchema(after))) {
    const auto [python, savedGraphs, cppKernels] = change.breaks;
    rows += row({toString(change.kind), change.argument, change.description, flag(python),
                 flag(savedGraphs), flag(cppKernels)});
  }
  return rows;
}

std::string argumentRow(std::string_view role, const schema::Argument& argument) {
  const std::optional<int> size = argument.type.required().size;
  const schema::Alias alias = argument.alias.value_or(schema::Alias{});
  return row({role, argument.name, toString(argument.type), size ? std::to_string(*size) : "",
              argument.defaultValue.value_or(""), flag(argument.keywordOnly),
              flag(argument.alias || argument.elementAlias), flag(argument.isWritten()),
              join(alias.before, "|"), join(alias.after, "|")});
}

std::string fields(std::string_view text) {
  const schema::Schema parsed = parseSchema(text);
  std::string rows = row(
      {parsed.name, parsed.overload, flag(parsed.variadicArguments), flag(parsed.variadicResults)});
  for (const auto& argument : parsed.arguments) rows += argumentRow("argument", argument);
  for (const auto& result : parsed.results) rows += argumentRow("result", result);
  return rows;
}

}  // namespace

std::string querySchemas(std::string_view question, std::span<const std::string_view> operands) {
  if (question == "read" && operands.size() == 4) {
    return read(operands[0], operands[1],
                {.constMutableTensors = !operands[2].empty(), .structured = !operands[3].empty()});
  }
  if (question == "compare" && operands.size() == 2) return changes(operands[0], operands[1]);
  if (question == "fields" && operands.size() == 1) return fields(operands[0]);
  throw InvalidInput(
      concat("there is no question '", question, "' with ", operands.size(), " operands"));
}

}  // namespace ferrule

#include "ops/drift.h"

#include <algorithm>

#include "ops/call.h"

namespace ferrule::ops {
namespace {

/// Whether torch would have handed over just this value for an argument of `type`.
bool fits(const Literal& value, const schema::Type& type) {
  if (type.isOptional()) return value.as<std::monostate>() || fits(value, type.required());
  if (const auto* items = value.as<Literal::List>()) {
    return type.isList() && std::ranges::all_of(*items, [&](const Literal& item) {
             return fits(item, type.elements.front());
           });
  }
  return (value.as<TensorId>() && type.is("Tensor")) ||
         (value.as<Expr>() && (type.is("int") || type.is("SymInt"))) ||
         (value.as<double>() && type.is("float")) || (value.as<bool>() && type.is("bool")) ||
         (value.as<std::string>() && type.is("str"));
}

bool fitsKnown(const ParsedGraph::Argument& argument, const std::string& known) {
  const schema::Schema schema = schema::parseSchema(known);
  const auto old = std::ranges::find(schema.arguments, argument.name, &schema::Argument::name);
  return old != schema.arguments.end() && fits(argument.value, old->type);
}

/// python/ferrule/_drift.py keeps the same calls away from capture's own rules.
bool bearsOn(const schema::Change& change, const ParsedGraph::Call& call,
             const std::string& known) {
  using enum schema::ChangeKind;
  const auto argument =
      std::ranges::find(call.arguments, change.argument, &ParsedGraph::Argument::name);
  const bool given = argument != call.arguments.end();
  switch (change.kind) {
    case IntToSymInt:
    case SymIntToInt:
    case DefaultAdded:
    case ResultRenamed:
      return false;
    case ArgumentAdded:
      return given || change.breaks.python;
    case MadeOptional:
      return given && argument->value.as<std::monostate>() != nullptr;
    case ArgumentsReordered:
      return change.breaks.python;
    case TypeChanged:
      return change.breaks.python || !given || !fitsKnown(*argument, known);
    default:
      return true;
  }
}

std::vector<schema::Change> changesOf(const ParsedGraph::ChangedSchema& schemas) {
  try {
    return schema::compare(schema::parseSchema(schemas.known),
                           schema::parseSchema(schemas.installed));
  } catch (const InvalidInput&) {
    return {{schema::ChangeKind::TypeChanged, "", "in a way that Ferrule cannot read"}};
  }
}

}  // namespace

Drift::Drift(const ParsedGraph::ChangedSchema& schemas)
    : known_(schemas.known), installed_(schemas.installed), changes_(changesOf(schemas)) {}

void Drift::check(const ParsedGraph::Call& call) const {
  std::vector<std::string> reasons;
  for (const schema::Change& change : changes_) {
    if (bearsOn(change, call, known_)) reasons.push_back(change.description);
  }
  if (reasons.empty()) return;
  refuse("torch has changed its schema: ", join(reasons, "; "), "\nwas: ", known_,
         "\nnow: ", installed_);
}

}  // namespace ferrule::ops

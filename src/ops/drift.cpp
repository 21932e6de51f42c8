#include "ops/drift.h"

#include <algorithm>

#include "ops/call.h"

namespace ferrule::ops {
namespace {

/// python/ferrule/_drift.py keeps the same calls away from capture's own rules.
bool bearsOn(const schema::Change& change, const ParsedGraph::Call& call) {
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
    if (bearsOn(change, call)) reasons.push_back(change.description);
  }
  if (reasons.empty()) return;
  refuse("torch has changed its schema: ", join(reasons, "; "), "\nwas: ", known_,
         "\nnow: ", installed_);
}

}  // namespace ferrule::ops

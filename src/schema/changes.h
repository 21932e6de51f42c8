// How two schemas of one operator differ, and whom each difference affects.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "schema/schema.h"

namespace ferrule::schema {

enum class ChangeKind {
  ArgumentAdded,
  ArgumentRemoved,
  ArgumentRenamed,
  ArgumentsReordered,
  MadeOptional,
  MadeRequired,
  MadeKeywordOnly,
  MadePositional,
  IntToSymInt,
  SymIntToInt,
  TypeChanged,
  DefaultAdded,
  DefaultRemoved,
  DefaultChanged,
  AliasingChanged,
  ResultChanged,
  ResultRenamed,
};

/// "argument_added" and so on, as reports spell it.
std::string_view toString(ChangeKind kind);

/// What was written for the old schema, and may fail or mean something else under the new one.
struct Breaks {
  /// Calls with arguments by position or by name, which may use the names of the results.
  bool python = false;
  /// Recorded calls, which also rely on what the schema says about aliasing and symbolic sizes.
  bool savedGraphs = false;
  /// Kernels with the dispatcher's signature.
  bool cppKernels = false;
};

struct Change {
  ChangeKind kind = ChangeKind::ArgumentAdded;
  /// Its name in the new schema, or in the old one if it was removed. Empty for results and order.
  std::string argument;
  /// One line: "argument dim was made optional: int[1] -> int[1]?".
  std::string description;
  Breaks breaks;
};

/// Empty if the schemas mean the same. The names of operators and of alias sets do not count.
std::vector<Change> compare(const Schema& before, const Schema& after);

}  // namespace ferrule::schema

// A torch that Ferrule has never seen may declare an operator differently. A lowering then still
// holds for the calls that the schema which Ferrule knows could have stated.
#pragma once

#include <string>
#include <vector>

#include "ops/parser.h"
#include "schema/changes.h"

namespace ferrule::ops {

class Drift {
 public:
  explicit Drift(const ParsedGraph::ChangedSchema& schemas);

  /// Refuses a call that a change bears on, and shows both schemas.
  void check(const ParsedGraph::Call& call) const;

 private:
  std::string known_;
  std::string installed_;
  std::vector<schema::Change> changes_;
};

}  // namespace ferrule::ops

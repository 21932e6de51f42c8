// Runs a compiled program through the C interface. Every tensor ends at an inaccessible page, so a
// kernel that reads or writes past one crashes the test.
#pragma once

#include <random>

#include "kernel/target.h"
#include "reference.h"
#include "runtime/program.h"

namespace ferrule::test {

/// The tensors are dense, and F32, F64, I64, I32, I8 or Bool. A call that fails throws its message.
std::vector<Elements> run(const runtime::Program& program, const std::vector<Graph::Input>& specs,
                          const std::vector<Elements>& inputs, int threads);

/// For each knob that tuning has in this graph, one of its values.
std::string drawChoices(const Graph& graph, const Target& target, std::mt19937& random);

}  // namespace ferrule::test

// Runs a compiled program through the C interface. Every tensor ends at an inaccessible page, so a
// kernel that reads or writes past one crashes the test.
#pragma once

#include "reference.h"
#include "runtime/program.h"

namespace ferrule::test {

/// The tensors are dense, and F32, F64, I64, I32, I8 or Bool. A call that fails throws its message.
std::vector<Elements> run(const runtime::Program& program, const std::vector<Graph::Input>& specs,
                          const std::vector<Elements>& inputs, int threads);

}  // namespace ferrule::test

// Brings a function's body into the one form in which equal code prints as equal text.
#pragma once

#include <vector>

#include "kernel/ir.h"

namespace ferrule::kernel {

/// Drops what has no effect, puts the used `constants` first, in the order of their first use, and
/// numbers the registers from 0. Every id is below `registerCount`.
void cleanUp(Block& body, std::vector<Instruction> constants, size_t registerCount);

}  // namespace ferrule::kernel

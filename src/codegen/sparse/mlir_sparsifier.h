// Has MLIR's Sparsifier write the loops of a walk, and translates them to kernel IR. So they need
// no memrefs and no runtime library, and their loads and their body fuse like those of any kernel.
#pragma once

#include <memory>

#include "kernel/sparsifier.h"

namespace ferrule::codegen {

/// For one thread. It starts MLIR on first use, and solves each distinct problem once.
std::unique_ptr<kernel::Sparsifier> makeSparsifier();

}  // namespace ferrule::codegen

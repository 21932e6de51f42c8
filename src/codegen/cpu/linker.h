// Lays ELF objects out as one flat image, so that neither the compiler nor the runtime needs a
// system linker or loader.
#pragma once

#include <span>
#include <string>

#include "runtime/program.h"

namespace ferrule::codegen {

/// Fills in the bytes, and an entry for each of `entrySymbols`. Throws InternalError if the objects
/// import anything, hold writable data or depend on their address.
runtime::Image link(std::span<const std::string> objects,
                    std::span<const std::string> entrySymbols);

}  // namespace ferrule::codegen

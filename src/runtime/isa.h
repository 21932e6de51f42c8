// Which instruction sets this processor runs, so that wrong code is an error and not a SIGILL.
#pragma once

#include <span>
#include <string_view>

namespace ferrule::runtime {

/// Best first. "avx2" stands for all of x86-64-v3, and "avx512" for x86-64-v4.
std::span<const char* const> instructionSets();

/// Throws Failure unless `isa` is one of them.
void requireInstructionSet(std::string_view isa);

}  // namespace ferrule::runtime

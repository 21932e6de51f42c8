// Which instruction sets this processor runs, so that wrong code is an error and not a SIGILL.
#pragma once

#include <span>
#include <string_view>

namespace ferrule::runtime {

/// Best first. "avx2" stands for all of x86-64-v3, and "avx512" for x86-64-v4.
std::span<const char* const> instructionSets();

/// The extensions of those for narrow dot products, such as "avx512-vnni". Code for one is used in
/// place of that for the instruction set before its hyphen.
std::span<const char* const> extensions();

/// Throws Failure unless `isa` is in one of the two lists.
void requireInstructionSet(std::string_view isa);

}  // namespace ferrule::runtime

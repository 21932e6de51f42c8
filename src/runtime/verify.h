// Checks a program's references once, so that running it need not.
#pragma once

#include <string_view>

#include "runtime/program.h"

namespace ferrule::runtime {

/// Throws Failure if a reference is out of range or a field has no meaning.
void verify(const Program& program);

void verifySizeOps(std::span<const SizeOp> sizes, size_t symbols);

[[noreturn]] void failDamaged(std::string_view cause);

}  // namespace ferrule::runtime

#include "kernel/target.h"

#include <algorithm>
#include <array>

#include "support/error.h"

namespace ferrule {
namespace {

/// Both tables are in the order of `Isa`.
constexpr std::array<std::string_view, 3> kNames = {"avx2", "avx512", "neon"};
constexpr std::array<Target, 3> kTargets = {{
    {.isa = Isa::Avx2, .vectorBytes = 32, .vectorRegisters = 16},
    {.isa = Isa::Avx512, .vectorBytes = 64, .vectorRegisters = 32},
    {.isa = Isa::Neon, .vectorBytes = 16, .vectorRegisters = 32},
}};

}  // namespace

Target Target::of(Isa isa) { return kTargets.at(static_cast<size_t>(isa)); }

std::string_view name(Isa isa) { return kNames.at(static_cast<size_t>(isa)); }

Isa parseIsa(std::string_view text) {
  const auto* found = std::ranges::find(kNames, text);
  if (found == kNames.end()) {
    throw InvalidInput(concat("unknown instruction set '", text, "'; use one of ", join(kNames)));
  }
  return static_cast<Isa>(found - kNames.begin());
}

}  // namespace ferrule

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

struct Extended {
  std::string_view name;
  Isa isa;
  Extension extension;
};

constexpr std::array<Extended, 4> kExtended = {{
    {"avx2-vnni", Isa::Avx2, Extension::Int8},
    {"avx512-vnni", Isa::Avx512, Extension::Int8},
    {"avx512-bf16", Isa::Avx512, Extension::BF16},
    {"neon-dot", Isa::Neon, Extension::Int8},
}};

}  // namespace

Extension Target::nativeExtension() const {
  return name(*this) == name(isa) ? Extension::None : extension;
}

std::string_view name(const Target& target) {
  for (const Extended& known : kExtended) {
    if (known.isa == target.isa && known.extension == target.extension) return known.name;
  }
  return name(target.isa);
}

Target parseTarget(std::string_view text) {
  const auto* found = std::ranges::find(kExtended, text, &Extended::name);
  if (found == kExtended.end()) return Target::of(parseIsa(text));
  Target target = Target::of(found->isa);
  target.extension = found->extension;
  return target;
}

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

// What schedules and the code generator know about the processor.
#pragma once

#include <cstdint>
#include <string_view>

#include "graph/dtype.h"

namespace ferrule {

enum class Isa : uint8_t { Avx2, Avx512, Neon };

/// Dot products that only some processors of an instruction set have. Each has a name of its own,
/// such as "avx512-vnni".
enum class Extension : uint8_t { None, Int8, BF16 };

struct Target {
  Isa isa = Isa::Avx2;
  int vectorBytes = 32;
  int vectorRegisters = 16;
  Extension extension = Extension::None;

  static Target of(Isa isa);
  /// The extension, unless the instruction set has no such thing and the code must do without.
  Extension nativeExtension() const;
  int lanes(DType dtype) const { return vectorBytes / byteSize(dtype); }
};

/// "avx2", "avx512" or "neon".
std::string_view name(Isa isa);
/// Throws InvalidInput, listing the valid names.
Isa parseIsa(std::string_view text);

/// The name of the instruction set, with that of its extension if it has this one.
std::string_view name(const Target& target);
/// Throws InvalidInput.
Target parseTarget(std::string_view text);

}  // namespace ferrule

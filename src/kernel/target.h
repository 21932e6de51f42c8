// What schedules and the code generator know about the processor.
#pragma once

#include <cstdint>
#include <string_view>

#include "graph/dtype.h"

namespace ferrule {

enum class Isa : uint8_t { Avx2, Avx512, Neon };

struct Target {
  Isa isa = Isa::Avx2;
  int vectorBytes = 32;
  int vectorRegisters = 16;

  static Target of(Isa isa);
  int lanes(DType dtype) const { return vectorBytes / byteSize(dtype); }
};

/// "avx2", "avx512" or "neon".
std::string_view name(Isa isa);
/// Throws InvalidInput, listing the valid names.
Isa parseIsa(std::string_view text);

}  // namespace ferrule

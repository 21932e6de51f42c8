// What schedules and the code generator know about the processor.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "graph/dtype.h"

namespace ferrule {

enum class Isa : uint8_t { Avx2, Avx512, Neon };

/// Dot products that only some processors of an instruction set have. Each has a name of its own,
/// such as "avx512-vnni".
enum class Extension : uint8_t { None, Int8, BF16 };

/// A device that is reached through OpenCL or CUDA. The defaults are what nearly all GPUs offer.
struct Gpu {
  enum class Api : uint8_t { OpenCl, Cuda };
  Api api = Api::OpenCl;
  int threads = 256;       ///< the most in a group
  int localBytes = 32768;  ///< the memory that a group shares
  int units = 16;          ///< how many groups run side by side, at the least
  int lanes = 1;           ///< of F32 in one thread; above 1 if the device is really a CPU
  bool float64 = true;
  int architecture = 80;  ///< CUDA's compute capability, times ten
};

struct Target {
  Isa isa = Isa::Avx2;
  int vectorBytes = 32;
  int vectorRegisters = 16;
  Extension extension = Extension::None;
  /// If set, the fields above only shape the schedules that have no form for GPUs.
  std::optional<Gpu> gpu = std::nullopt;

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
/// Such a name; or "opencl" or "cuda", and then any fields of `Gpu`, as in "opencl threads=64
/// local=16384 units=8 lanes=1 float64=0". Throws InvalidInput.
Target parseTarget(std::string_view text);

}  // namespace ferrule

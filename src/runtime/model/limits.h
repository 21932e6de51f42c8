// The most that a .ferrule file may hold; docs/file-format.md lists the same.
#pragma once

#include <cstddef>

namespace ferrule::runtime {

constexpr size_t kMaxManifestBytes = size_t{64} << 20;
constexpr size_t kMaxProgramBytes = size_t{256} << 20;
constexpr size_t kMaxNameBytes = size_t{64} << 10;
constexpr size_t kMaxAxes = 64;
/// Of inputs, of outputs and of state tensors.
constexpr size_t kMaxPorts = 16384;
/// Of weights and of packings.
constexpr size_t kMaxWeights = 262144;
constexpr size_t kMaxVariants = 4096;
constexpr size_t kMaxInstructionSets = 16;

}  // namespace ferrule::runtime

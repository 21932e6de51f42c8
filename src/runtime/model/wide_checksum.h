// XXH3 with the vectors that running a model needs anyway, for the bulk of a file.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ferrule::runtime {

/// Equals `checksum`. Call it only if `instructionSets()` is not empty.
uint64_t wideChecksum(const uint8_t* bytes, size_t size);

}  // namespace ferrule::runtime

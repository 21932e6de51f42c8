// A libFuzzer target for the parser of graph text. Any exception but InvalidInput is a finding.
#include <cstdint>

#include "ops/parser.h"
#include "support/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    ferrule::ops::parseGraph({reinterpret_cast<const char*>(data), size});
  } catch (const ferrule::InvalidInput&) {
    return 0;
  }
  return 0;
}

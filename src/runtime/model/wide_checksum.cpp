// Every function below may use AVX2, so nothing that other files share may be included after the
// pragma. XXH_INLINE_ALL makes xxHash's functions private to this file.
#include "runtime/model/wide_checksum.h"

#include <cassert>
#include <climits>
#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#define XXH_VECTOR 2  // XXH_AVX2
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC target("avx2")
#endif
#endif

#include <xxhash.h>

namespace {

uint64_t hash(const uint8_t* bytes, size_t size) { return XXH3_64bits(bytes, size); }

}  // namespace

#if defined(__x86_64__) && defined(__clang__)
#pragma clang attribute pop
#endif

uint64_t ferrule::runtime::wideChecksum(const uint8_t* bytes, size_t size) {
  return hash(bytes, size);
}

// Arithmetic on sizes that fails instead of wrapping round.
#pragma once

#include <cstdint>

#include "runtime/failure.h"

namespace ferrule::runtime {

[[noreturn]] inline void failOverflow() {
  throw Failure(FERRULE_INVALID_ARGUMENT, "the tensors are too large: a size exceeds 64 bits");
}

inline int64_t checkedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) failOverflow();
  return sum;
}

inline int64_t checkedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) failOverflow();
  return product;
}

inline int64_t roundUp(int64_t value, int64_t multiple) {
  return checkedAdd(value, multiple - 1) / multiple * multiple;
}

}  // namespace ferrule::runtime

// Torch's type promotion. Most operators promote to their declared result; comparisons cannot.
#pragma once

#include <cstdint>

#include "graph/dtype.h"

namespace ferrule::ops {

/// An operand of lower priority counts only if it is of a higher kind: bool, integer, float.
enum class Priority : uint8_t { Number, RankZero, Tensor };

struct Promotable {
  DType dtype;
  Priority priority;
};

DType promote(Promotable a, Promotable b);

}  // namespace ferrule::ops

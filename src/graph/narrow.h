// Products whose operands are narrower than their sums.
//
// | Left        | Right | Sums |
// | U8 or I8    | I8    | I32  |
// | BF16 or F32 | BF16  | F32  |
//
// Their kernels read *words*: the four bytes of the right operand that are next to each other along
// the depth, and go into one lane of a sum. The depth is a multiple of `depthUnit`.
//
// Without VNNI, x86 adds byte products in 16 bits, where they could saturate. So an I8 right
// operand keeps a rule. Cut its depth into runs of 8, and each run into the places {0, 1, 4, 5} and
// {2, 3, 6, 7}: in each such set, the positive elements add up to at most `kMostByteSum`, and so do
// the magnitudes of the negative ones. The sums are then exact on every processor.
#pragma once

#include <cstdint>

#include "graph/dtype.h"

namespace ferrule {

/// What the user allows products with weights to be computed in.
enum class Precision : uint8_t { Model, BF16, Int8 };

inline constexpr int kMostByteSum = 128;
static_assert(UINT8_MAX * kMostByteSum <= INT16_MAX);

inline bool isNarrow(DType right) { return right == DType::I8 || right == DType::BF16; }

/// The elements of the right operand in a word; 1 unless it is narrow.
inline int wordElements(DType right) { return isNarrow(right) ? 4 / byteSize(right) : 1; }

inline int depthUnit(DType right) { return right == DType::I8 ? 8 : wordElements(right); }

inline DType sumType(DType right) {
  if (!isNarrow(right)) return right;
  return right == DType::I8 ? DType::I32 : DType::F32;
}

}  // namespace ferrule

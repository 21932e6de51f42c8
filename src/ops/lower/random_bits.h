// Random bits as a pure function of a seed and a position, so that they fuse like any arithmetic
// and do not depend on the threads. The generator is SplitMix64 (Steele, Lea and Flood, 2014).
#pragma once

#include "ops/call.h"

namespace ferrule::ops {

/// The numbers of one call. Each draw is independent of the earlier ones.
class RandomBits {
 public:
  /// Reads the arguments `seed` and `stream`, which capture adds to a random operator.
  RandomBits(Call& call, Shape sizes);

  /// All 64 bits, as I64. No two elements are equal.
  Tensor word();
  /// I64 in [0, range). The range counts as unsigned, and 0 stands for 2^64.
  Tensor below(const Tensor& range);
  /// Bool, true with this probability.
  Tensor chance(double probability);

  // `dtype` is F32 or F64.
  /// In [0, 1).
  Tensor uniform(DType dtype);
  /// In (0, 1), so that its logarithm is negative and finite.
  Tensor openUniform(DType dtype);
  Tensor normal(DType dtype);

 private:
  Tensor key_;
  Shape sizes_;
};

}  // namespace ferrule::ops

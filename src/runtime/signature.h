// Checks a call's inputs against what an entry was compiled for, and derives the call's sizes.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <span>
#include <vector>

#include "runtime/failure.h"
#include "runtime/program.h"

namespace ferrule::runtime {

/// The numbers of one call.
struct Sizes {
  std::vector<int64_t> symbols;  ///< the entry's, then the number of threads
  std::vector<int64_t> values;   ///< by SizeRef

  int64_t operator[](SizeRef size) const { return values[size]; }
  std::vector<int64_t> operator[](std::span<const SizeRef> sizes) const;

  /// Computes `values` from `symbols`.
  void evaluate(std::span<const SizeOp> operations);
};

/// Why inputs need another capture. It is returned, not thrown, since a host that holds several
/// captures tries them in turn at every call.
using Mismatch = std::optional<Failure>;

class Signature {
 public:
  /// The entry must be verified, and must outlive this.
  explicit Signature(const Entry& entry, bool isForGpu = false);

  const Entry& entry() const { return *entry_; }

  /// Fills `sizes`. Throws Failure for inputs that no capture of the same model would take.
  Mismatch match(std::span<const DLTensor> inputs, int threads, Sizes& sizes) const;

  /// Fills `sizes` so that the entry's strides suit copies of the inputs, or returns false if the
  /// inputs' sizes do not fit. A stride that may vary becomes the least that keeps the elements
  /// apart, unless its input fits as it is. With `padded`, every such stride is one more than that.
  bool chooseStrides(std::span<const DLTensor> inputs, bool padded, Sizes& sizes) const;

  /// Throws Failure if an input that is written may share memory with itself or another.
  void checkOverlap(std::span<const DLTensor> inputs) const;

  /// Sets a measured symbol, and the sizes that follow from it.
  void measure(size_t symbol, int64_t value, Sizes& sizes) const;
  /// Whether the output's layout is known only once something has been measured.
  bool isLate(size_t output) const { return lateOutputs_[output]; }

 private:
  /// Where a symbol's value is read.
  struct Source {
    size_t symbol = 0;
    size_t input = 0;
    size_t axis = 0;
  };

  void findLateSizes();
  Mismatch readSymbols(std::span<const DLTensor> inputs, int threads, Sizes& sizes) const;
  Mismatch matchStrideSymbols(std::span<const DLTensor> inputs) const;

  const Entry* entry_;
  bool isForGpu_;
  std::vector<Source> fromSizes_;
  std::vector<Source> fromStrides_;
  std::vector<size_t> measured_;
  std::vector<SizeRef> lateSizes_;
  std::vector<bool> lateOutputs_;
};

}  // namespace ferrule::runtime

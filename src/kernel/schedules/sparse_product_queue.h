// The terms of one row of a sparse product, copied side by side. A loop over each short row of the
// right operand would end in a mispredicted branch; a loop over the queue ends once.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// Contiguous elements. Their indices are I64 scalars.
class FlatArray {
 public:
  FlatArray(Builder& code, Reg pointer, DType dtype)
      : code_(&code), pointer_(pointer), dtype_(dtype) {}
  static FlatArray inScratch(Writer& writer, const Expr& elements, DType dtype);
  /// A stored vector whose stride is 1.
  static FlatArray of(Writer& writer, Value value);

  Reg pointer() const { return pointer_; }
  Reg at(Reg i) const { return code_->offset(pointer_, i, byteSize(dtype_)); }
  Reg load(Reg i, int lanes = 1) const { return code_->load({dtype_, lanes}, at(i)); }
  /// An element as I64.
  Reg index(Reg i) const { return code_->cast(load(i), DType::I64); }
  /// Casts the value, which may be a vector.
  void store(Reg i, Reg value) const { code_->store(code_->cast(value, dtype_), at(i)); }

 private:
  Builder* code_;
  Reg pointer_;
  DType dtype_;
};

class TermQueue {
 public:
  static constexpr DType kColumn = DType::I32;
  /// The most terms that it can hold.
  static constexpr int64_t kCapacity = 1024;
  /// Vectors may run this far past the end of an array with an element for each term.
  static constexpr int kSlack = 16;

  /// Takes the column and, if there are values, the value of one term. Returns the new count.
  using Visit = std::function<Reg(Reg column, Reg value, Reg count)>;
  /// The address that the visit of a column will use.
  using Locate = std::function<Reg(Reg column)>;
  struct Filled {
    Reg next;  ///< the first left entry whose terms are not in the queue
    Reg terms;
  };

  /// For a kernel whose anchor is a SparseProduct. It holds up to `capacity` terms.
  TermQueue(Writer& writer, bool withValues, Reg capacity);

  /// Replaces the contents by the terms of as many left entries from `first` up to `end` as fit.
  Filled fill(Reg first, Reg end);
  /// Visits the first `terms` in the queue. What `locate` finds, if it is set, is prefetched.
  Reg drain(Reg terms, Reg count, const Visit& visit, const Locate& locate = {});
  /// Visits the terms of these left entries in order, however many they are. Counts from 0.
  Reg visitAll(Reg first, Reg end, const Visit& visit, const Locate& locate);

  /// Keeps the queue's columns as the pattern.
  void remember(Reg terms);
  /// The I32 by which the first column exceeds that of the pattern.
  Reg shift();
  /// Whether the columns are the pattern's plus `shift()`, as from row to row of a band, a stencil
  /// or a block.
  Reg repeats(Reg terms, Reg patternTerms);

  const FlatArray& columns() const { return columns_; }
  const FlatArray& values() const { return values_; }

 private:
  FlatArray operand(size_t position) const;
  void prefetchAfter(Reg entry);
  /// The terms of a left entry with the right ones from `rightEntry` on, if there are values.
  Reg multiply(Reg entry, Reg rightEntry, int lanes);
  Reg plus(Reg value, int64_t amount) { return code_.add(value, code_.integer(amount)); }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  bool withValues_;
  Reg capacity_;
  FlatArray leftColumns_;
  FlatArray rightPositions_;
  FlatArray rightColumns_;
  FlatArray columns_;
  FlatArray pattern_;
  FlatArray values_;
};

}  // namespace ferrule::kernel

// The same sparse tensor in another format. Each result's indices have been checked.
#pragma once

#include "ops/sparse/sparse.h"

namespace ferrule::ops {

/// Without dense levels: I64 coordinates for every axis. The entries stay where they are.
Sparse listed(const Sparse& x);

/// As `listed`, with each element of a block as an entry of its own.
Sparse unblocked(const Sparse& x);

/// With the levels of `format`, but its own blocks. Duplicates stay apart, so the count stays.
Sparse grouped(const Sparse& x, const Format& format);

/// In this format, sorted, with duplicates folded by `op`. `measure` is asked if the count changes.
Sparse ordered(const Sparse& x, const Format& format, const Measurer& measure,
               ScalarOp op = ScalarOp::Add);

/// The entries, blocks or slices of a dense tensor that are not all zero.
Sparse sparsified(const Tensor& dense, const Format& format, const Measurer& measure);

/// For sorted keys, whether each differs from the one before it.
Tensor startsOfRuns(const Tensor& keys);

}  // namespace ferrule::ops

// The innermost work of matmul, convolution and attention: a strip of a few rows of the left
// operand times panels of the right one, accumulated in registers. A program has one copy of it per
// pair of dtypes.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// The most rows in a strip. Six rows of two or four vectors fill 16 or 32 registers.
constexpr int64_t kStripRows = 6;
/// The steps of depth between two prefetches.
constexpr int64_t kStripUnroll = 4;
/// The steps of depth that a sum stays in a register for. Rounding grows with the length of a run,
/// and ending one of this length costs at most about 1%.
constexpr int64_t kRunDepth = 256;
static_assert(kRunDepth % kStripUnroll == 0);

/// The columns of one register tile.
int64_t tileColumns(const Target& target, DType dtype);

/// `result[r][c] (+)= sum over s and d of table[s][r][d] * panels[c / lanes][s * depth + d][c %
/// lanes]`
struct Strip {
  Expr rows = {};      ///< 1 to kStripRows
  Expr columns = {};   ///< rounded up to whole panels
  Expr segments = {};  ///< at least 1
  Expr depth = {};
  Reg table = {};  ///< `kStripRows` pointers per segment
  Reg panels = {};
  Expr panelStride = {};  ///< in elements, as all strides here
  Reg result = {};
  Expr resultStride = {};
  Expr accumulate = {};  ///< whether to add to the result, if not 0
  /// Memory that is brought into the level 2 cache meanwhile. It moves by `panelStride` with each
  /// panel, and by `prefetchStep` bytes every `kStripUnroll` steps within one.
  Reg prefetch = {};
  Expr prefetchStep = 0;
};

/// The dtypes of the operands. If they are narrow, the strip's depth and panels count words.
struct Factors {
  DType left;
  DType right;
};

void multiplyStrip(Writer& writer, Factors factors, const Strip& strip);

/// The `prefetchStep` with which this many strips bring in one block of panels between them.
Expr sharePrefetching(Writer& writer, const Expr& strips);
/// Where in that block the strip with this number starts.
Reg prefetchShare(Writer& writer, const Strip& strip, Reg block, const Expr& number);

/// Memory for a strip's table.
Reg allocateTable(Writer& writer, const Expr& segments);
void setTableEntry(Writer& writer, Reg table, const Expr& segment, const Expr& row, Reg pointer);

}  // namespace ferrule::kernel

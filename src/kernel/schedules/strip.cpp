#include "kernel/schedules/strip.h"

#include "graph/graph.h"
#include "support/text.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kPointerBytes = 8;
/// The panels that a single row reads at once. Fewer would wait for their sums and for
/// memory.
constexpr int64_t kStreams = 4;

class StripWriter {
 public:
  StripWriter(const std::string& name, const Target& target, Factors factors)
      : code_(name, parameterTypes()),
        factors_(factors),
        vector_{sumType(factors.right), target.lanes(sumType(factors.right))},
        panelLanes_(panelLanes(vector_.dtype)),
        widestTile_(tileColumns(target, vector_.dtype) / panelLanes_),
        // Without an instruction for it, bytes go two steps at a time, which takes more registers.
        leastSteps_(factors.right == DType::I8 && target.extension != Extension::Int8 ? 2 : 1),
        tileRows_(kStripRows / leastSteps_),
        // LLVM's schedule for NEON would widen several steps ahead, and spill the sums.
        unrolls_(target.isa != Isa::Neon || !isNarrow(factors.right) ||
                 (factors.right == DType::I8 && leastSteps_ == 1)) {}

  Function write() {
    dispatch(kStripRows);
    return code_.finish();
  }

 private:
  enum Parameter : uint8_t {
    Table,
    Panels,
    Result,
    Prefetch,
    Rows,
    PanelCount,
    Segments,
    Depth,
    PanelStride,
    ResultStride,
    Accumulate,
    PrefetchStep,
  };

  struct Tile {
    int64_t firstRow;
    int64_t rows;
    int64_t vectors;
  };

  static std::vector<Type> parameterTypes() {
    std::vector<Type> types(PrefetchStep + 1);
    std::fill_n(types.begin(), Rows, Type::address());
    return types;
  }

  Reg get(Parameter parameter) const { return code_.parameter(parameter); }
  Reg number(int64_t value) { return code_.integer(value); }
  Reg advance(Reg pointer, Reg elements) {
    return code_.offset(pointer, elements, byteSize(vector_.dtype));
  }

  void dispatch(int64_t rows) {
    if (rows == 1) {
      sweepPanels(rows);
      return;
    }
    code_.when(
        code_.equal(get(Rows), number(rows)), [&] { sweepPanels(rows); },
        [&] { dispatch(rows - 1); });
  }

  /// Tiles of the widest kind, then of narrower kinds for the panels that remain.
  void sweepPanels(int64_t rows) {
    Reg done = number(0);
    const bool streams = rows == 1;
    const int64_t widest = streams ? std::min<int64_t>(kStreams, vector_.lanes / 2) : widestTile_;
    for (int64_t panels = widest; panels > 0; panels /= 2) {
      const Reg end = code_.apply(ScalarOp::And, {get(PanelCount), number(-panels)});
      code_.loop(done, end, number(panels), [&](Reg panel) {
        code_.loop(number(0), code_.max(get(Depth), number(1)), number(kRunDepth), [&](Reg begin) {
          for (int64_t row = 0; row < rows; row += tileRows_) {
            multiplyTile(
                {row, std::min(tileRows_, rows - row), panels * panelLanes_ / vector_.lanes}, panel,
                begin);
          }
        });
      });
      done = end;
    }
  }

  /// Over one run of each segment's depth.
  void multiplyTile(const Tile& tile, Reg panel, Reg begin) {
    Regs places;
    const Reg corner = advance(get(Result), code_.mul(panel, number(panelLanes_)));
    for (int64_t row = 0; row < tile.rows; ++row) {
      const Reg start = advance(corner, code_.mul(get(ResultStride), number(tile.firstRow + row)));
      for (int64_t v = 0; v < tile.vectors; ++v)
        places.push_back(advance(start, number(v * vector_.lanes)));
    }
    Regs state(places.size(), code_.constant(0, vector_));
    const Reg skipped = code_.mul(panel, get(PanelStride));
    const Reg stepsDone = code_.mul(code_.div(begin, number(kStripUnroll)), get(Segments));
    const Reg prefetched = code_.mul(stepsDone, get(PrefetchStep));
    state.push_back(code_.offset(advance(get(Prefetch), skipped), prefetched, 1));
    const Reg panels = advance(get(Panels), skipped);
    state = code_.loop(number(0), get(Segments), number(1), state,
                       [&](Reg segment, const Regs& before) {
                         return sweepRun(tile, panels, segment, begin, before);
                       });
    // Earlier sums are added last, not started from: short runs of additions round less.
    const auto write = [&](bool accumulate) {
      for (size_t i = 0; i < places.size(); ++i) {
        code_.store(accumulate ? code_.add(code_.load(vector_, places[i]), state[i]) : state[i],
                    places[i]);
      }
    };
    code_.when(
        code_.equal(code_.apply(ScalarOp::Or, {get(Accumulate), begin}), number(0)),
        [&] { write(false); }, [&] { write(true); });
  }

  /// The state is the sums, then the address to prefetch.
  Regs sweepRun(const Tile& tile, Reg panels, Reg segment, Reg begin, Regs state) {
    const Reg entries = code_.offset(get(Table), segment, kStripRows * kPointerBytes);
    Regs rows;
    for (int64_t row = 0; row < tile.rows; ++row) {
      rows.push_back(code_.load(Type::address(),
                                code_.offset(entries, number(tile.firstRow + row), kPointerBytes)));
    }
    const Reg first = code_.add(code_.mul(segment, get(Depth)), begin);
    state.insert(state.end() - 1, advance(panels, code_.mul(first, number(panelLanes_))));
    const Reg end = code_.min(code_.add(begin, number(kRunDepth)), get(Depth));
    const Reg unrolled = code_.apply(ScalarOp::And, {end, number(-kStripUnroll)});
    state = code_.loop(begin, unrolled, number(kStripUnroll), state, [&](Reg k, Regs next) {
      const int64_t columns = tile.firstRow == 0 ? tile.vectors * vector_.lanes : 0;
      for (int64_t panel = 0; panel * panelLanes_ < columns; ++panel) {
        code_.prefetch(advance(next.back(), code_.mul(get(PanelStride), number(panel))), 2);
      }
      next.back() = code_.offset(next.back(), get(PrefetchStep), 1);
      if (unrolls_) return multiplySteps(tile, rows, k, kStripUnroll, next);
      return loopSteps(tile, rows, k, code_.add(k, number(kStripUnroll)), next);
    });
    state = loopSteps(tile, rows, unrolled, end, state);
    state.erase(state.end() - 2);
    return state;
  }

  Regs loopSteps(const Tile& tile, const Regs& rows, Reg begin, Reg end, const Regs& state) {
    return code_.loop(begin, end, number(leastSteps_), state, [&](Reg k, const Regs& next) {
      return multiplySteps(tile, rows, k, leastSteps_, next);
    });
  }

  /// Here the state also has the position in the panels, before the address to prefetch.
  Regs multiplySteps(const Tile& tile, const Regs& rows, Reg k, int64_t steps, Regs state) {
    Reg& panels = state[state.size() - 2];
    for (int64_t step = 0; step < steps; step += leastSteps_) {
      const Step at{tile, rows, k, panels, step};
      if (factors_.right == DType::I8 || factors_.left == DType::BF16) {
        addWords(at, state);
      } else {
        for (int part = 0; part < wordElements(factors_.right); ++part) addFloats(at, part, state);
      }
    }
    panels = advance(panels, number(steps * panelLanes_));
    return state;
  }

  /// Step `k + ahead` of the rows, and step `ahead` from `panels`.
  struct Step {
    Tile tile;
    Regs rows;
    Reg k;
    Reg panels;
    int64_t ahead;
  };

  Reg loadRight(const Step& at, int64_t later, int64_t vector) {
    const int64_t column = vector * vector_.lanes;
    const Reg panel = advance(at.panels, code_.mul(get(PanelStride), number(column / panelLanes_)));
    return code_.load(
        {isNarrow(factors_.right) ? DType::I32 : vector_.dtype, vector_.lanes},
        advance(panel, number((at.ahead + later) * panelLanes_ + column % panelLanes_)));
  }

  /// The `later`th of the values of this dtype from the step on.
  Reg loadLeft(const Step& at, Reg row, DType dtype, int64_t later) {
    const int64_t stepBytes = int64_t{wordElements(factors_.right)} * byteSize(factors_.left);
    const Reg first = code_.offset(row, at.k, stepBytes);
    return code_.load(
        {dtype}, code_.offset(first, number(at.ahead * stepBytes + later * byteSize(dtype)), 1));
  }

  /// One element of each word. A BF16 is the upper half of its float.
  void addFloats(Step at, int part, Regs& sums) {
    // No register is free to keep a word for its second half, so that loads it again. An offset of
    // 0 that LLVM cannot see through keeps it from merging the two loads.
    if (part == 1 && at.tile.rows > 1) {
      at.panels = advance(at.panels, code_.apply(ScalarOp::ShiftRight, {get(Depth), number(63)}));
    }
    Regs right;
    for (int64_t vector = 0; vector < at.tile.vectors; ++vector) {
      Reg column = loadRight(at, 0, vector);
      if (factors_.right == DType::BF16) {
        const Reg operand = code_.constant(int64_t{part == 0 ? 16 : -0x10000}, column.type);
        column = code_.apply(part == 0 ? ScalarOp::ShiftLeft : ScalarOp::And, {column, operand});
      }
      right.push_back(code_.bitcast(column, vector_.dtype));
    }
    auto sum = sums.begin();
    for (const Reg row : at.rows) {
      const Reg left = loadLeft(at, row, vector_.dtype, part);
      for (const Reg column : right) {
        *sum = code_.fma(left, column, *sum);
        ++sum;
      }
    }
  }

  void addWords(const Step& at, Regs& sums) {
    std::vector<Regs> right(at.tile.vectors);
    for (int64_t vector = 0; vector < at.tile.vectors; ++vector) {
      for (int64_t i = 0; i < leastSteps_; ++i) right[vector].push_back(loadRight(at, i, vector));
    }
    auto sum = sums.begin();
    for (const Reg row : at.rows) {
      Regs left;
      for (int64_t i = 0; i < leastSteps_; ++i) left.push_back(loadLeft(at, row, DType::I32, i));
      for (const Regs& column : right) {
        Regs words;
        for (int64_t i = 0; i < leastSteps_; ++i) words.insert(words.end(), {left[i], column[i]});
        *sum = code_.dot(*sum, words, factors_.left);
        ++sum;
      }
    }
  }

  Builder code_;
  Factors factors_;
  Type vector_;
  int64_t panelLanes_;
  int64_t widestTile_;  ///< in panels
  int64_t leastSteps_;
  int64_t tileRows_;
  bool unrolls_;
};

}  // namespace

int64_t tileColumns(const Target& target, DType dtype) {
  return int64_t{target.vectorRegisters} / 8 * target.lanes(dtype);
}

void multiplyStrip(Writer& writer, Factors factors, const Strip& strip) {
  const DType dtype = sumType(factors.right);
  const std::string name = concat("multiply_strip_", factors.left, '_', factors.right);
  const Environment& environment = writer.environment;
  environment.library.require(
      name, [&] { return StripWriter(name, environment.target, factors).write(); });
  Regs arguments = {strip.table, strip.panels, strip.result,
                    strip.prefetch ? strip.prefetch : strip.panels};
  for (const Expr& value :
       {strip.rows, ceilDiv(strip.columns, panelLanes(dtype)), strip.segments, strip.depth,
        strip.panelStride, strip.resultStride, strip.accumulate, strip.prefetchStep}) {
    arguments.push_back(writer.scalar(value));
  }
  writer.code.call(name, arguments);
}

Expr sharePrefetching(Writer& writer, const Expr& strips) {
  return writer.let(min(ceilDiv(kStripUnroll * kCacheLine, strips), kCacheLine), kCacheLine + 1);
}

Reg prefetchShare(Writer& writer, const Strip& strip, Reg block, const Expr& number) {
  const Expr share = strip.prefetchStep * floorDiv(strip.segments * strip.depth, kStripUnroll);
  return writer.code.offset(block, writer.scalar(number * share), 1);
}

Reg allocateTable(Writer& writer, const Expr& segments) {
  return writer.scratch(segments * kStripRows, kPointerBytes);
}

void setTableEntry(Writer& writer, Reg table, const Expr& segment, const Expr& row, Reg pointer) {
  const Reg position = writer.scalar(segment * kStripRows + row);
  writer.code.store(pointer, writer.code.offset(table, position, kPointerBytes));
}

}  // namespace ferrule::kernel

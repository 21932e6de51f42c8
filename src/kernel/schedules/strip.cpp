#include "kernel/schedules/strip.h"

#include "graph/graph.h"
#include "support/text.h"

namespace ferrule::kernel {
namespace {

constexpr int64_t kPointerBytes = 8;
/// The steps of depth that a sum stays in a register for. Rounding grows with the length of a run,
/// and ending one of this length costs at most about 1%.
constexpr int64_t kRunDepth = 256;
static_assert(kRunDepth % kStripUnroll == 0);

class StripWriter {
 public:
  StripWriter(const std::string& name, const Target& target, DType dtype)
      : code_(name, parameterTypes()),
        vector_{dtype, target.lanes(dtype)},
        panelLanes_(panelLanes(dtype)),
        widestTile_(tileColumns(target, dtype) / panelLanes_) {}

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
    for (int64_t panels = widestTile_; panels > 0; panels /= 2) {
      const Reg end = code_.apply(ScalarOp::And, {get(PanelCount), number(-panels)});
      code_.loop(done, end, number(panels), [&](Reg panel) {
        code_.loop(number(0), code_.max(get(Depth), number(1)), number(kRunDepth), [&](Reg begin) {
          multiplyTile({rows, panels * panelLanes_ / vector_.lanes}, panel, begin);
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
      const Reg start = advance(corner, code_.mul(get(ResultStride), number(row)));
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
      rows.push_back(
          code_.load(Type::address(), code_.offset(entries, number(row), kPointerBytes)));
    }
    const Reg first = code_.add(code_.mul(segment, get(Depth)), begin);
    state.insert(state.end() - 1, advance(panels, code_.mul(first, number(panelLanes_))));
    const Reg end = code_.min(code_.add(begin, number(kRunDepth)), get(Depth));
    const Reg unrolled = code_.apply(ScalarOp::And, {end, number(-kStripUnroll)});
    state = code_.loop(begin, unrolled, number(kStripUnroll), state, [&](Reg k, Regs next) {
      for (int64_t panel = 0; panel * panelLanes_ < tile.vectors * vector_.lanes; ++panel) {
        code_.prefetch(advance(next.back(), code_.mul(get(PanelStride), number(panel))), 2);
      }
      next.back() = code_.offset(next.back(), get(PrefetchStep), 1);
      return multiplySteps(tile, rows, k, kStripUnroll, next);
    });
    state = code_.loop(unrolled, end, number(1), state, [&](Reg k, const Regs& next) {
      return multiplySteps(tile, rows, k, 1, next);
    });
    state.erase(state.end() - 2);
    return state;
  }

  /// Here the state also has the position in the panels, before the address to prefetch.
  Regs multiplySteps(const Tile& tile, const Regs& rows, Reg k, int64_t steps, Regs state) {
    Reg& panels = state[state.size() - 2];
    for (int64_t step = 0; step < steps; ++step) {
      Regs right;
      for (int64_t column = 0; column < tile.vectors * vector_.lanes; column += vector_.lanes) {
        const Reg panel =
            advance(panels, code_.mul(get(PanelStride), number(column / panelLanes_)));
        right.push_back(
            code_.load(vector_, advance(panel, number(step * panelLanes_ + column % panelLanes_))));
      }
      auto sum = state.begin();
      for (const Reg row : rows) {
        const Reg left = code_.load({vector_.dtype}, advance(advance(row, k), number(step)));
        for (const Reg column : right) {
          *sum = code_.fma(left, column, *sum);
          ++sum;
        }
      }
    }
    panels = advance(panels, number(steps * panelLanes_));
    return state;
  }

  Builder code_;
  Type vector_;
  int64_t panelLanes_;
  int64_t widestTile_;  ///< in panels
};

}  // namespace

int64_t tileColumns(const Target& target, DType dtype) {
  return int64_t{target.vectorRegisters} / 8 * target.lanes(dtype);
}

void multiplyStrip(Writer& writer, DType dtype, const Strip& strip) {
  const std::string name = concat("multiply_strip_", dtype);
  const Environment& environment = writer.environment;
  environment.library.require(name,
                              [&] { return StripWriter(name, environment.target, dtype).write(); });
  Regs arguments = {strip.table, strip.panels, strip.result,
                    strip.prefetch ? strip.prefetch : strip.panels};
  for (const Expr& value :
       {strip.rows, ceilDiv(strip.columns, panelLanes(dtype)), strip.segments, strip.depth,
        strip.panelStride, strip.resultStride, strip.accumulate, strip.prefetchStep}) {
    arguments.push_back(writer.scalar(value));
  }
  writer.code.call(name, arguments);
}

Reg allocateTable(Writer& writer, const Expr& segments) {
  return writer.scratch(segments * kStripRows, kPointerBytes);
}

void setTableEntry(Writer& writer, Reg table, const Expr& segment, const Expr& row, Reg pointer) {
  const Reg position = writer.scalar(segment * kStripRows + row);
  writer.code.store(pointer, writer.code.offset(table, position, kPointerBytes));
}

}  // namespace ferrule::kernel

#include "kernel/gpu/panel_copy.h"

#include <numeric>

namespace ferrule::kernel::gpu {
namespace {

constexpr int64_t kMostTurns = 4;

}  // namespace

PanelCopy::PanelCopy(Writer& writer, DType dtype, const TileShape& shape, const Side& side,
                     int64_t length, const Panel& panel)
    : writer_(writer),
      code_(writer.code),
      dtype_(dtype),
      shape_(shape),
      side_(side),
      panel_(panel),
      lineLength_(side.alongDepth ? shape.depth : length),
      lines_(side.alongDepth ? length : shape.depth),
      lanes_(static_cast<int>(std::gcd<int64_t>(shape.lanes, lineLength_))),
      vectors_(lines_ * lineLength_ / lanes_) {}

int64_t PanelCopy::turns() const { return ceilDiv(vectors_, shape_.threads()).offset(); }

bool PanelCopy::fitsRegisters() const { return writer_.hasGpuThreads() && turns() <= kMostTurns; }

Regs PanelCopy::zeros() const {
  return {static_cast<size_t>(turns()), code_.constant(0, {dtype_, lanes_})};
}

PanelCopy::Spot PanelCopy::spotOf(Reg number) {
  const Expr flat = writer_.bind(number, vectors_);
  const Expr line = writer_.let(floorDiv(flat, lineLength_ / lanes_), lines_);
  return {line, flat * lanes_ - line * lineLength_};
}

Regs PanelCopy::onTurn(int64_t turn, const Regs& otherwise,
                       const std::function<Regs(const Spot&)>& body) {
  const Reg number = writer_.scalar(writer_.thread() + turn * shape_.threads());
  const auto run = [&] { return body(spotOf(number)); };
  if ((turn + 1) * shape_.threads() <= vectors_) return run();
  return code_.choose(code_.less(number, code_.integer(vectors_)), run, [&] { return otherwise; });
}

Reg PanelCopy::read(const Spot& spot, const DepthBlock& block) {
  const std::pair positions(side_.first, side_.extent);
  const std::pair depths(block.number * shape_.depth, block.extent);
  const auto& along = side_.alongDepth ? depths : positions;
  const auto& between = side_.alongDepth ? positions : depths;
  const Regs zero = {code_.constant(0, {dtype_, lanes_})};
  const auto readLine = [&](const Expr& outer, const Regs&) {
    const auto readVector = [&](const Expr& inner, const Regs&) {
      const Reg value =
          side_.alongDepth ? side_.element(outer, inner) : side_.element(inner, outer);
      // A value that is the same along the line would also fill the lanes past its end.
      const Reg mask = writer_.lanes().mask;
      return Regs{mask ? code_.select(mask, value, zero[0]) : code_.splat(value, lanes_)};
    };
    const Reg start = writer_.scalar(along.first + spot.first);
    return writer_.onLanes(start, along.second, lanes_, lineLength_, zero, readVector);
  };
  const Reg outer = writer_.scalar(between.first + spot.line);
  return writer_.onLanes(outer, between.second, 1, lines_, zero, readLine)[0];
}

void PanelCopy::write(const Spot& spot, Reg value) {
  const int64_t step = side_.alongDepth ? panel_.depthStride : panel_.positionStride;
  const int64_t lineStep = side_.alongDepth ? panel_.positionStride : panel_.depthStride;
  const Reg place =
      writer_.advance(panel_.memory, spot.line * lineStep + spot.first * step, dtype_);
  if (step == 1) return writer_.storeLocal(value, place);
  for (int lane = 0; lane < lanes_; ++lane) {
    code_.store(code_.extract(value, lane), writer_.advance(place, step * lane, dtype_));
  }
}

Regs PanelCopy::fetch(const DepthBlock& block) {
  Regs share = zeros();
  for (int64_t turn = 0; turn < turns(); ++turn) {
    share[turn] =
        onTurn(turn, {share[turn]}, [&](const Spot& spot) { return Regs{read(spot, block)}; })[0];
  }
  return share;
}

void PanelCopy::stash(std::span<const Reg> share) {
  for (int64_t turn = 0; turn < turns(); ++turn) {
    onTurn(turn, {}, [&](const Spot& spot) {
      write(spot, share[turn]);
      return Regs{};
    });
  }
}

void PanelCopy::copy(const DepthBlock& block) {
  if (fitsRegisters()) return stash(fetch(block));
  code_.loop(writer_.scalar(writer_.thread()), code_.integer(vectors_),
             code_.integer(shape_.threads()), [&](Reg number) {
               const Spot spot = spotOf(number);
               write(spot, read(spot, block));
             });
}

}  // namespace ferrule::kernel::gpu

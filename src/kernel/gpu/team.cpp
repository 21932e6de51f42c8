#include "kernel/gpu/team.h"

#include <algorithm>
#include <bit>

namespace ferrule::kernel {
namespace {

constexpr int64_t kLeastSize = 32;
constexpr int64_t kElementsEach = 4;
constexpr int64_t kSlotBytes = 8;
/// A member adds this many terms up before it adds them to its total, which bounds the rounding.
constexpr int64_t kLongestRun = 256;
/// The members' values are folded in two rounds. This many are left after the first.
constexpr int kSecondRound = 16;

}  // namespace

int Team::sizeFor(const Writer& writer, int64_t elements) {
  const Gpu& gpu = *writer.gpu();
  if (gpu.lanes > 1 || elements < kLeastSize) return 1;
  const int64_t most = std::min<int64_t>(gpu.threads, gpu.localBytes / 4 / kSlotBytes);
  const auto fit = [&](int64_t wanted) {
    const auto size = static_cast<uint64_t>(std::min(std::max(wanted, kLeastSize), most));
    return static_cast<int64_t>(std::bit_floor(size));
  };
  const int64_t usual = fit(elements / kElementsEach);
  return static_cast<int>(writer.choose("team", {usual, fit(usual / 4), fit(usual * 4)}));
}

Team::Team(Writer& writer, const Expr& tasks, int size, int64_t bytes)
    : writer_(writer), code_(writer.code), size_(size) {
  if (size == 1) {
    task_ = writer.item(tasks, writer.gpu()->localBytes / 2 / std::max<int64_t>(bytes, 1));
    return;
  }
  task_ = writer.group(tasks, size);
  member_ = writer.thread();
  exchange_ = writer.local(size, DType::I64);
}

Reg Team::memory(int64_t elements, DType dtype) {
  if (size_ > 1) return writer_.local(elements, dtype);
  const Reg all = writer_.local(elements * writer_.groupSize(), dtype);
  return writer_.advance(all, writer_.thread() * elements, dtype);
}

void Team::share(const Expr& extent, const Writer::Body& body) {
  code_.loop(writer_.scalar(member_), writer_.scalar(extent), code_.integer(size_),
             [&](Reg position) { body(writer_.bind(position, extent)); });
}

Reg Team::fold(ScalarOp op, const Span& span, Reg identity,
               const std::function<Reg(const Expr&, Reg)>& step) {
  const Reg first = writer_.scalar(span.begin + member_);
  const Reg end = writer_.scalar(span.begin + span.length);
  const auto run = [&](Reg from, Reg to) {
    const auto next = [&](Reg position, const Regs& total) {
      return Regs{step(writer_.bind(position, span.extent), total[0])};
    };
    return code_.loop(from, to, code_.integer(size_), {identity}, next).front();
  };
  if (op != ScalarOp::Add || provablyLessEqual(span.length, kLongestRun * size_)) {
    return foldMembers(op, run(first, end));
  }
  const Reg length = code_.integer(kLongestRun * size_);
  const Regs total = code_.loop(first, end, length, {identity}, [&](Reg from, const Regs& sum) {
    return Regs{code_.add(sum[0], run(from, code_.min(code_.add(from, length), end)))};
  });
  return foldMembers(op, total[0]);
}

Reg Team::slot(Reg number, DType dtype) { return code_.offset(exchange_, number, byteSize(dtype)); }

Reg Team::foldMembers(ScalarOp op, Reg value) {
  if (size_ == 1) return value;
  const Type type = value.type;
  const auto foldSlots = [&](const Expr& first, int count, int step) {
    Reg total = code_.load(type, slot(writer_.scalar(first), type.dtype));
    for (int64_t i = 1; i < count; ++i) {
      const Reg next = code_.load(type, slot(writer_.scalar(first + i * step), type.dtype));
      total = code_.apply(op, {total, next});
    }
    return total;
  };
  const Reg member = writer_.scalar(member_);
  code_.store(value, slot(member, type.dtype));
  code_.barrier();
  if (size_ > kSecondRound) {
    code_.when(code_.less(member, code_.integer(kSecondRound)), [&] {
      code_.store(foldSlots(member_, size_ / kSecondRound, kSecondRound), slot(member, type.dtype));
    });
    code_.barrier();
  }
  const Reg total = foldSlots(0, std::min(size_, kSecondRound), 1);
  code_.barrier();
  return total;
}

Reg Team::foldEarlier(ScalarOp op, Reg value) {
  const Reg none = code_.constant(identity(op, value.type.dtype), value.type);
  const Reg member = writer_.scalar(member_);
  code_.store(value, slot(member, value.type.dtype));
  code_.barrier();
  return code_.loop(
      code_.integer(0), member, code_.integer(1), {none}, [&](Reg i, const Regs& sum) {
        return Regs{code_.apply(op, {sum[0], code_.load(value.type, slot(i, value.type.dtype))})};
      })[0];
}

void Team::lead(const std::function<void()>& body) {
  code_.when(code_.equal(writer_.scalar(member_), code_.integer(0)), body);
}

void Team::meet() {
  if (size_ > 1) code_.barrier(/*global=*/true);
}

}  // namespace ferrule::kernel

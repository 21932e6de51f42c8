// Only the bits in which the keys differ are sorted, lowest first. As many of them as fit share one
// word with the key's position, so that a pass moves 8 bytes for each key.
#include "kernel/schedules/radix_sort.h"

#include <limits>

namespace ferrule::kernel {
namespace {

/// One line for each value of a digit stays in the level 2 cache.
constexpr int64_t kMostDigitBits = 11;
constexpr int64_t kWordBits = 64;

class RadixSort {
 public:
  RadixSort(Writer& writer, Reg keys, DType dtype, bool descending, Reg length)
      : code_(writer.code),
        keys_(keys),
        dtype_(dtype),
        descending_(descending),
        length_(length),
        starts_(writer.scratch(int64_t{1} << kMostDigitBits, byteSize(DType::I64))),
        zero_(code_.integer(0)),
        one_(code_.integer(1)),
        positionBits_(bitWidth(code_.sub(length, one_))) {}

  Reg run(const Regs& lists) {
    const Reg lowest = code_.integer(std::numeric_limits<int64_t>::min());
    const Reg highest = code_.integer(std::numeric_limits<int64_t>::max());
    const Regs start = {highest, lowest, code_.constant(0, {DType::Bool})};
    const Regs survey = code_.loop(zero_, length_, one_, start, [&](Reg i, const Regs& seen) {
      const Reg next = key(i);
      return Regs{code_.min(seen[0], next), code_.max(seen[1], next),
                  code_.apply(ScalarOp::Or, {seen[2], code_.less(next, seen[1])})};
    });
    const auto sort = [&] {
      return Regs{sortBits(lists, survey[0], bitWidth(code_.sub(survey[1], survey[0])))};
    };
    return code_.choose(survey[2], sort, [&] { return Regs{lists[0]}; })[0];
  }

 private:
  Reg sortBits(const Regs& lists, Reg least, Reg bits) {
    const Reg room = code_.sub(code_.integer(kWordBits - 1), positionBits_);
    const Reg sorted = code_.loop(zero_, bits, room, lists, [&](Reg low, const Regs& words) {
      const Reg width = code_.min(room, code_.sub(bits, low));
      code_.loop(zero_, length_, one_, [&](Reg i) {
        const Reg position = field(load(words[0], i), zero_, positionBits_);
        const Reg part = field(code_.sub(key(position), least), low, width);
        const Reg raised = code_.apply(ScalarOp::ShiftLeft, {part, positionBits_});
        code_.store(code_.add(raised, position), slot(words[0], i));
      });
      return sortWords(words, width);
    })[0];
    code_.loop(zero_, length_, one_, [&](Reg i) {
      code_.store(field(load(sorted, i), zero_, positionBits_), slot(sorted, i));
    });
    return sorted;
  }

  /// By the `width` bits above the position, in digits of equal width.
  Regs sortWords(const Regs& lists, Reg width) {
    const Reg passes = divideUp(width, code_.min(positionBits_, code_.integer(kMostDigitBits)));
    const Reg digitBits = divideUp(width, passes);
    return code_.loop(zero_, width, digitBits, lists, [&](Reg low, const Regs& words) {
      distribute(words[0], words[1], code_.add(low, positionBits_), digitBits);
      return Regs{words[1], words[0]};
    });
  }

  void distribute(Reg from, Reg to, Reg low, Reg digitBits) {
    const Reg digits = code_.apply(ScalarOp::ShiftLeft, {one_, digitBits});
    const auto claim = [&](Reg word) {
      const Reg start = slot(starts_, field(word, low, digitBits));
      const Reg claimed = code_.load(Type{}, start);
      code_.store(code_.add(claimed, one_), start);
      return claimed;
    };
    code_.loop(zero_, digits, one_, [&](Reg digit) { code_.store(zero_, slot(starts_, digit)); });
    code_.loop(zero_, length_, one_, [&](Reg i) { claim(load(from, i)); });
    code_.loop(zero_, digits, one_, {zero_}, [&](Reg digit, const Regs& before) {
      const Reg count = load(starts_, digit);
      code_.store(before[0], slot(starts_, digit));
      return Regs{code_.add(before[0], count)};
    });
    code_.loop(zero_, length_, one_, [&](Reg i) {
      const Reg word = load(from, i);
      const Reg target = slot(to, claim(word));
      code_.store(word, target);
      // No processor follows this many streams by itself.
      code_.prefetch(code_.offset(target, one_, 64), 2);
    });
  }

  /// An I64 that rises in the order that is wanted.
  Reg key(Reg position) {
    const Reg stored = code_.load({dtype_}, code_.offset(keys_, position, byteSize(dtype_)));
    const Reg wide = code_.cast(stored, DType::I64);
    return descending_ ? code_.apply(ScalarOp::Not, {wide}) : wide;
  }

  /// Of the value as an unsigned one.
  Reg bitWidth(Reg value) {
    return code_.search(zero_, code_.integer(kWordBits), [&](Reg bits) {
      return code_.equal(code_.apply(ScalarOp::ShiftRight, {value, bits}), zero_);
    });
  }

  Reg field(Reg word, Reg low, Reg width) {
    const Reg mask = code_.sub(code_.apply(ScalarOp::ShiftLeft, {one_, width}), one_);
    return code_.apply(ScalarOp::And, {code_.apply(ScalarOp::ShiftRight, {word, low}), mask});
  }

  Reg divideUp(Reg a, Reg b) { return code_.div(code_.add(a, code_.sub(b, one_)), b); }
  Reg slot(Reg list, Reg i) { return code_.offset(list, i, byteSize(DType::I64)); }
  Reg load(Reg list, Reg i) { return code_.load(Type{}, slot(list, i)); }

  Builder& code_;
  Reg keys_;
  DType dtype_;
  bool descending_;
  Reg length_;
  Reg starts_;  ///< by digit, where its next word goes
  Reg zero_;
  Reg one_;
  Reg positionBits_;
};

}  // namespace

Reg radixSort(Writer& writer, Reg keys, DType dtype, bool descending, const Regs& lists,
              Reg length) {
  return RadixSort(writer, keys, dtype, descending, length).run(lists);
}

}  // namespace ferrule::kernel

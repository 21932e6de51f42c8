// Writes one function of kernel IR. It checks types, folds integer constants and their identities,
// and reuses a pure instruction that is already in scope.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernel/ir.h"

namespace ferrule::kernel {

using Regs = std::vector<Reg>;

/// Whether `Builder::apply` takes the operation. If not, it is Cast or `math.h` expands it.
bool isInstruction(ScalarOp op, DType dtype);

class Builder {
 public:
  Builder(std::string name, const std::vector<Type>& parameters);
  ~Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Reg parameter(int position) const;
  /// Drops unused pure instructions and loads, and hands the function over.
  Function finish();

  /// `value` is converted to the type's dtype, and repeated in each lane.
  Reg constant(Scalar value, Type type);
  /// A scalar I64 constant.
  Reg integer(int64_t value);
  /// The value of an integer constant.
  std::optional<int64_t> known(Reg value) const;

  /// Any operation but Cast and those that `math.h` expands (Rem of floats, and Exp and all after
  /// it). Scalar operands are splat to the others' lanes. A scalar Select also takes pointers.
  Reg apply(ScalarOp op, Regs operands);
  Reg cast(Reg value, DType dtype);
  /// The same bits as another dtype of the same size.
  Reg bitcast(Reg value, DType dtype);

  /// A scalar in each lane. A value that already has these lanes is returned as it is.
  Reg splat(Reg value, int lanes);
  /// 0, 1, 2, ...
  Reg iota(Type type);
  Reg extract(Reg vector, int lane);
  /// A vector of these scalars.
  Reg pack(const Regs& scalars);
  /// Picks lanes from the concatenation of two vectors of one type.
  Reg shuffle(Reg a, Reg b, const std::vector<int64_t>& lanes);
  /// Folds a power of two of lanes by halves, with Add, Mul, Min or Max, until `lanes` are left.
  Reg reduce(ScalarOp op, Reg vector, int lanes = 1);
  /// Adds to each lane of `sums` the dot product of that lane's words, as in `graph/narrow.h`.
  /// `words` are I32 vectors, a left and then a right one for each step. Bytes may take two steps,
  /// from an even one on. `left` is the dtype in the left words. A subnormal BF16 may count as 0.
  Reg dot(Reg sums, Regs words, DType left);
  /// A Bool vector that is true in the first `count` lanes. `count` is an I64 in [0, lanes].
  Reg firstLanes(Reg count, int lanes);

  /// `pointer + elements * elementBytes`. It may point anywhere.
  Reg offset(Reg pointer, Reg elements, int64_t elementBytes);
  /// Consecutive elements, or one pointer, aligned to one element. Where `mask` is false, memory is
  /// not touched and the lane is zero.
  Reg load(Type type, Reg pointer, Reg mask = {});
  /// A load from memory that does not change while the function runs, so it may move out of loops.
  Reg loadInvariant(Type type, Reg pointer);
  void store(Reg value, Reg pointer, Reg mask = {});
  /// The same two, where the pointer is aligned to the whole vector, or to 16 bytes.
  Reg loadAligned(Type type, Reg pointer);
  void storeAligned(Reg value, Reg pointer);
  /// Stores whole cache lines past the caches, if the pointer is aligned to one. Other threads see
  /// them only after `fenceStreams`.
  void stream(Reg value, Reg pointer);
  void fenceStreams();
  /// Asks for a line in cache level 1 or 2. Any address is allowed.
  void prefetch(Reg pointer, int level);

  /// `for (i = begin; i < end; i += step) carried = body(i, carried)`, with I64 bounds and a
  /// positive step. The code generator never unrolls it. Constant bounds of no or one trip leave no
  /// loop.
  Regs loop(Reg begin, Reg end, Reg step, const Regs& initial,
            const std::function<Regs(Reg, const Regs&)>& body);
  void loop(Reg begin, Reg end, Reg step, const std::function<void(Reg)>& body);
  /// `while (test(carried)) carried = body(carried)`, where the test gives a scalar Bool.
  Regs loopWhile(const Regs& initial, const std::function<Reg(const Regs&)>& test,
                 const std::function<Regs(const Regs&)>& body);
  /// The first I64 in [begin, end) that passes the test, or `end`. It bisects, so those that fail
  /// should come first. If they do not, the result is still in [begin, max(begin, end)].
  Reg search(Reg begin, Reg end, const std::function<Reg(Reg)>& test);
  /// Runs one side, by a scalar Bool. A constant condition leaves no branch.
  Regs choose(Reg condition, const std::function<Regs()>& then,
              const std::function<Regs()>& otherwise);
  void when(Reg condition, const std::function<void()>& then,
            const std::function<void()>& otherwise = {});

  /// Calls another function of the program, which is never inlined.
  void call(std::string callee, Regs arguments);
  /// Calls a pure C function that takes and returns scalars.
  Reg callPointer(Reg function, Regs arguments, Type result);

  // Only on GPUs.
  /// An operation that `apply` does not take, on scalars, by the device's own function.
  Reg builtin(ScalarOp op, Regs operands);
  /// Waits for the group's other threads, and for their writes to local memory, or to any.
  void barrier(bool global = false);
  /// Ends the thread if the condition holds. No barrier may follow.
  void leaveIf(Reg condition);
  /// Atomically stores the code in the I32 at `pointer`, if that is still 0.
  void report(Reg pointer, int64_t code);

  Reg add(Reg a, Reg b) { return apply(ScalarOp::Add, {a, b}); }
  Reg sub(Reg a, Reg b) { return apply(ScalarOp::Sub, {a, b}); }
  Reg mul(Reg a, Reg b) { return apply(ScalarOp::Mul, {a, b}); }
  Reg div(Reg a, Reg b) { return apply(ScalarOp::Div, {a, b}); }
  Reg min(Reg a, Reg b) { return apply(ScalarOp::Min, {a, b}); }
  Reg max(Reg a, Reg b) { return apply(ScalarOp::Max, {a, b}); }
  Reg less(Reg a, Reg b) { return apply(ScalarOp::Less, {a, b}); }
  Reg equal(Reg a, Reg b) { return apply(ScalarOp::Equal, {a, b}); }
  Reg fma(Reg a, Reg b, Reg c) { return apply(ScalarOp::Fma, {a, b, c}); }
  Reg select(Reg condition, Reg a, Reg b) { return apply(ScalarOp::Select, {condition, a, b}); }

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ferrule::kernel

// The GPU threads that work on one task together: a whole group, or a single thread.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

class Team {
 public:
  /// The size for tasks that have about so many elements to share out.
  static int sizeFor(const Writer& writer, int64_t elements);

  /// Sets the kernel's tasks. Each may then take `bytes` of local memory.
  Team(Writer& writer, const Expr& tasks, int size, int64_t bytes = 0);

  int size() const { return size_; }
  const Expr& task() const { return task_; }
  const Expr& member() const { return member_; }

  /// Local memory of this task's own.
  Reg memory(int64_t elements, DType dtype);
  /// Deals the positions out in turn, so that neighbours read neighbouring memory.
  void share(const Expr& extent, const Writer::Body& body);
  /// Deals the span out, and gives every member the fold of all. `step` adds one term to a total.
  Reg fold(ScalarOp op, const Span& span, Reg identity,
           const std::function<Reg(const Expr&, Reg total)>& step);
  /// The fold of the values of the members before this one.
  Reg foldEarlier(ScalarOp op, Reg value);
  /// Runs the body in one member.
  void lead(const std::function<void()>& body);
  /// Waits until all members see what each has written.
  void meet();

 private:
  Reg slot(Reg number, DType dtype);
  Reg foldMembers(ScalarOp op, Reg value);

  Writer& writer_;
  Builder& code_;
  int size_;
  Expr task_;
  Expr member_;
  Reg exchange_;
};

}  // namespace ferrule::kernel

// One kernel while its schedule writes it. Schedules reckon in expressions; the writer binds their
// variables to loops, and turns expressions into registers and addresses.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "kernel/builder.h"
#include "kernel/choices.h"
#include "kernel/library.h"
#include "kernel/plan/domain.h"
#include "kernel/plan/plan.h"
#include "kernel/target.h"

namespace ferrule::kernel {

class Sparsifier;
class Team;

/// What all the kernels of a program share.
struct Environment {
  const Plan& plan;
  Target target;
  Library& library;
  int symbols;  ///< how many the kernel's entry has
  /// The symbol for the number of threads, whose id follows those. A constant on a GPU.
  Expr threads;
  Sparsifier& sparsifier;
  Choices& choices;
  int step;  ///< the kernel's place in its entry
};

/// How to run a kernel.
struct Launch {
  uint32_t function = 0;
  std::vector<int> buffers;
  Expr tasks;         ///< on a GPU, groups
  Expr scratchBytes;  ///< for each worker; on a GPU, for the whole launch
  /// A GPU kernel takes these first, then the status if it reports, then its scratch memory if it
  /// has any, and then the buffers.
  std::vector<Expr> numbers;
  bool reports = false;
};

/// `length` positions from `begin`, along an axis of this `extent`.
struct Span {
  Expr begin;
  Expr length;
  Expr extent;

  static Span whole(const Expr& extent) { return {0, extent, extent}; }
};

class Writer {
 public:
  /// The positions that one vector covers.
  struct Lanes {
    int variable = -1;  ///< bound to the first lane's position
    int count = 1;
    Reg active = {};  ///< in a last, partial vector: how many lanes are real
    Reg mask = {};
    bool isAligned = false;  ///< whether the first position is a multiple of `count`
  };
  using Step = std::function<Regs(const Expr& position, const Regs& carried)>;
  using Body = std::function<void(const Expr& position)>;

  Writer(const Environment& environment, const Kernel& kernel);
  Launch finish();

  /// The first of the values, unless tuning has picked another. Each must give a right result.
  int64_t choose(std::string_view knob, std::vector<int64_t> values) const;
  bool chooseWhether(std::string_view knob, bool usually) const {
    return choose(knob, {usually ? 1 : 0, usually ? 0 : 1}) != 0;
  }

  /// Sets the number of tasks and returns the one that runs. On a GPU each is one thread.
  Expr task(const Expr& tasks);
  /// As many tasks as `work`, in operations, is worth; at least 1.
  Expr tasksFor(const Expr& work) const;
  /// Shares `items` among that many tasks.
  void parallel(const Expr& items, const Expr& work, const Body& body);

  // Only on GPUs.
  const Gpu* gpu() const { return environment.target.gpu ? &*environment.target.gpu : nullptr; }
  /// False also for a driver that runs the kernels on a CPU.
  bool hasGpuThreads() const { return gpu() != nullptr && gpu()->lanes == 1; }
  /// As `task`, for tasks that are groups of this many threads.
  Expr group(const Expr& groups, int threads);
  /// As `task`, with at most this many threads in a group.
  Expr item(const Expr& items, int64_t mostThreads);
  int groupSize() const { return groupSize_; }
  /// The thread's place in its group.
  Expr thread() { return bind(code.parameter(kThread), groupSize_); }
  /// Memory that the group shares, aligned to 16 bytes.
  Reg local(int64_t elements, DType dtype);
  /// A vector in local memory, at a multiple of its lanes.
  Reg loadLocal(Type type, Reg pointer);
  void storeLocal(Reg value, Reg pointer);
  /// While it is set, the threads of a group compute each element together.
  Team* team = nullptr;

  /// A variable for a value in [0, extent), which may be a vector.
  Expr bind(Reg value, const Expr& extent);
  /// A variable that stands for a value in [0, extent), to keep later expressions short.
  Expr let(const Expr& value, const Expr& extent);
  /// Block number `block` of an axis that is cut into blocks of `size`.
  Span block(const Expr& block, const Expr& size, const Expr& extent);
  /// Part number `part` of an axis that is cut into `parts` nearly equal parts.
  Span part(const Expr& part, const Expr& parts, const Expr& extent);

  Regs loop(const Span& span, const Regs& initial, const Step& step);
  void loop(const Span& span, const Body& body);
  /// Runs nested loops over these variables; the body gets `index` as of each iteration.
  Regs nest(const std::vector<Expr>& variables, const std::vector<Expr>& index, const Regs& initial,
            const std::function<Regs(const std::vector<Expr>&, const Regs&)>& body);
  /// Runs the step on whole vectors, and on a masked one at the end. The span begins at a multiple
  /// of `lanes`, and ends at one or at its extent.
  Regs vectorLoop(const Span& span, int lanes, const Regs& initial, const Step& step);
  /// The same, except that the last vectors may be narrower instead of masked.
  void vectorLoop(const Span& span, int lanes, const Body& body);
  /// Runs the body on one whole vector that starts at `first`.
  void onVector(const Expr& first, const Expr& extent, int lanes, const Body& body);
  /// Runs the step on the vector that starts at `first`, a multiple of `lanes`, which is masked if
  /// it crosses the extent. If it lies beyond, the result is `initial`. Vectors are cut from blocks
  /// of length `block`.
  Regs onLanes(Reg first, const Expr& extent, int lanes, int64_t block, const Regs& initial,
               const Step& step);
  const Lanes& lanes() const { return lanes_; }

  /// Whether each of its variables has a value here.
  bool isBound(const Expr& expr) const;
  /// The value in the first lane.
  Reg scalar(const Expr& expr);
  /// The value in each lane, or a scalar if it is the same in all.
  Reg vector(const Expr& expr);
  /// Whether each of the expressions is at least 0.
  Reg allNonNegative(const std::vector<Expr>& exprs);

  /// This task's own memory.
  Reg scratch(const Expr& elements, int64_t elementBytes);
  Reg advance(Reg pointer, const Expr& elements, DType dtype);
  /// Keeps the elements of a buffer from `first` on in the memory at `pointer`.
  void relocate(int buffer, Reg pointer, const Expr& first);
  Reg address(const Storage& storage, const std::vector<Expr>& index);
  /// Reads each lane's element; a scalar if they are all one.
  Reg load(const Storage& storage, const std::vector<Expr>& index);
  void store(const Storage& storage, const std::vector<Expr>& index, Reg value);
  /// Has the hook called with the offset of each vector that is loaded from the buffer.
  void onLoad(int buffer, Body hook) { loadHooks_[buffer] = std::move(hook); }
  /// From here on, vectors go to the buffer past the caches, if the condition holds.
  void streamTo(int buffer, Reg condition) { streams_[buffer] = condition; }
  /// Makes the call fail if the condition is false in a real lane.
  void require(Reg condition, const std::string& message);

  /// None on a GPU.
  Reg context() const { return gpu() != nullptr ? Reg{} : code.parameter(1); }
  /// What long F32 sums carry on in.
  DType wideFloat() const { return gpu() == nullptr || gpu()->float64 ? DType::F64 : DType::F32; }
  int nativeLanes(DType dtype) const { return environment.target.lanes(dtype); }

  const Environment& environment;
  const Plan& plan;
  const Kernel& kernel;
  Builder code;
  Variables names;

 private:
  struct Place {
    Reg pointer;
    Expr first;
  };

  static std::vector<Type> gpuParameters(const Environment& environment, const Kernel& kernel);
  void readCpuParameters();
  void readGpuParameters();
  void placeGpuScratch(Reg task);
  Function finishForGpu(Function function);
  bool isAligned(int buffer, const Expr& offset) const;
  Reg field(size_t offset, Type type);
  Reg inLane(const Expr& expr, int lane);
  Reg atomInLane(const Atom& atom, int lane);
  Reg quotient(const Atom& division, Reg a, Reg b);
  /// How the expression grows from lane to lane, if evenly.
  std::optional<Expr> laneStride(const Expr& expr) const;
  Regs withLanes(Reg first, const Expr& extent, Lanes lanes, const Regs& carried, const Step& step);
  Regs wholeVectors(const Span& span, int lanes, const Regs& initial, const Step& step);
  Regs lastVector(const Span& span, int stride, int lanes, const Regs& carried, const Step& step);

  Launch launch_;
  std::map<int, Place> places_;
  std::map<int, Body> loadHooks_;
  std::map<int, Reg> streams_;
  std::vector<Reg> symbols_;
  std::map<int, Reg> bindings_;
  Lanes lanes_;
  Reg scratch_;
  // On a GPU.
  Reg status_;
  Expr gpuTasks_;
  bool hasSpareThreads_ = false;
  int groupSize_ = 0;
  int64_t localBytes_ = 0;
};

}  // namespace ferrule::kernel

// The kernel IR: functions in SSA form, with structured loops, explicit vectors and raw pointers.
// Schedules write it; code generators read it.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

#include "graph/dtype.h"
#include "graph/scalar_op.h"

namespace ferrule::kernel {

struct Type {
  DType dtype = DType::I64;
  int lanes = 1;         ///< 1 is a scalar; any other count is a vector, of any width
  bool pointer = false;  ///< an untyped scalar address

  static Type address() { return {DType::I64, 1, true}; }
  bool operator==(const Type&) const = default;
};

/// An SSA value of one function. A default-constructed one stands for "none".
struct Reg {
  int id = -1;
  Type type;

  explicit operator bool() const { return id >= 0; }
};

/// Each is documented at the `Builder` method that creates it. Here are the operands, and after a
/// semicolon the immediates.
enum class Opcode : uint8_t {
  Constant,
  Apply,     ///< those of `op`, all with the result's lanes but for a scalar condition of Select
  Bitcast,   ///< value
  Splat,     ///< scalar
  Iota,      ///< none
  Extract,   ///< vector; lane
  Pack,      ///< scalars
  Shuffle,   ///< a, b; lanes
  Dot,       ///< sums, then a left and a right vector of words for each step; the left's dtype
  Offset,    ///< pointer, elements; element size
  Load,      ///< pointer, optional vector mask; 1 if invariant, else 0, then 1 if aligned
  Store,     ///< value, pointer, optional vector mask; 1 if aligned
  Stream,    ///< value, pointer; or nothing, for the fence
  Prefetch,  ///< pointer; level
  Loop,      ///< begin, end, step, initial values. The block takes the index and the carried values
  While,     ///< initial values. Both blocks take the carried values; the first yields a Bool
  Branch,    ///< condition. The blocks are the two sides
  Call,      ///< arguments
  CallPointer,  ///< function, arguments
  // Only on GPUs.
  Barrier,  ///< none; 1 if it orders global memory too, else 0
  Leave,    ///< condition
  Report,   ///< pointer; code
};

struct Instruction;

struct Block {
  std::vector<Reg> arguments;
  std::vector<Instruction> instructions;
  std::vector<Reg> yields;
};

struct Instruction {
  Opcode opcode = Opcode::Constant;
  std::vector<Reg> operands;
  std::vector<Reg> results;
  ScalarOp op = ScalarOp::Add;      ///< Apply
  Scalar literal;                   ///< Constant
  std::vector<int64_t> immediates;  ///< lanes, shuffle masks, element sizes, cache levels
  std::string callee;               ///< Call
  std::vector<Block> blocks;        ///< Loop, While, Branch
};

/// Returns nothing. Its parameters are the arguments of its body.
struct Function {
  std::string name;
  Block body;
  /// A GPU kernel runs in groups of this many threads, which share `localBytes` of memory. Its
  /// first parameters are the `GpuParameter`s, and the host passes the rest.
  int threads = 0;
  int64_t localBytes = 0;
};

/// `kItem` numbers the threads of all groups. `kLocal` points to the group's memory.
enum GpuParameter : uint8_t { kGroup, kThread, kItem, kLocal, kFirstPassed };

bool usesFloat64(const Block& body);

/// Calls `visit` on each instruction, nested ones included.
void forEachInstruction(const Block& block, const std::function<void(const Instruction&)>& visit);

std::ostream& operator<<(std::ostream& out, const Type& type);
/// The body without the function's name: equal text means equal code.
std::ostream& operator<<(std::ostream& out, const Block& block);
std::ostream& operator<<(std::ostream& out, const Function& function);

}  // namespace ferrule::kernel

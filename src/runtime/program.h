// A compiled program as plain data: what the compiler writes and the runtime loads.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ferrule::runtime {

/// A position in `Entry::sizes`.
using SizeRef = uint32_t;

/// One instruction of the straight-line program that computes every size of a call.
struct SizeOp {
  enum class Kind : uint8_t {
    Constant,  ///< the value `a`
    Symbol,    ///< symbol `a`; the one after the entry's last is the number of threads
    Add,       ///< this and the rest combine the earlier results `a` and `b`
    Mul,
    FloorDiv,  ///< 0 if the divisor is 0
    Min,
    Max,
  };
  Kind kind = Kind::Constant;
  int64_t a = 0;
  int64_t b = 0;
};

/// Unless a step measures it, it is read from the first size of an input that is this symbol alone,
/// or else from such a stride.
struct Symbol {
  std::string name;
  int64_t min = 0;
  int64_t max = 0;
  bool measured = false;
};

struct Guard {
  SizeRef condition = 0;  ///< holds if at least 0
  std::string text;
};

/// DLPack's type code and width.
struct ElementType {
  uint8_t code = 0;
  uint8_t bits = 0;
};

struct TensorSpec {
  std::string name;
  ElementType type;
  std::vector<SizeRef> sizes;
  std::vector<SizeRef> strides;  ///< in elements; not compared along an axis of size 1
  bool written = false;          ///< an input that the call writes to
};

/// A tensor of fixed sizes that the host binds by name and never changes.
struct Weight {
  std::string name;
  ElementType type;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

/// Memory that the "prepare" entry fills from the weights. Programs that are bound to the same
/// weights share those with equal keys.
struct Prepared {
  std::string key;
  uint64_t bytes = 0;
};

/// A box of a weight's elements that lies unchanged in a prepared buffer. Offsets and strides are
/// in bytes. A weight that has remnants is dense, and they cover all of it.
struct Remnant {
  struct Axis {
    int64_t size = 0;
    int64_t weightStride = 0;
    int64_t preparedStride = 0;
  };
  uint32_t weight = 0;
  uint32_t prepared = 0;
  uint8_t bytes = 0;  ///< of one element
  int64_t weightOffset = 0;
  int64_t preparedOffset = 0;
  std::vector<Axis> axes;
};

/// A buffer whose size depends on data. Its block grows to hold it, and keeps its contents.
struct Growing {
  uint32_t block = 0;  ///< below the number of such buffers
  SizeRef bytes = 0;
};

struct Operand {
  /// A GPU's programs have no arena. Only they pass numbers, and the place for a kernel's failure.
  enum class Space : uint8_t { Input, Output, Weight, Prepared, Arena, Growing, Number, Status };
  Space space = Space::Arena;
  uint32_t index = 0;  ///< for Arena, the SizeRef of a byte offset; for Number, of the value
};

/// Steps run in order; each starts when the one before has finished.
struct Step {
  /// Every step runs a kernel. All but the first kind then act on the int64 in the last operand.
  enum class Kind : uint8_t {
    Kernel,
    Measure,  ///< makes it the value of symbol `argument`
    Begin,    ///< goes on at step `argument` if it is 0
    End,      ///< goes on at step `argument` unless it is 0
  };
  Kind kind = Kind::Kernel;
  uint32_t function = 0;  ///< position in `Image::entries`
  std::vector<Operand> operands;
  SizeRef tasks = 0;  ///< may be 0; on a GPU, groups of threads
  std::string label;  ///< for profiles
  uint32_t argument = 0;
};

/// "main" runs the model. "prepare", if present, has no inputs or outputs and runs once before it.
struct Entry {
  std::string name;
  std::vector<Symbol> symbols;
  std::vector<SizeOp> sizes;
  std::vector<Guard> guards;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  SizeRef arenaBytes = 0;    ///< per call, aligned to 64
  SizeRef scratchBytes = 0;  ///< per worker
  std::vector<Step> steps;
  std::vector<Growing> growing;
};

/// Code and constants for one instruction set, to be mapped at a page boundary. For a GPU, the
/// bytes are a `gpu::Code`, and the entries are 0.
struct Image {
  std::string isa;  ///< "avx2", "avx512", "neon", "opencl" or "cuda"
  std::vector<uint8_t> bytes;
  std::vector<uint64_t> entries;  ///< the offset of each function
};

struct Program {
  std::vector<Weight> weights;
  std::vector<Prepared> prepared;
  std::vector<Entry> entries;
  std::vector<std::string> messages;  ///< the failures that kernels report
  Image image;
  std::vector<Remnant> remnants;  ///< not stored if there are none; `recover` checks them
};

/// Versioned and checksummed. The same program gives the same bytes.
std::vector<uint8_t> serialize(const Program& program);
/// Checks the version, the checksum and every reference, and throws `runtime::Failure` if one is
/// bad.
Program deserialize(std::span<const uint8_t> bytes);

}  // namespace ferrule::runtime

// What a .ferrule file says about itself. Each record is stored field by field, in this order, so
// nothing here may change without a new format version; docs/file-format.md describes the bytes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/program.h"

namespace ferrule::runtime {

/// The file's first 48 bytes. The manifest follows.
struct FileHeader {
  std::array<char, 8> magic = {'\x89', 'F', 'E', 'R', 'R', 'U', 'L', 'E'};
  uint64_t version = 1;
  uint64_t fileBytes = 0;
  uint64_t manifestBytes = 0;
  uint64_t manifestChecksum = 0;  ///< every checksum is XXH3's 64 bits, with no seed
  uint64_t headerChecksum = 0;    ///< of the fields above
};

/// Bytes of the file, after the manifest. Sections start at multiples of 64 and do not overlap.
struct Section {
  uint64_t offset = 0;
  uint64_t bytes = 0;
  uint64_t checksum = 0;
};

/// Reserved space starts and ends with this, or if it is shorter than 32 bytes is filled with it
/// repeatedly. It counts as written once both ends, or those few bytes, differ from that.
constexpr std::string_view kReservedMark =
    "\xa5\xc3\xb5\xff\xe1\x96\xf7\xff"
    "reserved";

/// The 16 bytes right after reserved space. They are zero unless the writer chose to vouch for it.
struct Seal {
  uint64_t sealed = 0;  ///< 1 if the space is written, whatever it holds, and has this checksum
  uint64_t checksum = 0;
};

/// One of the tensors that the host passes or gets.
struct Port {
  std::string name;
  ElementType type;
  std::vector<int64_t> sizes;  ///< -1 where one varies
  bool written = false;
};

/// A weight that is stored as the model had it, or the first value of state.
struct StoredTensor {
  std::vector<std::string> names;  ///< programs use the first; tied weights have several
  ElementType type;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  ///< dense in some order of the axes
  bool reserved = false;         ///< to be written later; the section's checksum is then 0
  Section data;
};

/// The contents of the programs' `Prepared` buffers with this key.
struct StoredPacking {
  std::string key;
  Section data;
};

/// A number of one call.
struct Fact {
  enum class Kind : uint8_t {
    Size,     ///< of the model's input `tensor`, on axis `position`
    Stride,   ///< the same, as the program gets it
    Element,  ///< at `position` in the model's input `tensor`, which is int64 of rank 0 or 1
    Output,   ///< the one element of the program's output `tensor`: an integer or a bool
  };
  Kind kind = Kind::Size;
  uint32_t tensor = 0;
  uint32_t position = 0;
};

/// Where one of a program's inputs comes from.
struct Feed {
  enum class Kind : uint8_t {
    Input,    ///< the model's input `index`
    Carrier,  ///< a bool tensor with strides of 0, whose sizes are the elements of that input
    State,    ///< state `index`
    Seed,     ///< an int64 of rank 0
  };
  Kind kind = Kind::Input;
  uint32_t index = 0;
};

/// How one of the model's outputs is made.
struct Result {
  enum class Kind : uint8_t {
    Output,        ///< the program's output `index`; the other fields are unused
    ViewOfOutput,  ///< a view of it
    ViewOfInput,   ///< a copy of a view of the program's input `index`, after the run
    Number,        ///< of rank 0: `sizes[0]` as an int64, or as a bool whether it is at least 0
    Numbers,       ///< an int64 vector of the values of `sizes`
  };
  Kind kind = Kind::Output;
  uint32_t index = 0;
  ElementType type;
  std::vector<SizeRef> sizes;
  std::vector<SizeRef> strides;
  SizeRef byteOffset = 0;  ///< of a view, from the first element of what it views
};

struct Code {
  std::string isa;
  Section program;  ///< the result of `serialize`
};

/// One capture of the model. A call runs the first that fits, and copies inputs only if none does.
struct Variant {
  Section graph;  ///< graph text, which the runtime does not need
  std::vector<Code> code;
  std::vector<Fact> facts;
  std::vector<SizeOp> sizes;  ///< never empty; `Symbol` reads a fact
  std::vector<Guard> guards;  ///< besides the program's own; none depends on an output
  std::vector<Feed> feeds;
  std::vector<Result> results;
  /// Whether inputs with other strides may be copied. Not if the model's results or writes could
  /// then differ from eager's.
  bool takesCopies = false;
};

struct Manifest {
  std::string producer;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<StoredTensor> state;
  std::vector<StoredTensor> weights;    ///< without those that only `prepare` reads, if it has run
  std::vector<StoredPacking> packings;  ///< all of them, or none if a weight is reserved
  std::vector<Variant> variants;        ///< each has code for the same instruction sets
  std::string python;                   ///< JSON: how Python's arguments and results are nested
};

}  // namespace ferrule::runtime

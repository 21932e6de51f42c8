// A program's bytes: a header, then every field in order of declaration, little-endian.
#include <xxhash.h>

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "runtime/failure.h"
#include "runtime/kernel_abi.h"
#include "runtime/program.h"
#include "runtime/verify.h"

namespace ferrule::runtime {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Header {
  std::array<char, 8> magic = {'f', 'e', 'r', 'r', 'p', 'r', 'o', 'g'};
  uint32_t formatVersion = 1;
  uint32_t kernelAbiVersion = FERRULE_KERNEL_ABI_VERSION;
  uint64_t bodyBytes = 0;
  uint64_t checksum = 0;
};

template <typename T, typename Record>
concept Is = std::is_same_v<std::remove_const_t<T>, Record>;

// The layout of each record, stated once for writing and reading.
void fields(auto& io, Is<SizeOp> auto& x) { io(x.kind, x.a, x.b); }
void fields(auto& io, Is<Symbol> auto& x) { io(x.name, x.min, x.max, x.measured); }
void fields(auto& io, Is<Growing> auto& x) { io(x.block, x.bytes); }
void fields(auto& io, Is<Guard> auto& x) { io(x.condition, x.text); }
void fields(auto& io, Is<ElementType> auto& x) { io(x.code, x.bits); }
void fields(auto& io, Is<TensorSpec> auto& x) { io(x.name, x.type, x.sizes, x.strides, x.written); }
void fields(auto& io, Is<Weight> auto& x) { io(x.name, x.type, x.sizes, x.strides); }
void fields(auto& io, Is<Prepared> auto& x) { io(x.key, x.bytes); }
void fields(auto& io, Is<Remnant::Axis> auto& x) { io(x.size, x.weightStride, x.preparedStride); }
void fields(auto& io, Is<Remnant> auto& x) {
  io(x.weight, x.prepared, x.bytes, x.weightOffset, x.preparedOffset, x.axes);
}
void fields(auto& io, Is<Operand> auto& x) { io(x.space, x.index); }
void fields(auto& io, Is<Step> auto& x) {
  io(x.kind, x.function, x.operands, x.tasks, x.label, x.argument);
}
void fields(auto& io, Is<Image> auto& x) { io(x.isa, x.bytes, x.entries); }
void fields(auto& io, Is<Entry> auto& x) {
  io(x.name, x.symbols, x.sizes, x.guards, x.inputs, x.outputs, x.arenaBytes, x.scratchBytes,
     x.steps, x.growing);
}
void fields(auto& io, Is<Program> auto& x) {
  io(x.weights, x.prepared, x.entries, x.messages, x.image);
}

template <typename T>
concept Sequence = requires(T items) { items.size(); };

/// A sequence that is copied as one block.
template <typename T>
concept Block = Sequence<T> && std::is_arithmetic_v<typename T::value_type>;

struct Writer {
  std::vector<uint8_t> bytes;

  void operator()(const auto&... values) { (write(values), ...); }

  void copy(const void* data, size_t size) {
    const auto* first = static_cast<const uint8_t*>(data);
    bytes.insert(bytes.end(), first, first + size);
  }

  template <typename T>
  void write(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      copy(&value, sizeof(T));
    } else if constexpr (Block<T>) {
      write(uint64_t{value.size()});
      copy(value.data(), value.size() * sizeof(typename T::value_type));
    } else if constexpr (Sequence<T>) {
      write(uint64_t{value.size()});
      for (const auto& item : value) write(item);
    } else {
      fields(*this, value);
    }
  }
};

struct Reader {
  std::span<const uint8_t> rest;

  void operator()(auto&... values) { (read(values), ...); }

  void expect(uint64_t count, size_t bytesEach) const {
    if (count > rest.size() / bytesEach) failDamaged("it ends too early");
  }

  void copy(void* data, size_t size) {
    expect(size, 1);
    if (size > 0) std::memcpy(data, rest.data(), size);
    rest = rest.subspan(size);
  }

  template <typename T>
  T next() {
    T value{};
    copy(&value, sizeof(T));
    return value;
  }

  template <typename T>
  void read(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = next<uint8_t>() != 0;
    } else if constexpr (std::is_scalar_v<T>) {
      value = next<T>();
    } else if constexpr (Block<T>) {
      const auto count = next<uint64_t>();
      expect(count, sizeof(typename T::value_type));
      value.resize(count);
      copy(value.data(), count * sizeof(typename T::value_type));
    } else if constexpr (Sequence<T>) {
      for (auto count = next<uint64_t>(); count > 0; --count) read(value.emplace_back());
    } else {
      fields(*this, value);
    }
  }
};

uint64_t checksum(std::span<const uint8_t> body) { return XXH3_64bits(body.data(), body.size()); }

void checkHeader(const Header& header, std::span<const uint8_t> body) {
  const Header ours;
  if (header.magic != ours.magic) {
    throw Failure(FERRULE_BAD_PROGRAM, "the bytes are not a Ferrule program");
  }
  if (header.formatVersion != ours.formatVersion ||
      header.kernelAbiVersion != ours.kernelAbiVersion) {
    throw Failure(FERRULE_BAD_PROGRAM, "the program has version ", header.formatVersion, ".",
                  header.kernelAbiVersion, ", but this runtime reads ", ours.formatVersion, ".",
                  ours.kernelAbiVersion, "; compile it again");
  }
  if (header.bodyBytes != body.size()) {
    failDamaged(toText("expected ", header.bodyBytes, " bytes of content, got ", body.size()));
  }
  if (header.checksum != checksum(body)) failDamaged("its checksum is wrong");
}

}  // namespace

std::vector<uint8_t> serialize(const Program& program) {
  Writer writer{std::vector<uint8_t>(sizeof(Header))};
  writer(program);
  if (!program.remnants.empty()) writer(program.remnants);
  const auto body = std::span(writer.bytes).subspan(sizeof(Header));
  const Header header{.bodyBytes = body.size(), .checksum = checksum(body)};
  std::memcpy(writer.bytes.data(), &header, sizeof(Header));
  return std::move(writer.bytes);
}

Program deserialize(std::span<const uint8_t> bytes) {
  Reader reader{bytes};
  const auto header = reader.next<Header>();
  checkHeader(header, reader.rest);
  Program program;
  reader(program);
  if (!reader.rest.empty()) reader(program.remnants);
  if (!reader.rest.empty()) failDamaged("bytes follow its end");
  verify(program);
  return program;
}

}  // namespace ferrule::runtime

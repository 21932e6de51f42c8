// A program's bytes: a header, then every field in order of declaration, little-endian. Saved
// files hold these bytes, so any change needs a new version, and a reader for the old one.
#include <xxhash.h>

#include <array>
#include <cstring>

#include "runtime/encoding.h"
#include "runtime/failure.h"
#include "runtime/gpu/code.h"
#include "runtime/kernel_abi.h"
#include "runtime/program.h"
#include "runtime/verify.h"

namespace ferrule::runtime {

void fields(auto& io, Is<Symbol> auto& x) { io(x.name, x.min, x.max, x.measured); }
void fields(auto& io, Is<Growing> auto& x) { io(x.block, x.bytes); }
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

namespace {

/// A GPU's programs have operands that the first version lacks.
constexpr uint32_t kGpuVersion = 2;

struct Header {
  std::array<char, 8> magic = {'f', 'e', 'r', 'r', 'p', 'r', 'o', 'g'};
  uint32_t formatVersion = 1;
  uint32_t kernelAbiVersion = FERRULE_KERNEL_ABI_VERSION;
  uint64_t bodyBytes = 0;
  uint64_t checksum = 0;
};

void checkHeader(const Header& header, std::span<const uint8_t> body) {
  const Header ours;
  if (header.magic != ours.magic) {
    throw Failure(FERRULE_BAD_PROGRAM, "the bytes are not a Ferrule program");
  }
  if ((header.formatVersion != ours.formatVersion && header.formatVersion != kGpuVersion) ||
      header.kernelAbiVersion != ours.kernelAbiVersion) {
    throw Failure(FERRULE_BAD_PROGRAM, "the program has version ", header.formatVersion, ".",
                  header.kernelAbiVersion, ", but this runtime reads up to ", kGpuVersion, ".",
                  ours.kernelAbiVersion, "; compile it again");
  }
  if (header.bodyBytes != body.size()) {
    failDamaged(toText("expected ", header.bodyBytes, " bytes of content, got ", body.size()));
  }
  if (header.checksum != checksum(body)) failDamaged("its checksum is wrong");
}

}  // namespace

uint64_t checksum(std::span<const uint8_t> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::vector<uint8_t> serialize(const Program& program) {
  Writer writer{std::vector<uint8_t>(sizeof(Header))};
  writer(program);
  if (!program.remnants.empty()) writer(program.remnants);
  const auto body = std::span(writer.bytes).subspan(sizeof(Header));
  Header header{.bodyBytes = body.size(), .checksum = checksum(body)};
  if (gpu::isApi(program.image.isa)) header.formatVersion = kGpuVersion;
  std::memcpy(writer.bytes.data(), &header, sizeof(Header));
  return std::move(writer.bytes);
}

Program deserialize(std::span<const uint8_t> bytes) {
  Reader reader{bytes, failDamaged};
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

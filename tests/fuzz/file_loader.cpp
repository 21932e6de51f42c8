// A libFuzzer target for the loader of .ferrule files. It makes no runner, so no code of theirs
// runs.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "ferrule/runtime.h"
#include "runtime/model/manifest_encoding.h"

namespace ferrule::runtime {
namespace {

using Bytes = std::span<uint8_t>;

/// A program's header ends with the length and the checksum of what follows it.
void repairProgram(Bytes program) {
  constexpr size_t kHeaderBytes = 32;
  if (program.size() < kHeaderBytes) return;
  const Bytes body = program.subspan(kHeaderBytes);
  const std::array<uint64_t, 2> ending = {body.size(), checksum(body)};
  std::memcpy(&program[kHeaderBytes - sizeof(ending)], ending.data(), sizeof(ending));
}

void repairSections(Bytes file, Manifest& manifest) {
  const auto repair = [&](Section& section, bool isProgram = false) {
    if (section.offset > file.size() || section.bytes > file.size() - section.offset) return;
    const Bytes contents = file.subspan(section.offset, section.bytes);
    if (isProgram) repairProgram(contents);
    section.checksum = checksum(contents);
  };
  for (StoredTensor& tensor : manifest.state) repair(tensor.data);
  for (StoredTensor& tensor : manifest.weights) repair(tensor.data);
  for (StoredPacking& packing : manifest.packings) repair(packing.data);
  for (Variant& variant : manifest.variants) {
    repair(variant.graph);
    for (Code& code : variant.code) repair(code.program, true);
  }
}

/// Makes the lengths and checksums right, or nearly every mutation would stop at the first.
void repair(Bytes file) {
  FileHeader header;
  if (file.size() < sizeof(header)) return;
  const Bytes rest = file.subspan(sizeof(header));
  try {
    Reader reader{rest, [](std::string_view) { throw std::out_of_range("the manifest"); }};
    Manifest manifest;
    reader(manifest);
    repairSections(file, manifest);
    Writer writer;
    writer(manifest);
    std::ranges::copy(writer.bytes, rest.begin());
    header.manifestBytes = writer.bytes.size();
  } catch (const std::out_of_range&) {
    header.manifestBytes = rest.size();
  }
  header.fileBytes = file.size();
  header.manifestChecksum = checksum(rest.first(header.manifestBytes));
  std::memcpy(file.data(), &header, sizeof(header));
  header.headerChecksum = checksum(file.first(offsetof(FileHeader, headerChecksum)));
  std::memcpy(file.data(), &header, sizeof(header));
}

/// A file is either opened, or refused as damaged or foreign.
void open(std::span<const uint8_t> file, uint32_t flags) {
  ferrule_model* model = nullptr;
  char* message = nullptr;
  const ferrule_status status =
      ferrule_model_load(file.data(), file.size(), flags, &model, &message);
  if (status != FERRULE_OK && status != FERRULE_BAD_PROGRAM && status != FERRULE_WRONG_CPU) {
    std::fprintf(stderr, "status %d: %s\n", status, message);
    std::abort();
  }
  ferrule_message_free(message);
  ferrule_model_free(model);
}

}  // namespace
}  // namespace ferrule::runtime

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace ferrule::runtime;
  open({data, size}, FERRULE_OPEN_TRUST_WEIGHTS);
  std::vector<uint8_t> file(data, data + size);
  repair(file);
  open(file, 0);
  open(file, FERRULE_OPEN_DESCRIBE);
  return 0;
}

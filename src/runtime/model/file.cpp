#include "runtime/model/file.h"

#include <algorithm>
#include <atomic>

#include "runtime/failure.h"
#include "runtime/isa.h"
#include "runtime/model/limits.h"
#include "runtime/model/manifest_encoding.h"
#include "runtime/model/verify_manifest.h"
#include "runtime/model/wide_checksum.h"
#include "runtime/thread_pool.h"

namespace ferrule::runtime {
namespace {

using Bytes = std::span<const uint8_t>;

constexpr uint64_t kSectionAlignment = 64;
/// Less than this is not worth a thread, and more threads than that only wait for memory.
constexpr uint64_t kBytesPerThread = uint64_t{8} << 20;
constexpr uint64_t kMostCheckingThreads = 8;
constexpr uint64_t kWorthPrefaulting = uint64_t{256} << 10;

std::string_view asText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

[[noreturn]] void failForeign(std::string_view text) {
  const char* advice = "";
  if (text.starts_with("PK\3\4")) {
    advice = " but a zip archive; `ferrule compile` makes one from a .pt2 file";
  } else if (text.starts_with("version https://git-lfs")) {
    advice = " but a Git LFS pointer; fetch the file that it stands for";
  }
  throw Failure(FERRULE_BAD_PROGRAM, "this is not a .ferrule file", advice);
}

[[noreturn]] void failTruncated(uint64_t found, std::string_view wanted) {
  throw Failure(FERRULE_BAD_PROGRAM, "the file is truncated: it has ", found, " bytes of ", wanted,
                "; copy or save it again");
}

bool holdsMark(std::string_view space) {
  if (space.size() >= 2 * kReservedMark.size()) {
    return space.starts_with(kReservedMark) || space.ends_with(kReservedMark);
  }
  for (size_t index = 0; index < space.size(); ++index) {
    if (space[index] != kReservedMark[index % kReservedMark.size()]) return false;
  }
  return !space.empty();
}

}  // namespace

FileHeader readHeader(Bytes bytes) {
  const FileHeader ours;
  const std::string_view magic(ours.magic.data(), ours.magic.size());
  if (!magic.starts_with(asText(bytes).substr(0, magic.size()))) failForeign(asText(bytes));
  if (bytes.size() < sizeof(FileHeader)) {
    failTruncated(bytes.size(), toText("at least ", sizeof(FileHeader)));
  }
  const auto header = Reader{bytes, failDamagedFile}.next<FileHeader>();
  const bool sound =
      header.headerChecksum == checksum(bytes.first(offsetof(FileHeader, headerChecksum)));
  if (header.version > ours.version) {
    throw Failure(FERRULE_BAD_PROGRAM, "the file has format version ", header.version,
                  ", which is newer than this runtime's ", ours.version,
                  sound ? "" : ", or its header is damaged", "; upgrade Ferrule");
  }
  if (!sound) failDamagedFile("the checksum of its header is wrong");
  if (header.version != ours.version) failDamagedFile("it has format version 0");
  if (bytes.size() < header.fileBytes) failTruncated(bytes.size(), toText(header.fileBytes));
  if (bytes.size() > header.fileBytes) {
    failDamagedFile(toText(bytes.size() - header.fileBytes, " bytes follow its end"));
  }
  checkLimit(header.manifestBytes, kMaxManifestBytes, "bytes in its manifest");
  if (header.manifestBytes > bytes.size() - sizeof(FileHeader)) {
    failDamagedFile("its manifest is longer than the file");
  }
  return header;
}

ModelFile::ModelFile(os::Mapping mapping)
    : mapping_(std::move(mapping)), header_(readHeader(bytes())) {
  Reader reader{bytes().subspan(sizeof(FileHeader), header_.manifestBytes), failDamagedFile};
  if (checksum(reader.rest) != header_.manifestChecksum) {
    failDamagedFile("the checksum of its manifest is wrong");
  }
  reader(manifest_);
  if (!reader.rest.empty()) failDamagedFile("bytes follow the end of its manifest");
  verifyManifest(manifest_);
  listParts();
  checkPlaces();
}

void ModelFile::listParts() {
  for (const StoredTensor& tensor : manifest_.state) {
    parts_.push_back({tensor.data, {"state", tensor.names[0]}, false, tensor.reserved});
  }
  for (const StoredTensor& tensor : manifest_.weights) {
    parts_.push_back({tensor.data, {"weight", tensor.names[0]}, false, tensor.reserved, true});
  }
  for (const StoredPacking& packing : manifest_.packings) {
    parts_.push_back({packing.data, {"packed weight", packing.key}});
  }
  for (const Variant& variant : manifest_.variants) {
    parts_.push_back({variant.graph, {"section", "graph"}, true});
    for (const Code& code : variant.code) {
      parts_.push_back({code.program, {"the code for", code.isa}, true});
    }
  }
}

void ModelFile::checkPlaces() {
  const uint64_t size = header_.fileBytes;
  for (const Part& part : parts_) {
    if (part.section.offset > size || part.section.bytes > size || part.end() > size) {
      failDamagedFile(toText(part.subject, " lies beyond its end"));
    }
    if (part.section.offset % kSectionAlignment != 0) {
      failDamagedFile(toText(part.subject, " does not start at a multiple of 64"));
    }
  }
  std::erase_if(parts_, [](const Part& part) { return part.end() == part.section.offset; });
  std::ranges::sort(parts_, {}, [](const Part& part) { return part.section.offset; });
  uint64_t taken = sizeof(FileHeader) + header_.manifestBytes;
  for (const Part& part : parts_) {
    if (part.section.offset < taken) {
      failDamagedFile(toText(part.subject, " overlaps what lies before it"));
    }
    taken = part.end();
  }
}

Seal ModelFile::sealAfter(const Section& section) const {
  const auto seal =
      Reader{bytes().subspan(section.offset + section.bytes), failDamagedFile}.next<Seal>();
  if (seal.sealed > 1 || (seal.sealed == 0 && seal.checksum != 0)) {
    failDamagedFile(toText("something was written past the end of the space reserved at offset ",
                           section.offset));
  }
  return seal;
}

bool ModelFile::isMissing(const StoredTensor& tensor) const {
  return tensor.reserved && sealAfter(tensor.data).sealed == 0 &&
         holdsMark(asText(contents(tensor.data)));
}

void ModelFile::checkCode() const {
  std::vector<Part> code = parts_;
  std::erase_if(code, [](const Part& part) { return !part.isCode; });
  checkContents(std::move(code));
}

void ModelFile::checkData() const {
  std::vector<Part> data;
  for (Part part : parts_) {
    if (part.reserved) {
      const Seal seal = sealAfter(part.section);
      if (seal.sealed == 0) continue;
      part.section.checksum = seal.checksum;
    }
    if (!part.isCode) data.push_back(part);
  }
  checkContents(std::move(data));
  checkPadding();
}

void ModelFile::checkPadding() const {
  uint64_t position = sizeof(FileHeader) + header_.manifestBytes;
  const auto checkUpTo = [&](uint64_t end) {
    for (; position < end; ++position) {
      if (bytes()[position] != 0) failDamagedFile(toText("byte ", position, " should be 0"));
    }
  };
  for (const Part& part : parts_) {
    checkUpTo(part.section.offset);
    position = part.end();
  }
  checkUpTo(header_.fileBytes);
}

void ModelFile::checkContents(std::vector<Part> parts) const {
  // The largest go first, so that the threads finish together.
  std::ranges::sort(parts, std::greater(), [](const Part& part) { return part.section.bytes; });
  uint64_t total = 0;
  for (const Part& part : parts) total += part.section.bytes;
  uint64_t threads = std::min({total / kBytesPerThread, kMostCheckingThreads, parts.size()});
  threads = threads > 1 ? std::min<uint64_t>(threads, os::processors()) : 1;

  const bool wide = !instructionSets().empty();
  std::vector<uint64_t> found(parts.size());
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t index = next++; index < parts.size(); index = next++) {
      const Bytes data = contents(parts[index].section);
      const bool isLarge = data.size() >= kWorthPrefaulting;
      if (isLarge) os::prefault(data);
      found[index] = wide ? wideChecksum(data.data(), data.size()) : checksum(data);
      // A run reads all of a packing, but only a few rows of an embedding.
      if (isLarge && parts[index].isPlainWeight && mapping_.isFile) os::unfault(data);
    }
  };
  ThreadPool().run(
      static_cast<int32_t>(threads),
      [](void* shared, int32_t /*worker*/) { (*static_cast<decltype(work)*>(shared))(); }, &work);

  for (size_t index = 0; index < parts.size(); ++index) {
    if (found[index] == parts[index].section.checksum) continue;
    failDamagedFile(toText("the checksum of ", parts[index].subject, " is wrong"));
  }
}

}  // namespace ferrule::runtime

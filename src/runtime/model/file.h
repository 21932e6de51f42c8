// The bytes of a .ferrule file: its header, its manifest, and the sections that the manifest lists.
#pragma once

#include <span>
#include <vector>

#include "runtime/model/manifest.h"
#include "runtime/os.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {

/// Throws Failure unless the bytes start with a sound header of this version, and have the length
/// that it states.
FileHeader readHeader(std::span<const uint8_t> bytes);

class ModelFile {
 public:
  /// Checks the header, the manifest and where the sections lie, but not their contents.
  explicit ModelFile(os::Mapping mapping);
  ModelFile(const ModelFile&) = delete;
  ModelFile& operator=(const ModelFile&) = delete;

  const FileHeader& header() const { return header_; }
  const Manifest& manifest() const { return manifest_; }

  std::span<const uint8_t> contents(const Section& section) const {
    return bytes().subspan(section.offset, section.bytes);
  }

  /// Whether its space is reserved and still unwritten.
  bool isMissing(const StoredTensor& tensor) const;

  /// The checksums of the graphs and the programs.
  void checkCode() const;
  /// The checksums of the weights, the packings and the state, and the padding between sections.
  void checkData() const;

 private:
  /// A section, with what it holds.
  struct Part {
    Section section;
    Subject subject;
    bool isCode = false;
    bool reserved = false;
    bool isPlainWeight = false;

    uint64_t end() const { return section.offset + section.bytes + (reserved ? sizeof(Seal) : 0); }
  };

  std::span<const uint8_t> bytes() const {
    return {reinterpret_cast<const uint8_t*>(mapping_.pages.get()), mapping_.bytes};
  }

  void listParts();
  void checkPlaces();
  void checkPadding() const;
  void checkContents(std::vector<Part> parts) const;
  Seal sealAfter(const Section& section) const;

  os::Mapping mapping_;
  FileHeader header_;
  Manifest manifest_;
  std::vector<Part> parts_;  ///< those that take space, by offset
};

}  // namespace ferrule::runtime

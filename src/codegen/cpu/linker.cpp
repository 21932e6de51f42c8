#include "codegen/cpu/linker.h"

#include <llvm/BinaryFormat/ELF.h>
#include <llvm/Object/ELF.h>
#include <llvm/Support/Endian.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "support/error.h"

namespace ferrule::codegen {
namespace {

namespace elf = llvm::ELF;
using ElfFile = llvm::object::ELF64LEFile;
using Section = ElfFile::Elf_Shdr;
using Symbol = ElfFile::Elf_Sym;
using llvm::support::endian::read32le;
using llvm::support::endian::write32le;

/// The image is mapped at a multiple of this, which is also the reach of AArch64's ADRP.
constexpr int kPageBits = 12;

template <typename T>
T take(llvm::Expected<T> value) {
  FERRULE_CHECK(value, "cannot read an object: ", llvm::toString(value.takeError()));
  return std::move(*value);
}

/// A 32-bit word of the image that must come to refer to `target`.
struct Relocation {
  uint32_t type;
  uint8_t* word;
  int64_t place;
  int64_t target;

  void setField(int position, int width, int64_t value) const {
    const auto mask = static_cast<uint32_t>(llvm::maxUIntN(width) << position);
    write32le(word, (read32le(word) & ~mask) | ((static_cast<uint32_t>(value) << position) & mask));
  }

  void setSignedField(int position, int width, int64_t value) const {
    FERRULE_CHECK(llvm::isIntN(width, value), "relocation ", type, " is out of range");
    setField(position, width, value);
  }

  void setPageOffset(int scaleBits) const {
    FERRULE_CHECK(target % (1 << scaleBits) == 0, "relocation ", type, " is misaligned");
    setField(10, 12, (target % (1 << kPageBits)) >> scaleBits);
  }
};

void relocateX86(const Relocation& relocation) {
  FERRULE_CHECK(relocation.type == elf::R_X86_64_PC32 || relocation.type == elf::R_X86_64_PLT32,
                "unsupported x86-64 relocation ", relocation.type);
  relocation.setSignedField(0, 32, relocation.target - relocation.place);
}

void relocateAArch64(const Relocation& relocation) {
  switch (relocation.type) {
    case elf::R_AARCH64_CALL26:
    case elf::R_AARCH64_JUMP26:
      return relocation.setSignedField(0, 26, (relocation.target - relocation.place) / 4);
    case elf::R_AARCH64_ADR_PREL_PG_HI21: {
      const int64_t pages = (relocation.target >> kPageBits) - (relocation.place >> kPageBits);
      relocation.setField(29, 2, pages);
      return relocation.setSignedField(5, 19, pages >> 2);
    }
    case elf::R_AARCH64_ADD_ABS_LO12_NC:
    case elf::R_AARCH64_LDST8_ABS_LO12_NC:
      return relocation.setPageOffset(0);
    case elf::R_AARCH64_LDST16_ABS_LO12_NC:
      return relocation.setPageOffset(1);
    case elf::R_AARCH64_LDST32_ABS_LO12_NC:
      return relocation.setPageOffset(2);
    case elf::R_AARCH64_LDST64_ABS_LO12_NC:
      return relocation.setPageOffset(3);
    case elf::R_AARCH64_LDST128_ABS_LO12_NC:
      return relocation.setPageOffset(4);
    default:
      FERRULE_FAIL("unsupported AArch64 relocation ", relocation.type);
  }
}

class Linker {
 public:
  /// Appends the object's code and constants. `bytes` must outlive the linker.
  void add(const std::string& bytes) {
    Object& object = objects_.emplace_back(take(ElfFile::create(bytes)));
    for (const Section& section : take(object.file.sections())) {
      object.offsets.push_back(place(object.file, section));
      if (section.sh_type == elf::SHT_SYMTAB) {
        object.symbols = take(object.file.symbols(&section));
        object.names = take(object.file.getStringTableForSymtab(section));
      }
    }
    for (const Symbol& symbol : object.symbols) {
      if (symbol.isUndefined() || !symbol.isExternal()) continue;
      const std::string_view name = take(symbol.getName(object.names));
      FERRULE_CHECK(globals_.emplace(name, offsetOf(object, symbol)).second, name,
                    " is defined twice");
    }
  }

  uint64_t offsetOf(std::string_view name) const {
    const auto found = globals_.find(name);
    FERRULE_CHECK(found != globals_.end(), "the generated code imports ", name);
    return found->second;
  }

  std::vector<uint8_t> finish() {
    for (const Object& object : objects_) {
      for (const Section& section : take(object.file.sections())) {
        if (section.sh_type == elf::SHT_RELA) relocate(object, section);
      }
    }
    return std::move(image_);
  }

 private:
  struct Object {
    explicit Object(const ElfFile& file) : file(file) {}

    ElfFile file;
    std::vector<std::optional<uint64_t>> offsets;  ///< by section; none if it is not loaded
    llvm::ArrayRef<Symbol> symbols;
    llvm::StringRef names;
  };

  std::optional<uint64_t> place(const ElfFile& file, const Section& section) {
    if ((section.sh_flags & elf::SHF_ALLOC) == 0) return std::nullopt;
    FERRULE_CHECK(section.sh_type == elf::SHT_PROGBITS && (section.sh_flags & elf::SHF_WRITE) == 0,
                  "section ", take(file.getSectionName(section)).str(),
                  " is neither code nor constants");
    const uint64_t offset =
        llvm::alignTo(image_.size(), std::max<uint64_t>(section.sh_addralign, 1));
    const llvm::ArrayRef<uint8_t> contents = take(file.getSectionContents(section));
    image_.resize(offset);
    image_.insert(image_.end(), contents.begin(), contents.end());
    return offset;
  }

  uint64_t offsetOf(const Object& object, const Symbol& symbol) const {
    if (symbol.isUndefined()) return offsetOf(take(symbol.getName(object.names)));
    const std::optional<uint64_t> section = object.offsets.at(symbol.st_shndx);
    FERRULE_CHECK(section, "a symbol is in a section that is not loaded");
    return *section + symbol.st_value;
  }

  void relocate(const Object& object, const Section& relocations) {
    const std::optional<uint64_t> section = object.offsets.at(relocations.sh_info);
    if (!section) return;
    const bool isX86 = object.file.getHeader().e_machine == elf::EM_X86_64;
    for (const auto& entry : take(object.file.relas(relocations))) {
      const uint64_t place = *section + entry.r_offset;
      const uint64_t symbol = offsetOf(object, object.symbols[entry.getSymbol(false)]);
      const Relocation relocation = {entry.getType(false), &image_.at(place),
                                     static_cast<int64_t>(place),
                                     static_cast<int64_t>(symbol) + entry.r_addend};
      (isX86 ? relocateX86 : relocateAArch64)(relocation);
    }
  }

  std::vector<Object> objects_;
  std::unordered_map<std::string_view, uint64_t> globals_;
  std::vector<uint8_t> image_;
};

}  // namespace

runtime::Image link(std::span<const std::string> objects,
                    std::span<const std::string> entrySymbols) {
  Linker linker;
  for (const std::string& object : objects) linker.add(object);
  runtime::Image image;
  for (const std::string& symbol : entrySymbols) image.entries.push_back(linker.offsetOf(symbol));
  image.bytes = linker.finish();
  return image;
}

}  // namespace ferrule::codegen

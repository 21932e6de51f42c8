// The Linux implementation of os.h.
#include "python/os.h"

#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>

#include <array>
#include <cstdio>
#include <memory>
#include <string_view>

namespace ferrule::python::os {
namespace {

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

using File = std::unique_ptr<std::FILE, Close>;

template <typename T>
bool readAt(const File& file, uint64_t offset, T& value) {
  return std::fseek(file.get(), static_cast<long>(offset), SEEK_SET) == 0 &&
         std::fread(&value, sizeof(T), 1, file.get()) == 1;
}

std::string readHexadecimal(const File& file, uint64_t offset, uint64_t count) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (uint8_t byte = 0; count > 0; --count, ++offset) {
    if (!readAt(file, offset, byte)) return {};
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

std::string findBuildId(const File& file, const Elf64_Phdr& segment) {
  const uint64_t alignment = segment.p_align == 8 ? 8 : 4;
  const auto padded = [&](uint64_t offset) { return (offset + alignment - 1) & ~(alignment - 1); };
  struct {
    Elf64_Nhdr header;
    std::array<char, 4> owner;
  } note{};
  uint64_t offset = segment.p_offset;
  while (offset < segment.p_offset + segment.p_filesz && readAt(file, offset, note)) {
    const uint64_t content = padded(offset + sizeof(note.header) + note.header.n_namesz);
    if (note.header.n_type == NT_GNU_BUILD_ID && note.owner == std::to_array("GNU")) {
      return readHexadecimal(file, content, note.header.n_descsz);
    }
    offset = padded(content + note.header.n_descsz);
  }
  return {};
}

}  // namespace

std::string besideExtension(const char* name) {
  Dl_info extension{};
  if (dladdr(reinterpret_cast<void*>(&besideExtension), &extension) == 0) return name;
  const std::string path = extension.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + name;
}

void* loadLibrary(const std::string& path, std::string& cause) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) cause = dlerror();
  return library;
}

void* findLoadedLibrary(const std::string& path) {
  return dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

void* findSymbol(void* library, const char* name) { return dlsym(library, name); }

std::string readBuildId(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rbe"));
  Elf64_Ehdr header{};
  if (!file || !readAt(file, 0, header)) return {};
  for (uint64_t index = 0; index < header.e_phnum; ++index) {
    Elf64_Phdr segment{};
    if (!readAt(file, header.e_phoff + index * header.e_phentsize, segment)) return {};
    if (segment.p_type != PT_NOTE) continue;
    if (std::string id = findBuildId(file, segment); !id.empty()) return id;
  }
  return {};
}

bool isForkedChild() {
  static bool forked = false;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked;
}

}  // namespace ferrule::python::os

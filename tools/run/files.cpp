#include "files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "npy.h"
#include "problem.h"
#include "safetensors.h"

namespace ferrule::tool {
namespace {

enum class Destination { Safetensors, Npy, Folder };

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

struct Mapping {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
};

Mapping mapFile(const std::string& path) {
  // Opening a pipe would otherwise wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status = {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail(Exit::BadInput, std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail(Exit::BadInput, "it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) fail(Exit::BadInput, "it is empty");
  void* data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) fail(Exit::BadInput, "cannot map it: ", std::strerror(errno));
  return {{static_cast<std::byte*>(data), size},
          {data, [size](void* memory) { munmap(memory, size); }}};
}

std::vector<Array> parse(std::span<std::byte> file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (isNpy(file)) return {parseNpy(file)};
  if (text.starts_with("PK\3\4")) {
    fail(Exit::BadInput, "it is a zip archive, as numpy.savez and torch.save write; ",
         "use numpy.save or safetensors instead");
  }
  if (isSafetensors(file)) return parseSafetensors(file);
  fail(Exit::BadInput, "it is neither a .npy nor a safetensors file");
}

bool writeAll(int file, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t written = write(file, static_cast<const char*>(data) + done, bytes - done);
    if (written < 0) return false;
    done += written;
  }
  return true;
}

void writeFile(const std::string& path, const std::string& header, std::span<const Array> arrays) {
  const std::string temporary = toText(path, ".", getpid(), ".tmp");
  const Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  bool good = file.get() >= 0 && writeAll(file.get(), header.data(), header.size());
  for (const Array& array : arrays) good = good && writeAll(file.get(), array.data, array.bytes());
  if (good && fsync(file.get()) == 0 && std::rename(temporary.c_str(), path.c_str()) == 0) return;
  const int cause = errno;
  if (file.get() >= 0) unlink(temporary.c_str());
  fail(Exit::CannotWrite, "cannot write ", path, ": ", std::strerror(cause));
}

Destination destinationOf(const std::string& path) {
  if (path.ends_with(".safetensors")) return Destination::Safetensors;
  if (path.ends_with(".npy")) return Destination::Npy;
  // Making a folder called out.npz would surprise.
  const size_t dot = path.find_last_of("./");
  struct stat status = {};
  const bool isFolder = stat(path.c_str(), &status) == 0
                            ? S_ISDIR(status.st_mode)
                            : dot == std::string::npos || path[dot] == '/';
  if (isFolder) return Destination::Folder;
  fail(Exit::BadUsage, "cannot tell how to write ", path,
       ": name a .npy file, a .safetensors file or a folder, with '/' at its end");
}

/// The file that takes a tensor.
std::string fileFor(const std::string& path, std::string name, const ElementType& type) {
  if (destinationOf(path) != Destination::Folder) return path;
  std::ranges::replace(name, '/', '_');
  return toText(path, path.ends_with('/') ? "" : "/", name,
                type.inNpy.empty() ? ".safetensors" : ".npy");
}

void writeSafetensors(const std::string& path, std::span<const Array> arrays) {
  // With the widest elements first, every tensor is aligned.
  std::vector<Array> ordered;
  for (int bytes = 8; bytes > 0; bytes /= 2) {
    for (const Array& array : arrays) {
      if (array.type->bytes == bytes) ordered.push_back(array);
    }
  }
  writeFile(path, safetensorsHeader(ordered), ordered);
}

}  // namespace

bool exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::vector<Array> readArrays(const std::string& path) {
  try {
    const Mapping file = mapFile(path);
    std::vector<Array> arrays = parse(file.bytes);
    for (Array& array : arrays) array.owner = file.owner;
    return arrays;
  } catch (const Problem& problem) {
    fail(Exit::BadInput, "cannot read ", path, ": ", problem.what());
  }
}

Array usable(Array array, const std::string& path) {
  if (array.type == nullptr) {
    fail(Exit::BadInput, "'", array.name, "' in ", path,
         " has a dtype that is not supported; save it with the model's dtype");
  }
  if (array.type->code == kDLBool) {
    for (std::byte& element : std::span(array.data, array.bytes())) {
      if (element > std::byte{1}) element = std::byte{1};
    }
  }
  return array;
}

std::vector<std::string> checkDestination(const std::string& path,
                                          std::span<const ferrule_tensor_info> tensors) {
  const Destination destination = destinationOf(path);
  if (destination == Destination::Npy && tensors.size() != 1) {
    fail(Exit::BadUsage, path, " can hold one tensor, and there are ", tensors.size(),
         "; name a .safetensors file or a folder");
  }
  std::vector<std::string> files;
  for (const ferrule_tensor_info& tensor : tensors) {
    const ElementType& type = typeOf(tensor.dtype);
    const std::string file = fileFor(path, tensor.name, type);
    if ((file.ends_with(".npy") ? type.inNpy : type.inSafetensors).empty()) {
      const bool neither = type.inNpy.empty() && type.inSafetensors.empty();
      fail(Exit::BadUsage, "'", tensor.name, "' is ", type.name, ", which ", file, " cannot hold; ",
           neither ? "cast it in the model" : "name a folder, or a file of the other format");
    }
    if (files.empty() || destination == Destination::Folder) files.push_back(file);
  }
  return files;
}

void writeArrays(const std::string& path, std::vector<Array> arrays) {
  const Destination destination = destinationOf(path);
  for (Array& array : arrays) array = array.inCOrder();
  if (destination == Destination::Safetensors) return writeSafetensors(path, arrays);
  if (destination == Destination::Folder && mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) {
    fail(Exit::CannotWrite, "cannot create the folder ", path, ": ", std::strerror(errno));
  }
  for (const Array& array : arrays) {
    const std::string file = fileFor(path, array.name, *array.type);
    if (file.ends_with(".npy")) {
      writeFile(file, npyHeader(array), {&array, 1});
    } else {
      writeSafetensors(file, {&array, 1});
    }
  }
}

}  // namespace ferrule::tool

// CUDA through its driver alone, in each device's primary context, which torch and CuPy use too.
#include <array>
#include <mutex>

#include "runtime/failure.h"
#include "runtime/gpu/device.h"
#include "runtime/gpu/driver.h"
#include "runtime/os.h"

namespace ferrule::runtime::gpu {
namespace {

using Handle = void*;

constexpr int kOutOfMemory = 2;

enum Attribute : uint8_t {
  kThreads = 1,
  kSharedBytes = 8,
  kProcessors = 16,
  kMajor = 75,
  kMinor = 76
};

/// Each returns 0 on success. The driver's addresses are 64-bit integers, passed like pointers.
struct Cuda {
  Driver library{{"libcuda.so.1"},
                 "the target 'cuda' needs NVIDIA's driver",
                 "install that, on a machine with an NVIDIA GPU"};
  int (*init)(unsigned) = library["cuInit"];
  int (*errorText)(int, const char**) = library["cuGetErrorString"];
  int (*count)(int*) = library["cuDeviceGetCount"];
  int (*device)(int*, int) = library["cuDeviceGet"];
  int (*name)(char*, int, int) = library["cuDeviceGetName"];
  int (*attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*memory)(size_t*, int) = library["cuDeviceTotalMem_v2"];
  int (*retainContext)(Handle*, int) = library["cuDevicePrimaryCtxRetain"];
  int (*pushContext)(Handle) = library["cuCtxPushCurrent_v2"];
  int (*popContext)(Handle*) = library["cuCtxPopCurrent_v2"];
  int (*finishContext)() = library["cuCtxSynchronize"];
  int (*finishStream)(Stream) = library["cuStreamSynchronize"];
  int (*isCapturing)(Stream, int*) = library["cuStreamIsCapturing"];
  int (*allocate)(Address*, size_t) = library["cuMemAlloc_v2"];
  int (*free)(Address) = library["cuMemFree_v2"];
  int (*upload)(Address, const void*, size_t, Stream) = library["cuMemcpyHtoDAsync_v2"];
  int (*download)(void*, Address, size_t, Stream) = library["cuMemcpyDtoHAsync_v2"];
  int (*copy)(Address, Address, size_t, Stream) = library["cuMemcpyDtoDAsync_v2"];
  int (*loadModule)(Handle*, const void*) = library["cuModuleLoadData"];
  int (*unloadModule)(Handle) = library["cuModuleUnload"];
  int (*function)(Handle*, Handle, const char*) = library["cuModuleGetFunction"];
  int (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                Stream, void**, void**) = library["cuLaunchKernel"];

  std::string describe(int status) const {
    const char* text = nullptr;
    errorText(status, &text);
    return toText(text != nullptr ? text : "an unknown error", " (CUDA status ", status, ")");
  }
};

const Cuda& cuda() {
  static const Cuda api;
  return api;
}

DeviceInfo describe(int device) {
  const auto ask = [&](Attribute attribute) {
    int value = 0;
    cuda().attribute(&value, attribute, device);
    return int64_t{value};
  };
  std::array<char, 256> name = {};
  cuda().name(name.data(), name.size() - 1, device);
  size_t bytes = 0;
  cuda().memory(&bytes, device);
  return {.name = name.data(),
          .threads = ask(kThreads),
          .localBytes = ask(kSharedBytes),
          .units = ask(kProcessors),
          .architecture = 10 * ask(kMajor) + ask(kMinor),
          .memoryBytes = static_cast<int64_t>(bytes),
          .largestBuffer = static_cast<int64_t>(bytes)};
}

class CudaDevice : public Device {
 public:
  CudaDevice(int id, int32_t index) : Device(kDLCUDA, index, describe(id)), id_(id) {}

  void upload(Stream stream, Address to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    call("copy to it", cuda().upload, to, from, bytes, stream);
    call("copy to it", cuda().finishStream, stream);
  }

  void download(Stream stream, void* to, Address from, int64_t bytes) override {
    if (bytes == 0) return;
    call("copy from it", cuda().download, to, from, bytes, stream);
    call("copy from it", cuda().finishStream, stream);
  }

  void copy(Stream stream, Address to, Address from, int64_t bytes) override {
    if (bytes > 0) call("copy within it", cuda().copy, to, from, bytes, stream);
  }

  // A replay would use working memory that later calls may free or share.
  void checkStream(Stream stream) override {
    int isCapturing = 0;
    if (stream != nullptr) call("examine a stream", cuda().isCapturing, stream, &isCapturing);
    if (isCapturing == 0) return;
    throw Failure(FERRULE_UNSUPPORTED,
                  "a call cannot be captured in a CUDA graph; make it outside the capture");
  }

  void submit(Stream /*stream*/) override {}
  void finish() override { call("finish its work", cuda().finishContext); }

 private:
  class Program;

  void check(int status, const char* action) const {
    if (status == 0) return;
    const std::string cause =
        toText("the driver could not ", action, ": ", cuda().describe(status));
    if (status == kOutOfMemory) failForMemory(cause);
    throw Failure(FERRULE_INTERNAL_ERROR, label(), ": ", cause);
  }

  /// Listing a device does not open it, which takes much of its memory.
  void open() {
    checkProcess();
    if (context_.load(std::memory_order_acquire) != nullptr) return;
    const std::scoped_lock lock(mutex_);
    Handle context = context_;
    if (context == nullptr) check(cuda().retainContext(&context, id_), "open it");
    context_ = context;
  }

  /// The device must be open. The thread's own context is put back afterwards.
  int inContext(auto function, auto... arguments) const {
    if (const int status = cuda().pushContext(context_)) return status;
    const int status = function(arguments...);
    Handle popped = nullptr;
    cuda().popContext(&popped);
    return status;
  }

  void call(const char* action, auto function, auto... arguments) {
    open();
    check(inContext(function, arguments...), action);
  }

  Address allocateBuffer(int64_t bytes) override {
    Address address = nullptr;
    call("allocate a buffer", cuda().allocate, &address, bytes);
    return address;
  }

  void freeBuffer(Address address) override {
    inContext(cuda().finishContext);
    inContext(cuda().free, address);
  }

  std::unique_ptr<Module> build(const Code& code) override;

  int id_;
  std::mutex mutex_;
  std::atomic<Handle> context_ = nullptr;
};

class CudaDevice::Program : public Module {
 public:
  explicit Program(CudaDevice& device) : device_(device) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  ~Program() override {
    if (module_ == nullptr || forkGeneration_ != os::forkGeneration()) return;
    device_.inContext(cuda().finishContext);
    device_.inContext(cuda().unloadModule, module_);
  }

  void build(const Code& code) {
    int status = 0;
    for (const std::string& form : code.forms) {
      Handle module = nullptr;
      status = device_.inContext(cuda().loadModule, &module, form.c_str());
      if (status != 0) continue;
      module_ = module;
      break;
    }
    if (status != 0 && status != kOutOfMemory) {
      throw Failure(FERRULE_NO_DEVICE, device_.label(),
                    " cannot load the code: ", cuda().describe(status),
                    "; compile the model for this device, or update its driver");
    }
    device_.check(status, "load a program");
    for (const Code::Kernel& kernel : code.kernels) {
      Handle handle = nullptr;
      if (kernel.threads > 0)
        device_.call("find a kernel", cuda().function, &handle, module_, kernel.name.c_str());
      kernels_.emplace_back(handle, kernel.threads);
    }
  }

  void launch(Stream stream, uint32_t number, int64_t groups,
              std::span<const Argument> arguments) override {
    std::array<void*, kMostArguments> values;
    for (size_t i = 0; i < arguments.size(); ++i)
      values.at(i) = const_cast<uint64_t*>(&arguments[i].bits);
    const auto [handle, threads] = kernels_[number];
    device_.call("start a kernel", cuda().launch, handle, groups, 1, 1, threads, 1, 1, 0, stream,
                 values.data(), nullptr);
  }

 private:
  static constexpr size_t kMostArguments = 128;

  CudaDevice& device_;
  uint32_t forkGeneration_ = os::forkGeneration();
  Handle module_ = nullptr;
  std::vector<std::pair<Handle, unsigned>> kernels_;
};

std::unique_ptr<Module> CudaDevice::build(const Code& code) {
  open();
  auto program = std::make_unique<Program>(*this);
  program->build(code);
  return program;
}

}  // namespace

std::vector<std::unique_ptr<Device>> findCudaDevices() {
  const auto check = [](int status) {
    if (status != 0) cuda().library.fail("it reports " + cuda().describe(status));
  };
  int count = 0;
  check(cuda().init(0));
  check(cuda().count(&count));
  if (count == 0) cuda().library.fail("it finds no GPU");
  std::vector<std::unique_ptr<Device>> devices;
  for (int index = 0; index < count; ++index) {
    int id = 0;
    check(cuda().device(&id, index));
    devices.push_back(std::make_unique<CudaDevice>(id, index));
  }
  return devices;
}

}  // namespace ferrule::runtime::gpu

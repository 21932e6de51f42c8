#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/checked.h"
#include "runtime/gpu/device.h"
#include "runtime/gpu/opencl_api.h"
#include "runtime/os.h"

namespace ferrule::runtime::gpu {
namespace {

/// The made-up addresses lie above any that a process can map.
constexpr uint64_t kFirstAddress = uint64_t{1} << 57;
constexpr int64_t kGap = 4096;
/// A driver may queue without limit for a host that never waits.
constexpr uint32_t kMostQueued = 8192;

const OpenCl& cl() {
  static const OpenCl api;
  return api;
}

template <typename T>
T ask(cl_device_id device, cl_device_info question) {
  T answer{};
  return cl().GetDeviceInfo(device, question, sizeof(T), &answer, nullptr) == CL_SUCCESS ? answer
                                                                                         : T{};
}

/// `get` takes the last three arguments of a function that answers with a text.
std::string askText(const auto& get) {
  size_t size = 0;
  get(0, nullptr, &size);
  std::string text(size, '\0');
  get(size, text.data(), nullptr);
  text.resize(std::strlen(text.c_str()));
  return text;
}

bool isCpu(cl_device_id device) {
  return ask<cl_device_type>(device, CL_DEVICE_TYPE) == CL_DEVICE_TYPE_CPU;
}

DeviceInfo describe(cl_device_id device) {
  const auto bytes = [&](cl_device_info question) {
    return static_cast<int64_t>(ask<cl_ulong>(device, question));
  };
  const size_t width = ask<std::array<size_t, 8>>(device, CL_DEVICE_MAX_WORK_ITEM_SIZES)[0];
  const size_t threads = ask<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE);
  return {
      .name = askText([&](auto... rest) { cl().GetDeviceInfo(device, CL_DEVICE_NAME, rest...); }),
      .isGpu = !isCpu(device),
      .threads = static_cast<int64_t>(std::max<size_t>(std::min(threads, width), 1)),
      .localBytes = bytes(CL_DEVICE_LOCAL_MEM_SIZE),
      .units = std::max(ask<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS), 1U),
      .lanes = isCpu(device)
                   ? std::max(ask<cl_uint>(device, CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT), 4U)
                   : 1,
      .float64 = ask<cl_device_fp_config>(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0,
      .memoryBytes = bytes(CL_DEVICE_GLOBAL_MEM_SIZE),
      .largestBuffer = bytes(CL_DEVICE_MAX_MEM_ALLOC_SIZE),
      .mostItems = ask<cl_uint>(device, CL_DEVICE_ADDRESS_BITS) < 64 ? UINT32_MAX : INT64_MAX};
}

class OpenClDevice : public Device {
 public:
  OpenClDevice(cl_device_id id, int32_t index)
      : Device(kDLExtDev, index, describe(id)), id_(id), next_(kFirstAddress * (index + 1)) {}

  void upload(Stream /*stream*/, Address to, const void* from, int64_t bytes) override {
    if (bytes == 0) return;
    const Place place = find(to, bytes);
    // A fill takes its pattern at once, so a number need not wait for the queue.
    if ((bytes == 4 || bytes == 8) && place.offset % bytes == 0) {
      return check(cl().EnqueueFillBuffer(queue(), place.buffer, from, bytes, place.offset, bytes,
                                          0, nullptr, nullptr),
                   "copy to it");
    }
    check(cl().EnqueueWriteBuffer(queue(), place.buffer, CL_TRUE, place.offset, bytes, from, 0,
                                  nullptr, nullptr),
          "copy to it");
  }

  void download(Stream /*stream*/, void* to, Address from, int64_t bytes) override {
    if (bytes == 0) return;
    const Place place = find(from, bytes);
    check(cl().EnqueueReadBuffer(queue(), place.buffer, CL_TRUE, place.offset, bytes, to, 0,
                                 nullptr, nullptr),
          "copy from it");
  }

  void copy(Stream /*stream*/, Address to, Address from, int64_t bytes) override {
    if (bytes == 0) return;
    const Place source = find(from, bytes);
    const Place target = find(to, bytes);
    check(cl().EnqueueCopyBuffer(queue(), source.buffer, target.buffer, source.offset,
                                 target.offset, bytes, 0, nullptr, nullptr),
          "copy within it");
  }

  void submit(Stream /*stream*/) override { check(cl().Flush(queue()), "start its work"); }
  void finish() override { check(cl().Finish(queue()), "finish its work"); }

 private:
  class Program;
  struct Place {
    cl_mem buffer = nullptr;
    cl_ulong offset = 0;
  };
  struct Buffer {
    cl_mem handle;
    int64_t bytes;
  };

  void check(cl_int status, const char* action) const {
    if (status == CL_SUCCESS) return;
    const std::string cause =
        toText("the driver could not ", action, " (OpenCL status ", status, ")");
    if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES ||
        status == CL_OUT_OF_HOST_MEMORY || status == CL_INVALID_BUFFER_SIZE) {
      failForMemory(cause);
    }
    throw Failure(FERRULE_INTERNAL_ERROR, label(), ": ", cause);
  }

  /// Listing a device does not open it.
  void open() {
    checkProcess();
    if (queue_.load(std::memory_order_acquire) != nullptr) return;
    const std::scoped_lock lock(mutex_);
    cl_int status = CL_SUCCESS;
    if (context_ == nullptr)
      context_ = cl().CreateContext(nullptr, 1, &id_, nullptr, nullptr, &status);
    check(status, "open it");
    if (queue_ == nullptr) queue_ = cl().CreateCommandQueue(context_, id_, 0, &status);
    check(status, "open it");
  }

  cl_command_queue queue() {
    open();
    return queue_;
  }

  Place find(Address address, int64_t bytes) {
    if (address == nullptr) return {};
    const auto number = reinterpret_cast<uint64_t>(address);
    const std::scoped_lock lock(mutex_);
    if (auto after = buffers_.upper_bound(number); after != buffers_.begin()) {
      const auto& [start, buffer] = *--after;
      if (number - start + bytes <= static_cast<uint64_t>(buffer.bytes))
        return {buffer.handle, number - start};
    }
    throw Failure(FERRULE_INVALID_ARGUMENT,
                  "a tensor lies outside the memory that Ferrule holds on ", label());
  }

  Address allocateBuffer(int64_t bytes) override {
    open();
    cl_int status = CL_SUCCESS;
    cl_mem handle = cl().CreateBuffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, &status);
    check(status, "allocate a buffer");
    const std::scoped_lock lock(mutex_);
    const uint64_t start = std::exchange(next_, next_ + roundUp(bytes, kGap) + kGap);
    buffers_[start] = {handle, bytes};
    return reinterpret_cast<Address>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  void freeBuffer(Address address) override {
    const std::scoped_lock lock(mutex_);
    cl().ReleaseMemObject(buffers_.extract(reinterpret_cast<uint64_t>(address)).mapped().handle);
  }

  std::unique_ptr<Module> build(const Code& code) override;

  cl_device_id id_;
  std::mutex mutex_;
  cl_context context_ = nullptr;
  std::atomic<cl_command_queue> queue_ = nullptr;
  std::map<uint64_t, Buffer> buffers_;  ///< by address
  uint64_t next_;
  std::atomic<uint32_t> launches_ = 0;
};

class OpenClDevice::Program : public Module {
 public:
  explicit Program(OpenClDevice& device) : device_(device) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  ~Program() override {
    if (forkGeneration_ != os::forkGeneration()) return;
    for (const Kernel& kernel : kernels_) {
      if (kernel.handle != nullptr) cl().ReleaseKernel(kernel.handle);
    }
    if (program_ != nullptr) cl().ReleaseProgram(program_);
  }

  void build(const Code& code) {
    cl_device_id id = device_.id_;
    const char* source = code.forms.front().c_str();
    cl_int status = CL_SUCCESS;
    program_ = cl().CreateProgramWithSource(device_.context_, 1, &source, nullptr, &status);
    device_.check(status, "read a program");
    const auto floats = ask<cl_device_fp_config>(id, CL_DEVICE_SINGLE_FP_CONFIG);
    const bool rounds = (floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    status = cl().BuildProgram(program_, 1, &id,
                               rounds ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w", nullptr,
                               nullptr);
    if (status == CL_BUILD_PROGRAM_FAILURE) {
      const std::string log = askText([&](auto... rest) {
        cl().GetProgramBuildInfo(program_, id, CL_PROGRAM_BUILD_LOG, rest...);
      });
      throw Failure(FERRULE_INTERNAL_ERROR, "the driver of ", device_.label(),
                    " could not compile the code: ", log.substr(0, 2000));
    }
    device_.check(status, "compile a program");
    kernels_.resize(code.kernels.size());
    for (size_t i = 0; i < kernels_.size(); ++i) {
      if (code.kernels[i].threads == 0) continue;
      kernels_[i] = {cl().CreateKernel(program_, code.kernels[i].name.c_str(), &status),
                     code.kernels[i].threads};
      device_.check(status, "find a kernel");
    }
  }

  void launch(Stream /*stream*/, uint32_t number, int64_t groups,
              std::span<const Argument> arguments) override {
    const Kernel& kernel = kernels_[number];
    const std::scoped_lock lock(mutex_);  // a kernel holds its arguments
    cl_uint position = 0;
    const auto pass = [&](const void* value, size_t size) {
      device_.check(cl().SetKernelArg(kernel.handle, position++, size, value), "pass an argument");
    };
    for (const auto& [bits, isAddress] : arguments) {
      if (!isAddress) {
        pass(&bits, sizeof(bits));
        continue;
      }
      const Place place =
          device_.find(reinterpret_cast<Address>(bits), 0);  // NOLINT(performance-no-int-to-ptr)
      pass(static_cast<const void*>(&place.buffer), sizeof(cl_mem));
      pass(&place.offset, sizeof(place.offset));
    }
    const size_t items = kernel.threads * groups;
    const cl_int status = cl().EnqueueNDRangeKernel(device_.queue(), kernel.handle, 1, nullptr,
                                                    &items, &kernel.threads, 0, nullptr, nullptr);
    if (status == CL_INVALID_WORK_GROUP_SIZE) {
      throw Failure(
          FERRULE_NO_DEVICE, device_.label(), " cannot run a kernel in groups of ", kernel.threads,
          " threads; compile the model with FERRULE_DEVICE_LIMITS=threads=", kernel.threads / 2);
    }
    device_.check(status, "start a kernel");
    if (++device_.launches_ % kMostQueued == 0) device_.finish();
  }

 private:
  struct Kernel {
    cl_kernel handle = nullptr;
    size_t threads = 0;
  };

  OpenClDevice& device_;
  uint32_t forkGeneration_ = os::forkGeneration();
  cl_program program_ = nullptr;
  std::vector<Kernel> kernels_;
  std::mutex mutex_;
};

std::unique_ptr<Module> OpenClDevice::build(const Code& code) {
  open();
  auto program = std::make_unique<Program>(*this);
  program->build(code);
  return program;
}

/// `get` takes the last three arguments of a function that lists handles.
template <typename Handle>
std::vector<Handle> list(const auto& get) {
  cl_uint count = 0;
  if (get(0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<Handle> handles(count);
  return get(count, handles.data(), nullptr) == CL_SUCCESS ? handles : std::vector<Handle>();
}

}  // namespace

std::vector<std::unique_ptr<Device>> findOpenClDevices() {
  std::vector<cl_device_id> ids;
  for (cl_platform_id platform : list<cl_platform_id>(cl().GetPlatformIDs)) {
    const auto get = [&](auto... rest) {
      return cl().GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, rest...);
    };
    for (cl_device_id id : list<cl_device_id>(get)) {
      const auto has = [&](cl_device_info property) {
        return ask<cl_bool>(id, property) == CL_TRUE;
      };
      if (has(CL_DEVICE_AVAILABLE) && has(CL_DEVICE_COMPILER_AVAILABLE) &&
          has(CL_DEVICE_ENDIAN_LITTLE))
        ids.push_back(id);
    }
  }
  if (ids.empty()) cl().library.fail("none offers a device");
  std::vector<std::unique_ptr<Device>> devices;
  for (const bool cpus : {false, true}) {
    for (cl_device_id id : ids) {
      if (isCpu(id) == cpus) devices.push_back(std::make_unique<OpenClDevice>(id, devices.size()));
    }
  }
  return devices;
}

}  // namespace ferrule::runtime::gpu

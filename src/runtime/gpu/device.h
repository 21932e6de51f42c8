// A GPU, as much of it as the runtime needs, and the same through OpenCL and CUDA.
#pragma once

#include <dlpack/dlpack.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/gpu/code.h"
#include "runtime/gpu/memory.h"

namespace ferrule::runtime::gpu {

/// CUDA's. An OpenCL device has a single queue, and ignores it.
using Stream = void*;

struct DeviceInfo {
  std::string name;
  bool isGpu = true;
  int64_t threads = 0;  ///< the most in a group
  int64_t localBytes = 0;
  int64_t units = 0;
  int64_t lanes = 1;
  bool float64 = true;
  int64_t architecture = 0;  ///< CUDA's
  int64_t memoryBytes = 0;
  int64_t largestBuffer = 0;
  int64_t mostItems = INT64_MAX;  ///< threads in one launch
  int64_t mostGroups = INT32_MAX;
};

struct Argument {
  uint64_t bits = 0;
  bool isAddress = false;
};

/// Loaded code.
class Module {
 public:
  virtual ~Module() = default;
  virtual void launch(Stream stream, uint32_t kernel, int64_t groups,
                      std::span<const Argument> arguments) = 0;
};

/// Any number of threads may call at once. The work of one stream is done in order. Every method
/// throws Failure if the driver reports one.
class Device {
 public:
  /// All that the API reaches, GPUs first. They last as long as the process. If there is none, the
  /// Failure says what to install.
  static std::span<const std::unique_ptr<Device>> all(std::string_view api);
  /// With -1, the one that FERRULE_DEVICE names, or else the first.
  static Device& open(std::string_view api, int32_t index);
  /// The one that holds a tensor; of OpenCL's, the default one. Throws Failure for a kind of device
  /// that is not known.
  static Device& holding(DLDevice place);

  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  /// OpenCL's memory is of type kDLExtDev, with the id 0, as torch has it for outside devices.
  DLDevice place() const { return {type_, type_ == kDLCUDA ? index_ : 0}; }
  /// Such as "opencl:0 (the device's name)".
  std::string label() const;
  /// The limits that the compiler needs, as `parseTarget` reads them.
  std::string target() const;
  int64_t allocatedBytes() const { return allocated_; }

  /// A driver's threads and handles do not survive a fork.
  void checkProcess() const;
  /// Null for 0 bytes.
  Memory allocate(int64_t bytes);
  /// The same, from the buffers of earlier tensors where the API allows it.
  std::shared_ptr<std::byte> allocateTensor(int64_t bytes);
  Spares& spares() { return spares_; }
  /// Checks the code against the device's limits.
  std::unique_ptr<Module> load(const Code& code);

  /// These two return when the host's memory is done with.
  virtual void upload(Stream stream, Address to, const void* from, int64_t bytes) = 0;
  virtual void download(Stream stream, void* to, Address from, int64_t bytes) = 0;
  /// The ranges do not overlap.
  virtual void copy(Stream stream, Address to, Address from, int64_t bytes) = 0;
  /// Throws Failure if the stream would not do its work now, but record it.
  virtual void checkStream(Stream /*stream*/) {}
  /// Makes sure that the stream's work starts.
  virtual void submit(Stream stream) = 0;
  /// Waits for the work of all streams.
  virtual void finish() = 0;

 protected:
  Device(DLDeviceType type, int32_t index, DeviceInfo info);

  [[noreturn]] void failForMemory(std::string_view detail) const;
  virtual Address allocateBuffer(int64_t bytes) = 0;
  virtual void freeBuffer(Address address) = 0;
  virtual std::unique_ptr<Module> build(const Code& code) = 0;

 private:
  friend FreeMemory;

  DLDeviceType type_;
  int32_t index_;
  DeviceInfo info_;
  uint32_t forkGeneration_;
  std::atomic<int64_t> allocated_ = 0;
  Spares spares_;
};

std::vector<std::unique_ptr<Device>> findOpenClDevices();
std::vector<std::unique_ptr<Device>> findCudaDevices();

}  // namespace ferrule::runtime::gpu

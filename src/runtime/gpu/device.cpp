#include "runtime/gpu/device.h"

#include <charconv>
#include <cstdlib>

#include "runtime/failure.h"
#include "runtime/os.h"
#include "runtime/tensor.h"

namespace ferrule::runtime::gpu {
namespace {

using Devices = std::vector<std::unique_ptr<Device>>;

int32_t defaultIndex() {
  const char* variable = std::getenv("FERRULE_DEVICE");
  const std::string_view text = variable == nullptr || *variable == '\0' ? "0" : variable;
  int32_t index = 0;
  const auto parsed = std::from_chars(text.begin(), text.end(), index);
  if (parsed.ec == std::errc() && parsed.ptr == text.end() && index >= 0) return index;
  throw Failure(FERRULE_INVALID_ARGUMENT, "FERRULE_DEVICE must be the number of a device, but is '",
                text, "'");
}

const char* apiOf(DLDevice place) { return place.device_type == kDLCUDA ? "cuda" : "opencl"; }

}  // namespace

void FreeMemory::operator()(Address address) const noexcept {
  device->allocated_ -= bytes;
  if (device->forkGeneration_ == os::forkGeneration()) device->freeBuffer(address);
}

Device::Device(DLDeviceType type, int32_t index, DeviceInfo info)
    : type_(type), index_(index), info_(std::move(info)), forkGeneration_(os::forkGeneration()) {}

// They are never destroyed, since a driver may be gone by the time that static objects are.
std::span<const std::unique_ptr<Device>> Device::all(std::string_view api) {
  if (api == "cuda") {
    static const Devices& devices = *new Devices(findCudaDevices());
    return devices;
  }
  static const Devices& devices = *new Devices(findOpenClDevices());
  return devices;
}

Device& Device::open(std::string_view api, int32_t index) {
  const auto devices = all(api);
  if (index < 0) index = defaultIndex();
  if (index < std::ssize(devices)) return *devices[index];
  std::string labels;
  for (const auto& device : devices) labels += toText(labels.empty() ? "" : ", ", device->label());
  throw Failure(FERRULE_NO_DEVICE, "there is no device ", api, ":", index, "; there is ", labels);
}

Device& Device::holding(DLDevice place) {
  if (place.device_type == kDLExtDev) {
    static Device& device = open("opencl", -1);
    return device;
  }
  const bool isCuda = place.device_type == kDLCUDA || place.device_type == kDLCUDAManaged;
  if (isCuda && place.device_id >= 0) return open("cuda", place.device_id);
  throw Failure(FERRULE_INVALID_ARGUMENT, "cannot read a tensor on ", deviceName(place));
}

std::string Device::label() const {
  return toText(apiOf(place()), ":", index_, " (", info_.name, ")");
}

std::string Device::target() const {
  return toText(apiOf(place()), " threads=", info_.threads, " local=", info_.localBytes,
                " units=", info_.units, " lanes=", info_.lanes, " float64=", info_.float64 ? 1 : 0,
                info_.architecture > 0 ? toText(" architecture=", info_.architecture) : "");
}

void Device::checkProcess() const {
  if (forkGeneration_ == os::forkGeneration()) return;
  throw Failure(FERRULE_NO_DEVICE, label(),
                " was opened before this process was forked, so it "
                "cannot be used here; start processes with the method 'spawn'");
}

void Device::failForMemory(std::string_view detail) const {
  throw Failure(FERRULE_OUT_OF_MEMORY, "out of memory on ", label(), ": ", detail,
                ", and Ferrule holds ", allocated_.load(), " of its ", info_.memoryBytes,
                " bytes; use a smaller batch or model");
}

Memory Device::allocate(int64_t bytes) {
  if (bytes <= 0) return {nullptr, {this, 0}};
  checkProcess();
  if (bytes > info_.largestBuffer) {
    failForMemory(toText("a tensor needs ", bytes, " bytes, but a buffer holds at most ",
                         info_.largestBuffer));
  }
  // Some drivers allocate only at first use, and then fail badly.
  if (bytes > info_.memoryBytes - allocated_) spares_.trim();
  if (bytes > info_.memoryBytes - allocated_)
    failForMemory(toText(bytes, " more bytes are needed"));
  Memory memory(allocateBuffer(bytes), {this, bytes});
  allocated_ += bytes;
  return memory;
}

std::shared_ptr<std::byte> Device::allocateTensor(int64_t bytes) {
  if (type_ == kDLCUDA || bytes <= 0 || bytes > info_.largestBuffer) return allocate(bytes);
  checkProcess();
  const int64_t size = std::min(Spares::sizeFor(bytes), info_.largestBuffer);
  Memory memory = spares_.take(size);
  if (!memory) {
    // Sizes that keep changing would otherwise fill the device, which other programs need too.
    if (spares_.bytes() > info_.memoryBytes / 2) spares_.trim();
    memory = allocate(size);
  }
  return {memory.release(), [this, size](Address address) {
            if (forkGeneration_ == os::forkGeneration()) spares_.keep({address, {this, size}});
          }};
}

std::unique_ptr<Module> Device::load(const Code& code) {
  checkProcess();
  const auto expect = [&](bool holds, const auto&... need) {
    if (holds) return;
    throw Failure(FERRULE_NO_DEVICE, "the code needs ", need..., ", which ", label(),
                  " lacks; compile the model for this device");
  };
  expect(info_.float64 || !code.needsFloat64, "float64");
  for (const Code::Kernel& kernel : code.kernels) {
    expect(kernel.threads <= info_.threads, "groups of ", kernel.threads, " threads");
    expect(kernel.localBytes <= info_.localBytes, kernel.localBytes, " bytes of local memory");
  }
  return build(code);
}

}  // namespace ferrule::runtime::gpu

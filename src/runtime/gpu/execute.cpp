#include "runtime/gpu/execute.h"

#include <algorithm>
#include <chrono>

#include "runtime/checked.h"
#include "runtime/model/owned_tensor.h"
#include "runtime/tensor.h"

namespace ferrule::runtime::gpu {
namespace {

using Clock = std::chrono::steady_clock;
using Space = Operand::Space;

int64_t sizeOf(const Memory& memory) { return memory ? memory.get_deleter().bytes : 0; }

bool reports(const Step& step) {
  return std::ranges::count(step.operands, Space::Status, &Operand::space) > 0;
}

class Execution {
 public:
  Execution(const Call& call, Device& device, Module& module, const Constants& constants)
      : call_(call),
        entry_(call.entry()),
        sizes_(call.workspace.sizes),
        device_(device),
        module_(module),
        constants_(constants),
        memory_(call.workspace.device),
        stream_(call.options.stream),
        seconds_(call.options.on_profile != nullptr ? entry_.steps.size() : 0) {}

  void run(const std::function<void(size_t)>& before) {
    start();
    for (size_t position = 0; position < entry_.steps.size();) {
      const Step& step = entry_.steps[position];
      if (before) before(position);
      launch(position);
      if (reports(step) && mustKnowAfter(position)) checkStatus();
      int64_t value = 0;
      if (step.kind != Step::Kind::Kernel) {
        checkStatus();
        device_.download(stream_, &value, addressOf(step.operands.back()), sizeof(value));
      }
      position = nextStep(call_, position, value);
    }
    finish();
    for (size_t step = 0; step < seconds_.size(); ++step) {
      call_.options.on_profile(call_.options.context, entry_.steps[step].label.c_str(),
                               seconds_[step]);
    }
  }

 private:
  /// Takes all the memory whose size is known, so that a lack of it leaves the inputs unwritten.
  void start() {
    device_.checkProcess();
    device_.checkStream(stream_);
    if (memory_.stream && *memory_.stream != stream_) device_.finish();
    memory_.stream = stream_;
    memory_.inputAddresses.assign(call_.inputs.size(), std::nullopt);
    const auto lengthen = [](std::vector<Memory>& list, size_t length) {
      list.resize(std::max(list.size(), length));
    };
    lengthen(memory_.inputs, call_.inputs.size());
    lengthen(memory_.outputs, entry_.outputs.size());
    for (const Growing& buffer : entry_.growing) {
      lengthen(memory_.blocks, buffer.block + 1);
      reserve(memory_.blocks[buffer.block], sizes_[buffer.bytes]);
    }
    for (size_t index = 0; index < entry_.outputs.size(); ++index) {
      if (!call_.signature.isLate(index)) output(index);
    }
  }

  Address reserve(Memory& memory, int64_t bytes) {
    if (bytes > sizeOf(memory)) {
      memory.reset();
      memory = device_.allocate(bytes);
    }
    return memory.get();
  }

  Address extend(Memory& memory, int64_t bytes) {
    if (bytes <= sizeOf(memory)) return memory.get();
    Memory larger = device_.allocate(bytes);
    device_.copy(stream_, larger.get(), memory.get(), sizeOf(memory));
    memory = std::move(larger);
    return memory.get();
  }

  Address input(size_t index) {
    const DLTensor& tensor = call_.inputs[index];
    if (!isMainMemory(tensor.device)) return isEmpty(tensor) ? nullptr : dataOf(tensor);
    std::optional<Address>& address = memory_.inputAddresses[index];
    if (!address) {
      address = reserve(memory_.inputs[index], extentOf(tensor));
      device_.upload(stream_, *address, dataOf(tensor), extentOf(tensor));
    }
    return *address;
  }

  int64_t outputBytes(size_t index) const {
    const TensorSpec& spec = entry_.outputs[index];
    int64_t bytes = spec.type.bits / 8;
    for (const SizeRef size : spec.sizes) bytes = checkedMul(bytes, sizes_[size]);
    return bytes;
  }

  Address output(size_t index) {
    auto* own = static_cast<Address>(outputAddress(call_, index));
    if (outputBytes(index) == 0) return nullptr;
    return isMainMemory(call_.outputDevice) ? reserve(memory_.outputs[index], outputBytes(index))
                                            : own;
  }

  Address status() {
    constexpr int32_t kZero = 0;
    if (!memory_.statusIsZero && !mayHaveFailed_) {
      device_.upload(stream_, reserve(memory_.status, sizeof(kZero)), &kZero, sizeof(kZero));
    }
    memory_.statusIsZero = false;
    mayHaveFailed_ = true;
    return memory_.status.get();
  }

  Address addressOf(const Operand& operand) {
    switch (operand.space) {
      case Space::Input:
        return input(operand.index);
      case Space::Output:
        return output(operand.index);
      case Space::Weight:
        return static_cast<Address>(constants_.weights[operand.index]);
      case Space::Prepared:
        return static_cast<Address>(constants_.prepared[operand.index]);
      case Space::Status:
        return status();
      default:
        const Growing& buffer = entry_.growing[operand.index];
        return extend(memory_.blocks[buffer.block], sizes_[buffer.bytes]);
    }
  }

  void launch(size_t position) {
    const Step& step = entry_.steps[position];
    const int64_t groups = sizes_[step.tasks];
    if (groups <= 0) return;
    const DeviceInfo& info = device_.info();
    if (groups > info.mostGroups ||
        groups * call_.program.code().kernels[step.function].threads > info.mostItems) {
      throw Failure(FERRULE_UNSUPPORTED, step.label, " needs more threads than ", device_.label(),
                    " can number; use a smaller batch");
    }
    // A block may move when it grows, so the first round only brings each to its size.
    for (const Operand& operand : step.operands) {
      if (operand.space == Space::Growing) addressOf(operand);
    }
    memory_.arguments.clear();
    for (const Operand& operand : step.operands) {
      const bool isAddress = operand.space != Space::Number;
      const uint64_t bits =
          isAddress ? reinterpret_cast<uint64_t>(addressOf(operand)) : sizes_[operand.index];
      memory_.arguments.push_back({bits, isAddress});
    }
    if (seconds_.empty()) return module_.launch(stream_, step.function, groups, memory_.arguments);
    device_.finish();
    const Clock::time_point start = Clock::now();
    module_.launch(stream_, step.function, groups, memory_.arguments);
    device_.finish();
    seconds_[position] += std::chrono::duration<double>(Clock::now() - start).count();
  }

  /// Whether an input could be written, or the call could end, before another kernel may fail.
  /// Asking now, and not at the end, lets the host go on while the remaining kernels run.
  bool mustKnowAfter(size_t position) const {
    for (const Step& step : std::span(entry_.steps).subspan(position + 1)) {
      const auto isWritten = [&](const Operand& operand) {
        return operand.space == Space::Input && entry_.inputs[operand.index].written &&
               !isMainMemory(call_.inputs[operand.index].device);
      };
      if (std::ranges::any_of(step.operands, isWritten)) return true;
      if (reports(step)) return false;
    }
    return true;
  }

  void checkStatus() {
    if (!mayHaveFailed_) return;
    int32_t error = 0;
    device_.download(stream_, &error, memory_.status.get(), sizeof(error));
    if (error != 0) failInKernel(error, call_.program.program());
    memory_.statusIsZero = true;
    mayHaveFailed_ = false;
  }

  /// The gaps between its elements may belong to another tensor.
  void copyBack(const DLTensor& tensor, Address from) {
    int64_t bytes = tensor.dtype.bits / 8;
    for (const int64_t size : sizesOf(tensor)) bytes *= size;
    if (bytes == extentOf(tensor)) return device_.download(stream_, dataOf(tensor), from, bytes);
    const OwnedTensor copy = allocateTensor(tensor);
    device_.download(stream_, dataOf(copy->dl_tensor), from, extentOf(tensor));
    copyElements(tensor, copy->dl_tensor);
  }

  void finish() {
    checkStatus();
    for (size_t index = 0; index < entry_.outputs.size(); ++index) {
      const Address from = output(index);
      if (isMainMemory(call_.outputDevice)) {
        device_.download(stream_, outputAddress(call_, index), from, outputBytes(index));
      }
    }
    for (size_t index = 0; index < call_.inputs.size(); ++index) {
      const std::optional<Address> copy = memory_.inputAddresses[index];
      if (copy && entry_.inputs[index].written) copyBack(call_.inputs[index], *copy);
    }
    device_.submit(stream_);
  }

  const Call& call_;
  const Entry& entry_;
  const Sizes& sizes_;
  Device& device_;
  Module& module_;
  const Constants& constants_;
  Workspace& memory_;
  Stream stream_;
  std::vector<double> seconds_;
  bool mayHaveFailed_ = false;
};

}  // namespace

DLDevice placeOutputs(const Call& call, const Device& device) {
  bool onDevice = call.options.outputs_on_device != 0;
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    const DLTensor& input = call.inputs[index];
    if (isMainMemory(input.device)) continue;
    const Subject subject{"argument", call.entry().inputs[index].name};
    const DLDeviceType type =
        input.device.device_type == kDLCUDAManaged ? kDLCUDA : input.device.device_type;
    if (type != device.place().device_type || input.device.device_id != device.place().device_id) {
      throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": expected a tensor on the cpu or on ",
                    device.label(), ", got one on ", deviceName(input.device));
    }
    if (isMisaligned(input)) {
      throw Failure(FERRULE_INVALID_ARGUMENT, subject,
                    ": a GPU cannot read misaligned elements; pass a clone");
    }
    onDevice = true;
  }
  return onDevice ? device.place() : DLDevice{kDLCPU, 0};
}

void execute(const Call& call, Device& device, Module& module, const Constants& constants,
             const std::function<void(size_t)>& before) {
  Execution(call, device, module, constants).run(before);
}

}  // namespace ferrule::runtime::gpu

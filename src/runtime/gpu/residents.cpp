#include "runtime/gpu/residents.h"

#include <algorithm>
#include <utility>

#include "runtime/gpu/execute.h"
#include "runtime/model/owned_tensor.h"
#include "runtime/tensor.h"

namespace ferrule::runtime::gpu {
namespace {

bool reads(const Step& step, size_t weight) {
  return std::ranges::any_of(step.operands, [&](const Operand& operand) {
    return operand.space == Operand::Space::Weight && operand.index == weight;
  });
}

}  // namespace

Device& Residents::device(std::string_view api) {
  if (device_ == nullptr) device_ = &Device::open(api, index_);
  Device& device = *device_;
  if ((device.place().device_type == kDLCUDA) == (api == "cuda")) return device;
  throw Failure(FERRULE_INVALID_ARGUMENT, "the store's weights are on ", device.label(),
                ", so a program for ", api, " needs another store");
}

Memory Residents::upload(const LoadedProgram& program, size_t weight, const void* data) {
  const Weight& spec = program.program().weights[weight];
  const int64_t bytes =
      extentOf(borrowedTensor(data, dataType(spec.type), spec.sizes, spec.strides));
  Memory memory = device_.load()->allocate(bytes);
  device_.load()->upload(nullptr, memory.get(), data, bytes);
  return memory;
}

// A weight that is only packed stays just for the steps that read it, so that the device need not
// hold the model twice. Other calls may be reading the packings that exist, so their second filling
// is thrown away.
void Residents::prepare(const LoadedProgram& program, Module& module,
                        std::span<void* const> weights, Constants constants) {
  Device& device = *device_;
  const std::vector<Prepared>& wanted = program.program().prepared;
  const Signature& signature = program.signature("prepare");
  std::map<size_t, Memory> visitors;
  std::vector<Memory> packings(wanted.size());
  const std::vector<void*> resident = constants.weights;
  constants.prepared.resize(wanted.size());
  for (size_t index = 0; index < wanted.size(); ++index) {
    packings[index] = device.allocate(static_cast<int64_t>(wanted[index].bytes));
    constants.prepared[index] = packings[index].get();
  }
  const auto fetch = [&](size_t position) {
    const Step& step = signature.entry().steps[position];
    std::erase_if(visitors, [&](const auto& visitor) { return !reads(step, visitor.first); });
    for (const auto& [space, index] : step.operands) {
      if (space != Operand::Space::Weight || resident[index] != nullptr || visitors.contains(index))
        continue;
      visitors[index] = upload(program, index, weights[index]);
      constants.weights[index] = visitors[index].get();
    }
  };
  runtime::Workspace workspace;
  const ferrule_options options{.struct_size = sizeof(ferrule_options), .threads = 1};
  if (Mismatch mismatch = signature.match({}, 1, workspace.sizes)) {
    throw Failure(FERRULE_INTERNAL_ERROR, "cannot prepare the weights: ", mismatch->what());
  }
  execute({program, signature, {}, options, workspace}, device, module, constants, fetch);
  device.finish();
  for (size_t index = 0; index < wanted.size(); ++index) {
    if (prepared_.try_emplace(wanted[index].key, std::move(packings[index])).second) {
      preparedBytes_ += wanted[index].bytes;
    }
  }
}

Constants Residents::resolve(const LoadedProgram& program, Module& module,
                             std::span<void* const> weights) {
  const std::scoped_lock lock(mutex_);
  const std::vector<WeightUse> uses = weightUses(program.program());
  Constants constants;
  for (size_t index = 0; index < uses.size(); ++index) {
    const std::string& name = program.program().weights[index].name;
    if (uses[index] == WeightUse::Always && !weights_.contains(name)) {
      weights_.emplace(name, upload(program, index, weights[index]));
    }
    constants.weights.push_back(weights_.contains(name) ? weights_.at(name).get() : nullptr);
  }
  const std::vector<Prepared>& wanted = program.program().prepared;
  const auto isThere = [&](const Prepared& buffer) { return prepared_.contains(buffer.key); };
  if (!std::ranges::all_of(wanted, isThere)) prepare(program, module, weights, constants);
  for (const Prepared& buffer : wanted) {
    const Memory& memory = prepared_.at(buffer.key);
    if (std::cmp_not_equal(memory.get_deleter().bytes, buffer.bytes)) {
      throw Failure(FERRULE_INVALID_ARGUMENT, "the store holds '", buffer.key,
                    "' in another size; give each model its own store");
    }
    constants.prepared.push_back(memory.get());
  }
  return constants;
}

}  // namespace ferrule::runtime::gpu

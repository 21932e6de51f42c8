#include "runtime/store.h"

#include <algorithm>

#include "runtime/checked.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

constexpr int64_t kBufferAlignment = 64;

void checkWeight(const DLTensor& tensor, const Weight& weight) {
  const Subject subject{"weight", weight.name};
  checkType(tensor, weight.type, weight.sizes.size(), subject);
  if (!std::ranges::equal(sizesOf(tensor), weight.sizes)) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": expected sizes ", weight.sizes, ", got ",
                  sizesOf(tensor));
  }
  if (!hasStrides(tensor, [&](size_t axis) { return weight.strides[axis]; })) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": expected strides ", weight.strides,
                  ", got ", stridesOf(tensor));
  }
}

[[noreturn]] void failUnbound(std::span<const std::string_view> names) {
  constexpr size_t kListed = 8;
  std::string list;
  for (std::string_view name : names.first(std::min(names.size(), kListed))) {
    list += toText(list.empty() ? "'" : ", '", name, "'");
  }
  if (names.size() > kListed) list += toText(" and ", names.size() - kListed, " more");
  throw Failure(FERRULE_INVALID_ARGUMENT, "bind these weights before running: ", list);
}

/// Places the chosen buffers side by side in one block, so that small ones get huge pages too.
os::Pages place(std::span<const Prepared> buffers, std::span<const size_t> chosen,
                std::vector<void*>& addresses) {
  std::vector<int64_t> offsets = {0};
  for (size_t index : chosen) {
    const int64_t bytes = roundUp(static_cast<int64_t>(buffers[index].bytes), kBufferAlignment);
    offsets.push_back(checkedAdd(offsets.back(), bytes));
  }
  os::Pages block = os::allocatePages(offsets.back());
  for (size_t position = 0; position < chosen.size(); ++position) {
    addresses[chosen[position]] = block.get() + offsets[position];
  }
  return block;
}

}  // namespace

std::vector<WeightUse> weightUses(const Program& program) {
  std::vector<WeightUse> uses(program.weights.size(), WeightUse::Never);
  for (const Entry& entry : program.entries) {
    const WeightUse use = entry.name == "prepare" ? WeightUse::ToPrepare : WeightUse::Always;
    for (const Step& step : entry.steps) {
      for (const auto& [space, index] : step.operands) {
        if (space == Operand::Space::Weight) uses[index] = std::max(uses[index], use);
      }
    }
  }
  return uses;
}

void Store::bind(const std::string& name, const DLTensor& tensor) {
  const Subject subject{"weight", name};
  checkReadable(tensor, subject);
  const auto sizes = sizesOf(tensor);
  BoundWeight weight{tensor, {sizes.begin(), sizes.end()}, stridesOf(tensor)};
  weight.tensor.shape = weight.sizes.data();
  weight.tensor.strides = weight.strides.data();
  const std::scoped_lock lock(mutex_);
  if (!weights_.try_emplace(name, std::move(weight)).second) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject,
                  " is already bound; new weights need a new store");
  }
}

void Store::release(const std::string& name) {
  const Subject subject{"weight", name};
  const std::scoped_lock lock(mutex_);
  const auto bound = weights_.find(name);
  if (bound == weights_.end()) throw Failure(FERRULE_INVALID_ARGUMENT, subject, " is not bound");
  if (bound->second.inUse) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject,
                  " is read at each call, so it must stay bound");
  }
  weights_.erase(bound);
}

void Store::adopt(const std::string& key, std::span<const std::byte> bytes) {
  const Subject subject{"packing", key};
  if (!bytes.empty() && reinterpret_cast<uintptr_t>(bytes.data()) % kBufferAlignment != 0) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, " is not aligned to ", kBufferAlignment);
  }
  // Kernels take every operand as writable, but only "prepare" writes to these, and never twice.
  const Buffer buffer{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const std::scoped_lock lock(mutex_);
  if (!prepared_.try_emplace(key, buffer).second) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, " is already in the store");
  }
  preparedBytes_ += bytes.size();
}

std::optional<std::span<const std::byte>> Store::packing(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = prepared_.find(key);
  if (found == prepared_.end()) return std::nullopt;
  return std::span(static_cast<const std::byte*>(found->second.data), found->second.bytes);
}

std::vector<void*> Store::findWeights(const Program& program, std::span<const WeightUse> uses,
                                      WeightUse needed) const {
  std::vector<void*> addresses;
  std::vector<std::string_view> unbound;
  for (size_t index = 0; index < uses.size(); ++index) {
    const Weight& weight = program.weights[index];
    const auto bound = weights_.find(weight.name);
    if (bound == weights_.end()) {
      if (uses[index] >= needed) unbound.emplace_back(weight.name);
      addresses.push_back(nullptr);
      continue;
    }
    checkWeight(bound->second.tensor, weight);
    addresses.push_back(dataOf(bound->second.tensor));
  }
  if (!unbound.empty()) failUnbound(unbound);
  return addresses;
}

void Store::prepareMissing(std::span<const Prepared> buffers, Constants constants,
                           const std::function<void(const Constants&)>& fill) {
  std::map<std::string, Buffer> added;
  std::vector<size_t> missing;
  std::vector<size_t> present;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const std::string& key = buffers[index].key;
    const bool isNew = !prepared_.contains(key) && added.try_emplace(key).second;
    (isNew ? missing : present).push_back(index);
  }
  if (missing.empty()) return;

  // Other calls may be reading the buffers that exist, so their second filling is thrown away.
  constants.prepared.resize(buffers.size());
  os::Pages kept = place(buffers, missing, constants.prepared);
  const os::Pages discarded = place(buffers, present, constants.prepared);
  fill(constants);

  size_t bytes = 0;
  for (size_t index : missing) {
    added[buffers[index].key] = {constants.prepared[index], buffers[index].bytes};
    bytes += buffers[index].bytes;
  }
  blocks_.push_back(std::move(kept));
  prepared_.merge(added);
  preparedBytes_ += bytes;
}

std::vector<void*> Store::originals(const Program& program) {
  const std::scoped_lock lock(mutex_);
  return findWeights(program, weightUses(program), WeightUse::ToPrepare);
}

Constants Store::resolve(const Program& program,
                         const std::function<void(const Constants&)>& fill) {
  const std::scoped_lock lock(mutex_);
  const std::vector<WeightUse> uses = weightUses(program);
  const bool packed = std::ranges::all_of(
      program.prepared, [&](const Prepared& buffer) { return prepared_.contains(buffer.key); });
  const WeightUse needed = packed ? WeightUse::Always : WeightUse::ToPrepare;
  Constants constants{findWeights(program, uses, needed), {}};
  prepareMissing(program.prepared, constants, fill);
  for (const Prepared& wanted : program.prepared) {
    const Buffer& buffer = prepared_.at(wanted.key);
    if (buffer.bytes != wanted.bytes) {
      throw Failure(FERRULE_INVALID_ARGUMENT, "the store holds ", buffer.bytes, " bytes of '",
                    wanted.key, "', but the program expects ", wanted.bytes,
                    "; give each model its own store");
    }
    constants.prepared.push_back(buffer.data);
  }
  for (size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == WeightUse::Always) weights_.at(program.weights[index].name).inUse = true;
  }
  return constants;
}

}  // namespace ferrule::runtime

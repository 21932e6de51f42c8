#include "runtime/model/model.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "runtime/isa.h"
#include "runtime/model/description.h"
#include "runtime/model/verify_manifest.h"

namespace ferrule::runtime {
namespace {

void addToList(std::string& list, std::string_view item) {
  list.append(list.empty() ? "" : ", ").append(item);
}

bool hasCodeFor(std::span<const Code> code, std::string_view isa) {
  return std::ranges::count(code, isa, &Code::isa) > 0;
}

/// An extension of the instruction set that both the file and this CPU have, or else the set
/// itself.
const char* extended(std::span<const Code> code, const char* isa) {
  for (const char* extension : extensions()) {
    const std::string_view name = extension;
    if (name.substr(0, name.find('-')) == isa && hasCodeFor(code, name)) return extension;
  }
  return isa;
}

/// The API of the file's code for a GPU, or null. That is passed over if there is no such device
/// and the file has other code.
const char* chooseGpu(std::span<const Code> code) {
  for (const char* api : {"cuda", "opencl"}) {
    if (!hasCodeFor(code, api)) continue;
    try {
      gpu::Device::open(api, -1);
      return api;
    } catch (const Failure& failure) {
      if (code.size() == 1 || failure.status() != FERRULE_NO_DEVICE) throw;
    }
  }
  return nullptr;
}

/// A GPU's, or the best that both the file and this CPU have, unless FERRULE_ISA names another.
const char* chooseInstructionSet(std::span<const Code> code) {
  const char* variable = std::getenv("FERRULE_ISA");
  const std::string_view wanted = variable == nullptr ? "" : variable;
  if (const char* api = wanted.empty() || code.size() == 1 ? chooseGpu(code) : nullptr) return api;
  std::string runnable;
  bool runsWanted = false;
  for (const char* isa : instructionSets()) {
    addToList(runnable, isa);
    if (!wanted.empty() && wanted != isa) continue;
    runsWanted = true;
    if (hasCodeFor(code, isa)) return wanted.empty() ? extended(code, isa) : isa;
  }
  std::string stored;
  for (const Code& entry : code) addToList(stored, entry.isa);
  if (runnable.empty()) {
    throw Failure(FERRULE_WRONG_CPU, "the file has code for ", stored,
                  ", but this CPU has none of AVX2, AVX-512 and NEON, and Ferrule needs one");
  }
  if (wanted.empty()) {
    throw Failure(FERRULE_WRONG_CPU, "the file has code only for ", stored, ", but this CPU runs ",
                  runnable, "; save it again with one of those in instruction_sets");
  }
  throw Failure(
      FERRULE_WRONG_CPU, "FERRULE_ISA is '", wanted, "', but ",
      runsWanted ? "the file has code only for " + stored : "this CPU runs only " + runnable);
}

std::vector<SizeRange> sizeRanges(const Entry& main) {
  std::vector<SizeRange> ranges;
  for (size_t feed = 0; feed < main.inputs.size(); ++feed) {
    for (size_t axis = 0; axis < main.inputs[feed].sizes.size(); ++axis) {
      const SizeOp& size = main.sizes[main.inputs[feed].sizes[axis]];
      if (size.kind == SizeOp::Kind::Constant) {
        ranges.push_back({feed, axis, size.a, size.a});
      } else if (size.kind == SizeOp::Kind::Symbol && size.a < std::ssize(main.symbols)) {
        ranges.push_back({feed, axis, main.symbols[size.a].min, main.symbols[size.a].max});
      }
    }
  }
  return ranges;
}

ferrule_tensor_info infoOf(const std::string& name, ElementType type,
                           const std::vector<int64_t>& sizes, bool written, bool missing) {
  return {.name = name.c_str(),
          .dtype = dataType(type),
          .ndim = static_cast<int32_t>(sizes.size()),
          .shape = sizes.data(),
          .written = written ? 1 : 0,
          .missing = missing ? 1 : 0};
}

}  // namespace

Model::Model(os::Mapping mapping, uint32_t flags) : file_(std::move(mapping)) {
  // The weights come last, so that every other fault is found without reading them.
  if ((flags & FERRULE_OPEN_DESCRIBE) == 0) {
    isa_ = chooseInstructionSet(manifest().variants[0].code);
  }
  file_.checkCode();
  loadPrograms();
  listTensors();
  description_ = describe(file_);
  if ((flags & FERRULE_OPEN_TRUST_WEIGHTS) == 0) file_.checkData();
}

/// A model that is only described checks the programs of every instruction set, and keeps none.
void Model::loadPrograms() {
  const ProgramVerifier verifier(manifest());
  for (const Variant& variant : manifest().variants) {
    for (const Code& code : variant.code) {
      if (isa_ != nullptr && code.isa != isa_) continue;
      Program program = deserialize(file_.contents(code.program));
      if (program.image.isa != code.isa) {
        failDamagedFile(toText("its code for ", code.isa, " is for another instruction set"));
      }
      verifier.verify(variant, program);
      if (isa_ == nullptr) continue;
      const auto loaded = std::make_shared<LoadedProgram>(std::move(program));
      const Signature& main = loaded->signature("main");
      variants_.push_back({variant, loaded, main, sizeRanges(main.entry())});
    }
  }
}

void Model::listTensors() {
  for (const ferrule_role role : {FERRULE_INPUT, FERRULE_OUTPUT}) {
    for (const Port& port : role == FERRULE_INPUT ? manifest().inputs : manifest().outputs) {
      tensors_[role].push_back(infoOf(port.name, port.type, port.sizes, port.written, false));
    }
  }
  for (const ferrule_role role : {FERRULE_STATE, FERRULE_WEIGHT}) {
    const bool isState = role == FERRULE_STATE;
    for (const StoredTensor& tensor : isState ? manifest().state : manifest().weights) {
      const bool missing = file_.isMissing(tensor);
      tensors_[role].push_back(
          infoOf(tensor.names[0], tensor.type, tensor.sizes, isState, missing));
      if (missing) supplied_[&tensor] = nullptr;
      for (const std::string& name : tensor.names) byName_[name] = &tensor;
    }
  }
}

std::span<const ferrule_tensor_info> Model::tensors(ferrule_role role) const {
  if (role < 0 || role >= std::ssize(tensors_)) return {};
  return tensors_[role];
}

DLTensor Model::valueOf(const StoredTensor& tensor) const {
  const auto supplied = supplied_.find(&tensor);
  if (supplied != supplied_.end() && supplied->second) return supplied->second->dl_tensor;
  return borrowedTensor(file_.contents(tensor.data).data(), dataType(tensor.type), tensor.sizes,
                        tensor.strides);
}

void Model::bind(std::string_view name, const DLTensor& tensor) {
  const Subject subject{"weight", name};
  const auto named = byName_.find(name);
  if (named == byName_.end()) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "the file reserves no space for ", subject);
  }
  const StoredTensor& stored = *named->second;
  const auto place = supplied_.find(&stored);
  if (place == supplied_.end()) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject,
                  " is already in the file; only missing weights can be bound");
  }
  checkReadable(tensor, subject);
  checkType(tensor, stored.type, stored.sizes.size(), subject);
  if (!std::ranges::equal(sizesOf(tensor), stored.sizes)) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject, ": expected sizes ", stored.sizes, ", got ",
                  sizesOf(tensor));
  }
  OwnedTensor copy =
      allocateTensor(borrowedTensor(nullptr, tensor.dtype, stored.sizes, stored.strides));
  copyElements(copy->dl_tensor, tensor);

  const std::scoped_lock lock(linking_);
  if (linked_) {
    throw Failure(FERRULE_INVALID_ARGUMENT, subject,
                  " cannot be bound once the model has had a runner; open the file again");
  }
  place->second = std::move(copy);
}

void Model::requireWeights() const {
  constexpr size_t kListed = 8;
  std::string list;
  size_t count = 0;
  for (const auto* tensors : {&manifest().weights, &manifest().state}) {
    for (const StoredTensor& tensor : *tensors) {
      const auto place = supplied_.find(&tensor);
      if (place == supplied_.end() || place->second) continue;
      if (++count <= kListed) addToList(list, toText("'", tensor.names[0], "'"));
    }
  }
  if (count == 0) return;
  if (count > kListed) list += toText(" and ", count - kListed, " more");
  throw Failure(FERRULE_MISSING_WEIGHTS, count, count == 1 ? " weight is" : " weights are",
                " missing: ", list, "; write them into the file's reserved space, or bind them");
}

std::shared_ptr<Store> Model::makeStore() const {
  auto store = std::make_shared<Store>();
  for (const StoredTensor& weight : manifest().weights) {
    store->bind(weight.names[0], valueOf(weight));
  }
  for (const StoredPacking& packing : manifest().packings) {
    store->adopt(packing.key, std::as_bytes(file_.contents(packing.data)));
  }
  return store;
}

/// Every program is prepared by now, so nothing will read a bound weight that only `prepare` did.
void Model::dropPackedOriginals() {
  std::set<std::string_view> read;
  for (const LoadedVariant& variant : variants_) {
    const Program& program = variant.program->program();
    const std::vector<WeightUse> uses = weightUses(program);
    for (size_t index = 0; index < uses.size(); ++index) {
      if (uses[index] == WeightUse::Always) read.insert(program.weights[index].name);
    }
  }
  for (const StoredTensor& weight : manifest().weights) {
    const auto place = supplied_.find(&weight);
    if (place != supplied_.end() && !read.contains(weight.names[0])) place->second.reset();
  }
}

void Model::link(int32_t threads) {
  if (linked_.load(std::memory_order_acquire)) return;
  if (isa_ == nullptr) {
    throw Failure(FERRULE_INVALID_ARGUMENT,
                  "the model cannot run, since it was opened with FERRULE_OPEN_DESCRIBE");
  }
  const std::scoped_lock lock(linking_);
  if (linked_.load(std::memory_order_relaxed)) return;
  requireWeights();
  const std::shared_ptr<Store> store = makeStore();
  for (LoadedVariant& variant : variants_) {
    variant.instance = std::make_unique<Instance>(variant.program, store);
    variant.instance->prepare({.struct_size = sizeof(ferrule_options), .threads = threads});
  }
  linked_.store(true, std::memory_order_release);
  if (!supplied_.empty()) dropPackedOriginals();
}

}  // namespace ferrule::runtime

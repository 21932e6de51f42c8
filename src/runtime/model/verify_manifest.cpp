#include "runtime/model/verify_manifest.h"

#include <algorithm>
#include <bit>
#include <set>

#include "runtime/failure.h"
#include "runtime/model/limits.h"
#include "runtime/store.h"
#include "runtime/tensor.h"
#include "runtime/verify.h"

namespace ferrule::runtime {
namespace {

constexpr ElementType kInt64{kDLInt, 64};
constexpr ElementType kBool{kDLBool, 8};

bool same(ElementType a, ElementType b) { return a.code == b.code && a.bits == b.bits; }

void expect(bool condition, std::string_view cause) {
  if (!condition) failDamagedFile(cause);
}

void expect(bool condition, const Subject& subject, std::string_view cause) {
  if (!condition) failDamagedFile(toText(subject, " ", cause));
}

void expectBelow(size_t index, size_t count, std::string_view what) {
  if (index >= count) failDamagedFile(toText("it refers to ", what, " ", index, " of ", count));
}

/// Whether it is UTF-8 without NUL, and so can be handed to C and put in JSON.
bool isText(std::string_view text) {
  constexpr std::array<uint32_t, 5> kLeastOfLength = {1, 0, 0x80, 0x800, 0x10000};
  for (size_t position = 0; position < text.size();) {
    const auto first = static_cast<uint8_t>(text[position++]);
    const int length = std::countl_one(first);
    if (length == 1 || length > 4) return false;
    uint32_t code = first & (0x7fU >> length);
    for (int index = 1; index < length; ++index) {
      if (position == text.size() || (text[position] & 0xc0) != 0x80) return false;
      code = code << 6 | (text[position++] & 0x3f);
    }
    const bool isSurrogate = code >= 0xd800 && code < 0xe000;
    if (code < kLeastOfLength[length] || code > 0x10ffff || isSurrogate) return false;
  }
  return true;
}

void verifyName(std::string_view name) {
  checkLimit(name.size(), kMaxNameBytes, "bytes in a name");
  expect(isText(name), "a name is not UTF-8");
}

void verifyLayout(ElementType type, size_t rank) {
  expect(type.bits >= 8 && std::has_single_bit(type.bits), "a dtype has an impossible width");
  checkLimit(rank, kMaxAxes, "axes in a tensor");
}

void verifyPorts(std::span<const Port> ports, std::string_view what) {
  checkLimit(ports.size(), kMaxPorts, what);
  for (const Port& port : ports) {
    verifyName(port.name);
    verifyLayout(port.type, port.sizes.size());
    for (const int64_t size : port.sizes) expect(size >= -1, "a size is negative");
  }
}

/// Whether the strides leave no gap or overlap, and the elements fill the section.
bool fillsItsSection(const StoredTensor& tensor) {
  std::multimap<int64_t, int64_t> sizeByStride;
  for (size_t axis = 0; axis < tensor.sizes.size(); ++axis) {
    if (tensor.sizes[axis] == 0) return tensor.data.bytes == 0;
    if (tensor.sizes[axis] > 1) sizeByStride.emplace(tensor.strides[axis], tensor.sizes[axis]);
  }
  int64_t count = 1;
  for (const auto& [stride, size] : sizeByStride) {
    if (stride != count || __builtin_mul_overflow(count, size, &count)) return false;
  }
  uint64_t bytes = 0;
  return !__builtin_mul_overflow(count, tensor.type.bits / 8, &bytes) && bytes == tensor.data.bytes;
}

void verifyStored(std::span<const StoredTensor> tensors, std::set<std::string_view>& names) {
  for (const StoredTensor& tensor : tensors) {
    expect(!tensor.names.empty(), "a tensor has no name");
    for (const std::string& name : tensor.names) {
      verifyName(name);
      expect(names.insert(name).second, {"the name", name}, "is used twice");
    }
    const Subject subject{"tensor", tensor.names[0]};
    verifyLayout(tensor.type, tensor.sizes.size());
    expect(tensor.sizes.size() == tensor.strides.size(), subject, "lacks a stride for each size");
    for (const int64_t size : tensor.sizes) expect(size >= 0, subject, "has a negative size");
    expect(fillsItsSection(tensor), subject, "does not fill its section densely");
  }
}

/// How many numbers an input holds, which is 0 unless it is a fixed int64 of rank 0 or 1.
size_t numbersIn(const Port& port) {
  if (!same(port.type, kInt64) || port.sizes.size() > 1) return 0;
  return port.sizes.empty() ? 1 : std::max<int64_t>(port.sizes[0], 0);
}

void verifyFact(const Fact& fact, const Manifest& manifest) {
  expect(fact.kind <= Fact::Kind::Output, "a fact is of an unknown kind");
  if (fact.kind == Fact::Kind::Output) return;
  expectBelow(fact.tensor, manifest.inputs.size(), "input");
  const Port& port = manifest.inputs[fact.tensor];
  if (fact.kind == Fact::Kind::Element) {
    expectBelow(fact.position, numbersIn(port), "element");
  } else {
    expectBelow(fact.position, port.sizes.size(), "axis");
  }
}

void verifyGuards(const Variant& variant) {
  std::vector<bool> late;
  for (const SizeOp& op : variant.sizes) {
    if (op.kind == SizeOp::Kind::Symbol) {
      late.push_back(variant.facts[op.a].kind == Fact::Kind::Output);
    } else {
      late.push_back(op.kind != SizeOp::Kind::Constant && (late[op.a] || late[op.b]));
    }
  }
  for (const Guard& guard : variant.guards) {
    expectBelow(guard.condition, variant.sizes.size(), "size");
    expect(!late[guard.condition], "a guard depends on an output");
    expect(isText(guard.text), "a guard is not UTF-8");
  }
}

void verifyFeeds(std::span<const Feed> feeds, const Manifest& manifest) {
  std::set<std::pair<Feed::Kind, uint32_t>> seen;
  for (const Feed& feed : feeds) {
    expect(feed.kind <= Feed::Kind::Seed, "a feed is of an unknown kind");
    expect(seen.emplace(feed.kind, feed.index).second, "a program gets one tensor twice");
    if (feed.kind == Feed::Kind::State) {
      expectBelow(feed.index, manifest.state.size(), "state");
    } else if (feed.kind != Feed::Kind::Seed) {
      expectBelow(feed.index, manifest.inputs.size(), "input");
    }
  }
}

void verifyResult(const Result& result, const Port& port, const Variant& variant) {
  expect(result.kind <= Result::Kind::Numbers, "a result is of an unknown kind");
  if (result.kind == Result::Kind::Output) return;
  const Subject subject{"output", port.name};
  expect(same(result.type, port.type), subject, "has two dtypes");
  checkLimit(result.sizes.size(), kMaxAxes, "axes in a tensor");
  for (const SizeRef size : result.sizes) expectBelow(size, variant.sizes.size(), "size");
  if (result.kind == Result::Kind::Number) {
    expect(result.sizes.size() == 1 && (same(port.type, kInt64) || same(port.type, kBool)), subject,
           "is not one int64 or bool");
  } else if (result.kind == Result::Kind::Numbers) {
    expect(same(port.type, kInt64), subject, "is not of int64");
  } else {
    expect(result.sizes.size() == result.strides.size(), subject, "lacks a stride for each size");
    for (const SizeRef stride : result.strides) expectBelow(stride, variant.sizes.size(), "size");
    expectBelow(result.byteOffset, variant.sizes.size(), "size");
  }
  if (result.kind == Result::Kind::ViewOfInput) {
    expectBelow(result.index, variant.feeds.size(), "input");
  }
}

void verifyCode(const Variant& variant, const Variant& first) {
  expect(!variant.code.empty(), "it has no code");
  checkLimit(variant.code.size(), kMaxInstructionSets, "instruction sets");
  expect(std::ranges::equal(variant.code, first.code, {}, &Code::isa, &Code::isa),
         "its programs are for different instruction sets");
  for (const Code& code : variant.code) {
    verifyName(code.isa);
    expect(std::ranges::count(variant.code, code.isa, &Code::isa) == 1,
           "it lists an instruction set twice");
    checkLimit(code.program.bytes, kMaxProgramBytes, "bytes in a program");
  }
}

void verifyVariant(const Variant& variant, const Manifest& manifest) {
  verifyCode(variant, manifest.variants[0]);
  for (const Fact& fact : variant.facts) verifyFact(fact, manifest);
  verifySizeOps(variant.sizes, variant.facts.size());
  verifyGuards(variant);
  verifyFeeds(variant.feeds, manifest);
  expect(variant.results.size() == manifest.outputs.size(), "it lacks a result for each output");
  for (size_t index = 0; index < variant.results.size(); ++index) {
    verifyResult(variant.results[index], manifest.outputs[index], variant);
  }
}

bool isFedBy(const TensorSpec& spec, const Feed& feed, const Manifest& manifest) {
  const auto is = [&](ElementType type, size_t rank) {
    return same(spec.type, type) && spec.sizes.size() == rank;
  };
  if (feed.kind == Feed::Kind::Seed) return is(kInt64, 0) && !spec.written;
  if (feed.kind == Feed::Kind::State) {
    return is(manifest.state[feed.index].type, manifest.state[feed.index].sizes.size());
  }
  const Port& port = manifest.inputs[feed.index];
  if (feed.kind == Feed::Kind::Carrier) {
    return is(kBool, numbersIn(port)) && spec.sizes.size() <= kMaxAxes && !spec.written;
  }
  return is(port.type, port.sizes.size()) && (port.written || !spec.written);
}

void verifyOutputs(const Variant& variant, const Entry& main, const Manifest& manifest) {
  for (const TensorSpec& spec : main.outputs) verifyLayout(spec.type, spec.sizes.size());
  for (const Fact& fact : variant.facts) {
    if (fact.kind != Fact::Kind::Output) continue;
    expectBelow(fact.tensor, main.outputs.size(), "output");
    const auto [code, bits] = main.outputs[fact.tensor].type;
    expect((code == kDLInt || code == kDLUInt || code == kDLBool) && bits <= 64,
           "a size is read from an output that is no integer");
  }
  for (size_t index = 0; index < variant.results.size(); ++index) {
    const Result& result = variant.results[index];
    if (result.kind != Result::Kind::Output && result.kind != Result::Kind::ViewOfOutput) continue;
    expectBelow(result.index, main.outputs.size(), "output");
    const Port& port = manifest.outputs[index];
    expect(result.kind != Result::Kind::Output || same(main.outputs[result.index].type, port.type),
           {"output", port.name}, "has two dtypes");
  }
}

bool holds(const StoredTensor& tensor, const Weight& weight) {
  if (!same(tensor.type, weight.type) || tensor.sizes != weight.sizes) return false;
  for (size_t axis = 0; axis < weight.sizes.size() && tensor.data.bytes > 0; ++axis) {
    if (weight.sizes[axis] > 1 && tensor.strides[axis] != weight.strides[axis]) return false;
  }
  return true;
}

}  // namespace

void failDamagedFile(std::string_view cause) {
  throw Failure(FERRULE_BAD_PROGRAM, "the file is damaged: ", cause, "; copy or save it again");
}

void checkLimit(uint64_t count, uint64_t limit, std::string_view what) {
  if (count <= limit) return;
  throw Failure(FERRULE_BAD_PROGRAM, "the file has ", count, " ", what, ", but the limit is ",
                limit, "; split the model");
}

void verifyManifest(const Manifest& manifest) {
  verifyName(manifest.producer);
  expect(isText(manifest.python), "its Python signature is not UTF-8");
  verifyPorts(manifest.inputs, "inputs");
  verifyPorts(manifest.outputs, "outputs");
  checkLimit(manifest.state.size(), kMaxPorts, "state tensors");
  checkLimit(manifest.weights.size(), kMaxWeights, "weights");
  checkLimit(manifest.packings.size(), kMaxWeights, "packed weights");
  checkLimit(manifest.variants.size(), kMaxVariants, "variants");

  std::set<std::string_view> names;
  verifyStored(manifest.state, names);
  verifyStored(manifest.weights, names);
  names.clear();
  for (const StoredPacking& packing : manifest.packings) {
    expect(isText(packing.key), "a key is not UTF-8");
    expect(names.insert(packing.key).second, {"the key", packing.key}, "is used twice");
  }
  expect(
      manifest.packings.empty() || std::ranges::none_of(manifest.weights, &StoredTensor::reserved),
      "it has both packed and reserved weights");

  expect(!manifest.variants.empty(), "it has no code");
  for (const Variant& variant : manifest.variants) verifyVariant(variant, manifest);
}

ProgramVerifier::ProgramVerifier(const Manifest& manifest) : manifest_(manifest) {
  for (const StoredTensor& weight : manifest.weights) weights_[weight.names[0]] = &weight;
  for (const StoredPacking& packing : manifest.packings) {
    packedBytes_[packing.key] = packing.data.bytes;
  }
}

void ProgramVerifier::verifyConstants(const Program& program) const {
  const bool packed = !packedBytes_.empty();
  const WeightUse needed = packed ? WeightUse::Always : WeightUse::ToPrepare;
  const std::vector<WeightUse> uses = weightUses(program);
  for (size_t index = 0; index < program.weights.size(); ++index) {
    const Weight& weight = program.weights[index];
    const Subject subject{"weight", weight.name};
    if (const auto stored = weights_.find(weight.name); stored != weights_.end()) {
      expect(holds(*stored->second, weight), subject, "is not stored as the code reads it");
    } else {
      expect(uses[index] < needed, subject, "is absent");
    }
  }
  if (!packed) return;
  for (const Prepared& prepared : program.prepared) {
    const auto stored = packedBytes_.find(prepared.key);
    expect(stored != packedBytes_.end() && stored->second == prepared.bytes,
           {"packed weight", prepared.key}, "is absent or of another size");
  }
}

void ProgramVerifier::verify(const Variant& variant, const Program& program) const {
  const auto main = std::ranges::find(program.entries, std::string_view("main"), &Entry::name);
  expect(main != program.entries.end(), "a program has no entry point 'main'");
  expect(main->inputs.size() == variant.feeds.size(), "it lacks a feed for each input");
  for (size_t index = 0; index < variant.feeds.size(); ++index) {
    const TensorSpec& spec = main->inputs[index];
    expect(isFedBy(spec, variant.feeds[index], manifest_), {"input", spec.name},
           "is not what the manifest says");
  }
  verifyOutputs(variant, *main, manifest_);
  verifyConstants(program);
}

}  // namespace ferrule::runtime

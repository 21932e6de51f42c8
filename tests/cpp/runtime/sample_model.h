// A hand-made .ferrule file that uses every kind of fact, feed and result, and a host for it.
#pragma once

#include <cstring>
#include <functional>
#include <map>

#include "runtime/harness.h"
#include "runtime/model/manifest_encoding.h"
#include "runtime/model/owned_tensor.h"

namespace ferrule::runtime {

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

constexpr ElementType kI64{kDLInt, 64};
constexpr ElementType kBool{kDLBool, 8};

/// A file before its sections are placed. It has a program for each variant.
struct Draft {
  Manifest manifest;
  std::vector<Program> programs;
  std::map<std::string, Floats> values;  ///< by name or key
};

/// The positions of the sample's outputs.
enum Output : size_t { kY, kColumn, kLastRow, kProduct, kIsLong, kPair, kSeed, kHead, kOutputs };

/// y = x * packed + bias; x += 1; total += n. It also returns its seed, and the least of 2 and the
/// number of rows.
inline void sampleKernel(void* const* at, ferrule_kernel_context* context, int64_t row) {
  const auto floats = [&](int index) { return static_cast<float*>(at[index]); };
  const int64_t* symbols = context->symbols;
  for (int64_t column = 0; column < 4; ++column) {
    float& x = floats(0)[row * symbols[2] + column];
    floats(5)[row * 4 + column] = x * floats(3)[column] + floats(4)[column];
    x += 1;
  }
  if (row != 0) return;
  if (symbols[1] != 0) *floats(1) += static_cast<float>(symbols[1]);
  *static_cast<int64_t*>(at[6]) = *static_cast<int64_t*>(at[2]);
  *static_cast<int8_t*>(at[7]) = static_cast<int8_t>(-std::min<int64_t>(symbols[0], 2));
}

inline void doubleWeight(void* const* at, ferrule_kernel_context* /*context*/, int64_t task) {
  static_cast<float*>(at[1])[task] = 2 * static_cast<float*>(at[0])[task];
}

/// The rows of x have any stride of at least 2.
inline Program sampleProgram(int64_t leastRows, int64_t mostRows) {
  Program program{.weights = {{"w", kF32, {2, 2}, {1, 2}}, {"bias", kF32, {4}, {1}}},
                  .prepared = {{"2w", 16}}};
  Entry main = emptyEntry("main");
  const SizeRef rows = addSymbol(main, {"x.shape[0]", leastRows, mostRows});
  const SizeRef n = addSymbol(main, {"n", 0, 1000});
  const SizeRef pitch = addSymbol(main, {"x.stride(0)", 2, INT64_MAX});
  const SizeRef one = constant(main, 1);
  const SizeRef four = constant(main, 4);
  main.inputs = {{"x", kF32, {rows, four}, {pitch, one}, true},
                 {"n", kBool, {n}, {constant(main, 0)}},
                 {"total", kF32, {one}, {one}, true},
                 {"seed", kI64, {}, {}}};
  main.outputs = {{"y", kF32, {rows, four}, {four, one}}, {"seed", kI64}, {"count", {kDLInt, 8}}};
  addStep(program, main, sampleKernel, rows,
          {{Space::Input, 0},
           {Space::Input, 2},
           {Space::Input, 3},
           {Space::Prepared, 0},
           {Space::Weight, 1},
           {Space::Output, 0},
           {Space::Output, 1},
           {Space::Output, 2}},
          "sample");
  Entry prepare = emptyEntry("prepare");
  addStep(program, prepare, doubleWeight, constant(prepare, 4),
          {{Space::Weight, 0}, {Space::Prepared, 0}});
  program.entries = {main, prepare};
  return program;
}

inline Variant sampleVariant() {
  using enum SizeOp::Kind;
  Entry sizes;
  const SizeRef rows = addSize(sizes, Symbol, 0);
  const SizeRef pitch = addSize(sizes, Symbol, 1);
  const SizeRef n = addSize(sizes, Symbol, 2);
  const SizeRef count = addSize(sizes, Mul, addSize(sizes, Symbol, 3), constant(sizes, -1));
  const SizeRef zero = constant(sizes, 0);
  const SizeRef one = constant(sizes, 1);
  const SizeRef four = constant(sizes, 4);
  const SizeRef last = addSize(sizes, Add, rows, constant(sizes, -1));
  const SizeRef lastStart = addSize(sizes, Mul, addSize(sizes, Mul, last, pitch), four);
  const SizeRef room =
      addSize(sizes, Add, addSize(sizes, Mul, n, constant(sizes, -1)), constant(sizes, 499));
  Variant variant{.code = {{ferrule_instruction_set(0)}},
                  .facts = {{Fact::Kind::Size, 0, 0},
                            {Fact::Kind::Stride, 0, 0},
                            {Fact::Kind::Element, 1, 0},
                            {Fact::Kind::Output, 2, 0}},
                  .guards = {{room, "n < 500"}},
                  .feeds = {{Feed::Kind::Input, 0},
                            {Feed::Kind::Carrier, 1},
                            {Feed::Kind::State, 0},
                            {Feed::Kind::Seed, 0}},
                  .takesCopies = true};
  variant.results = {
      {Result::Kind::Output, 0},
      {Result::Kind::ViewOfOutput, 0, kF32, {rows}, {four}, four},
      {Result::Kind::ViewOfInput, 0, kF32, {four}, {one}, lastStart},
      {Result::Kind::Number, 0, kI64, {addSize(sizes, Mul, rows, n)}},
      {Result::Kind::Number, 0, kBool, {addSize(sizes, Add, rows, constant(sizes, -3))}},
      {Result::Kind::Numbers, 0, kI64, {rows, n}},
      {Result::Kind::Output, 1},
      {Result::Kind::ViewOfOutput, 0, kF32, {count}, {one}, zero}};
  variant.sizes = sizes.sizes;
  return variant;
}

/// Takes x of sizes [rows, 4] and an int n. One variant is for a single row.
inline Draft sampleDraft() {
  return {.manifest = {.producer = "a \"test\"\n",
                       .inputs = {{"x", kF32, {-1, 4}, true}, {"n", kI64}},
                       .outputs = {{"y", kF32, {-1, 4}},
                                   {"column", kF32, {-1}},
                                   {"last row", kF32, {4}},
                                   {"product", kI64},
                                   {"is long", kBool},
                                   {"pair", kI64, {2}},
                                   {"seed", kI64},
                                   {"head", kF32, {-1}}},
                       .state = {{{"total"}, kF32, {1}, {1}}},
                       .weights = {{{"bias"}, kF32, {4}, {1}}},
                       .packings = {{"2w"}},
                       .variants = {sampleVariant(), sampleVariant()},
                       .python = "{}"},
          .programs = {sampleProgram(2, 100), sampleProgram(1, 1)},
          .values = {{"total", {10}},
                     {"bias", {100, 200, 300, 400}},
                     {"w", {1, 2, 3, 4}},
                     {"2w", {2, 4, 6, 8}}}};
}

inline void putManifest(Bytes& file, const Manifest& manifest, FileHeader header = {}) {
  Writer writer;
  writer(manifest);
  header.fileBytes = file.size();
  header.manifestBytes = writer.bytes.size();
  header.manifestChecksum = checksum(writer.bytes);
  header.headerChecksum = checksum({reinterpret_cast<const uint8_t*>(&header), 40});
  std::memcpy(file.data(), &header, sizeof(header));
  std::ranges::copy(writer.bytes, file.begin() + sizeof(header));
}

/// Places the draft's sections, and leaves room for its manifest to grow.
inline Bytes writeSections(Draft& draft) {
  Writer file;
  file(draft.manifest);
  file.bytes.assign(file.bytes.size() + 256, 0);
  const auto place = [&](Section& section, const auto& items) {
    file.bytes.resize((file.bytes.size() + 63) / 64 * 64);
    section = {file.bytes.size(), items.size() * sizeof(items[0])};
    file.copy(items.data(), section.bytes);
    section.checksum = checksum(std::span(file.bytes).last(section.bytes));
  };
  for (size_t index = 0; index < draft.programs.size(); ++index) {
    Variant& variant = draft.manifest.variants[index];
    place(variant.graph, std::string("graph"));
    for (Code& code : variant.code) {
      draft.programs[index].image.isa = code.isa;
      place(code.program, serialize(draft.programs[index]));
    }
  }
  for (StoredPacking& packing : draft.manifest.packings) {
    place(packing.data, draft.values.at(packing.key));
  }
  for (auto* tensors : {&draft.manifest.state, &draft.manifest.weights}) {
    for (StoredTensor& tensor : *tensors) {
      place(tensor.data, draft.values.at(tensor.names[0]));
      if (!tensor.reserved) continue;
      const auto space = std::span(file.bytes).last(tensor.data.bytes);
      for (size_t index = 0; index < space.size(); ++index)
        space[index] = kReservedMark[index % 16];
      if (space.size() >= 32) std::ranges::copy(kReservedMark, space.end() - 16);
      tensor.data.checksum = 0;
      file(uint64_t{0}, uint64_t{0});
    }
  }
  return file.bytes;
}

inline Bytes write(Draft draft) {
  Bytes file = writeSections(draft);
  putManifest(file, draft.manifest);
  return file;
}

struct Opened {
  Outcome outcome;
  std::shared_ptr<ferrule_model> model;
};

inline Opened load(const Bytes& file, uint32_t flags = 0) {
  ferrule_model* model = nullptr;
  Outcome outcome = attempt(ferrule_model_load, file.data(), file.size(), flags, &model);
  return {std::move(outcome), {model, ferrule_model_free}};
}

/// A runner of the sample, which keeps the outputs of its last call.
struct Caller {
  Outcome created;
  std::shared_ptr<ferrule_runner> runner;
  std::vector<OwnedTensor> outputs;

  explicit Caller(const Opened& opened, int32_t threads = 1) : created(opened.outcome) {
    ferrule_runner* made = nullptr;
    if (opened.model) created = attempt(ferrule_runner_create, opened.model.get(), threads, &made);
    runner = {made, ferrule_runner_free};
  }

  Caller(const Caller& other) : runner(other.runner) {}

  Outcome run(const DLTensor& x, int64_t n = 0, const ferrule_options* options = nullptr) {
    const std::array inputs = {x, borrowedTensor(&n, {kDLInt, 64, 1}, {}, {})};
    std::array<DLManagedTensorVersioned*, kOutputs> made = {};
    Outcome outcome = attempt(ferrule_runner_run, runner.get(), inputs.data(), inputs.size(),
                              made.data(), made.size(), options);
    outputs = std::vector<OwnedTensor>(made.begin(), made.end());
    return outcome;
  }

  /// The elements of an output, in the order of its memory.
  template <typename T = float>
  std::vector<T> operator()(Output output, T /*type*/ = {}) const {
    const OwnedTensor dense = denseCopy(outputs[output]->dl_tensor);
    const T* first = static_cast<T*>(dense->dl_tensor.data);
    const size_t count = extentOf(dense->dl_tensor) / sizeof(T);
    return {first, first + count};
  }

  OwnedTensor state() const {
    DLManagedTensorVersioned* tensor = nullptr;
    EXPECT_EQ(attempt(ferrule_runner_state, runner.get(), size_t{0}, &tensor), kSuccess);
    return OwnedTensor(tensor);
  }

  float total() const { return *static_cast<float*>(state()->dl_tensor.data); }
};

/// What the sample gives for x = [[0, 1, 2, 3], [4, 5, 6, 7]].
inline const Floats kSampleY = {100, 204, 312, 424, 108, 220, 336, 456};

inline Floats sampleY(const Opened& opened) {
  Caller caller(opened);
  Tensor x({2, 4}, {4, 1});
  EXPECT_EQ(caller.created, kSuccess);
  return caller.run(x.view()) == kSuccess ? caller(kY) : Floats();
}

}  // namespace ferrule::runtime

// Opening .ferrule files: what they describe, what is refused, and reserved weights.
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "runtime/model/limits.h"
#include "runtime/model/wide_checksum.h"
#include "runtime/sample_model.h"

namespace ferrule::runtime {
namespace {

using testing::HasSubstr;

auto isBad(const std::string& text) { return failsWith(FERRULE_BAD_PROGRAM, text); }

Opened open(const std::string& path) {
  ferrule_model* model = nullptr;
  Outcome outcome = attempt(ferrule_model_open, path.c_str(), 0U, &model);
  return {std::move(outcome), {model, ferrule_model_free}};
}

class Files : public testing::Test {
 protected:
  void TearDown() override { std::remove(path.c_str()); }

  void save(const Bytes& bytes) const {
    std::remove(path.c_str());
    std::FILE* file = std::fopen(path.c_str(), "wb");
    ASSERT_NE(file, nullptr);
    if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), file);
    std::fclose(file);
  }

  const std::string path = testing::TempDir() + "ferrule-" + std::to_string(getpid());
};

TEST_F(Files, RunAfterTheyAreReplaced) {
  save(write(sampleDraft()));
  const Opened opened = open(path);
  save({});
  EXPECT_EQ(sampleY(opened), kSampleY);
}

TEST_F(Files, MustBeRegularAndNotEmpty) {
  EXPECT_THAT(open(path).outcome, failsWith(FERRULE_FILE_ERROR, path + ": cannot open the file"));
  EXPECT_THAT(open(testing::TempDir()).outcome, failsWith(FERRULE_FILE_ERROR, "got a directory"));
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_THAT(open(path).outcome, failsWith(FERRULE_FILE_ERROR, "got a pipe"));
  save({});
  EXPECT_THAT(open(path).outcome, isBad(path + ": the file is truncated: it has 0 bytes"));
}

TEST(Model, DescribesItself) {
  Draft draft = sampleDraft();
  const Opened opened = load(write(draft));
  ferrule_model* model = opened.model.get();
  EXPECT_STREQ(ferrule_model_instruction_set(model), ferrule_instruction_set(0));
  EXPECT_EQ(ferrule_model_count(model, FERRULE_OUTPUT), kOutputs);
  EXPECT_EQ(ferrule_model_count(model, 4), 0);
  EXPECT_EQ(ferrule_model_info(model, FERRULE_INPUT, 2), nullptr);
  const ferrule_tensor_info& x = *ferrule_model_info(model, FERRULE_INPUT, 0);
  EXPECT_STREQ(x.name, "x");
  EXPECT_EQ(Numbers(x.shape, x.shape + x.ndim), (Numbers{-1, 4}));
  EXPECT_EQ(x.written, 1);
  EXPECT_STREQ(ferrule_model_info(model, FERRULE_WEIGHT, 0)->name, "bias");

  writeSections(draft);
  const std::string json = ferrule_model_description(model);
  EXPECT_THAT(json, HasSubstr(R"({"format": 1, "producer": "a \"test\"\u000a", )"));
  EXPECT_THAT(json, HasSubstr(R"("dtype": "float32", "shape": [-1, 4], "written": true})"));
  EXPECT_THAT(json, HasSubstr(std::to_string(draft.manifest.weights[0].data.offset) +
                              R"(, "bytes": 16, "reserved": false, "missing": false})"));
}

TEST(Model, RefusesEveryTruncationAndEveryChangedByte) {
  Draft draft = sampleDraft();
  draft.programs.pop_back();
  draft.manifest.variants.pop_back();
  Bytes file = write(draft);
  ASSERT_EQ(load(file).outcome, kSuccess);
  for (int64_t position = 0; position < std::ssize(file); ++position) {
    ASSERT_THAT(load({file.begin(), file.begin() + position}).outcome, isBad("truncated"));
    file[position] ^= 0x10;
    ASSERT_EQ(load(file).outcome.status, FERRULE_BAD_PROGRAM) << position;
    file[position] ^= 0x10;
  }
}

TEST(Model, NamesTheCause) {
  Draft draft = sampleDraft();
  Bytes file = writeSections(draft);
  putManifest(file, draft.manifest);
  file.back() ^= 1;
  EXPECT_THAT(load(file).outcome, isBad("damaged: the checksum of weight 'bias' is wrong"));
  EXPECT_EQ(load(file, FERRULE_OPEN_TRUST_WEIGHTS).outcome, kSuccess);
  EXPECT_THAT(load(file, 8).outcome, failsWith(FERRULE_INVALID_ARGUMENT, "unknown flags 8"));
  file[draft.manifest.variants[1].code[0].program.offset + 40] ^= 1;
  EXPECT_THAT(load(file, FERRULE_OPEN_TRUST_WEIGHTS).outcome, isBad("checksum of the code"));
  file[60] ^= 1;
  EXPECT_THAT(load(file).outcome, isBad("checksum of its manifest"));
  file.push_back(0);
  EXPECT_THAT(load(file).outcome, isBad("1 bytes follow its end"));
  putManifest(file, draft.manifest, {.version = 2});
  EXPECT_THAT(load(file).outcome, isBad("version 2, which is newer than this runtime's 1; upgr"));
  EXPECT_THAT(load({'P', 'K', 3, 4}).outcome, isBad("not a .ferrule file but a zip archive"));
}

TEST(Model, ChecksLargeFilesInParallel) {
  Draft draft = sampleDraft();
  for (const char* name : {"a", "b"}) {
    draft.values[name].resize(2 << 20);
    draft.manifest.weights.push_back({{name}, kF32, {2 << 20}, {1}});
  }
  Bytes file = write(std::move(draft));
  EXPECT_EQ(load(file).outcome, kSuccess);
  file[file.size() - 12345] = 1;
  EXPECT_THAT(load(file).outcome, isBad("weight 'b'"));
}

TEST(Model, ChoosesAnInstructionSet) {
  const std::string ours = ferrule_instruction_set(0);
  const std::string other = ours == "neon" ? "avx2" : "neon";
  Draft draft = sampleDraft();
  for (Variant& variant : draft.manifest.variants) variant.code = {{other}};
  const Bytes foreign = write(draft);
  EXPECT_THAT(load(foreign).outcome, failsWith(FERRULE_WRONG_CPU, "code only for " + other));
  const Opened described = load(foreign, FERRULE_OPEN_DESCRIBE);
  ASSERT_EQ(described.outcome, kSuccess);
  EXPECT_EQ(ferrule_model_instruction_set(described.model.get()), nullptr);
  EXPECT_THAT(Caller(described).created, failsWith(FERRULE_INVALID_ARGUMENT, "OPEN_DESCRIBE"));

  for (Variant& variant : draft.manifest.variants) variant.code.push_back({ours});
  EXPECT_EQ(sampleY(load(write(draft))), kSampleY);
  setenv("FERRULE_ISA", other.c_str(), 1);
  EXPECT_THAT(load(write(draft)).outcome, failsWith(FERRULE_WRONG_CPU, "this CPU runs only"));
  setenv("FERRULE_ISA", ours.c_str(), 1);
  EXPECT_THAT(load(foreign).outcome, failsWith(FERRULE_WRONG_CPU, "but the file has code only"));
  unsetenv("FERRULE_ISA");
}

TEST(Model, TrustsNothingInItsManifest) {
  using M = Manifest;
  using V = Variant;
  const std::pair<const char*, void (*)(M&, V&)> faults[] = {
      {"beyond its end", [](M&, V& v) { v.graph.offset = UINT64_MAX - 63; }},
      {"beyond its end", [](M&, V& v) { v.graph.bytes = -v.graph.offset; }},
      {"multiple of 64", [](M& m, V&) { m.state[0].data.offset += 4; }},
      {"overlaps", [](M& m, V&) { m.state[0].data.offset = 0; }},
      {"overlaps", [](M& m, V&) { m.state[0].data.offset = m.weights[0].data.offset; }},
      {"beyond its end", [](M& m, V&) { m.packings.clear(), m.weights[0].reserved = true; }},
      {"both packed and reserved", [](M& m, V&) { m.weights[0].reserved = true; }},
      {"densely", [](M& m, V&) { m.weights[0].sizes = {5}; }},
      {"densely", [](M& m, V&) { m.weights[0].sizes = {(int64_t{1} << 62) + 4}; }},
      {"densely", [](M& m, V&) { m.weights[0].strides = {-1}; }},
      {"as the code reads it", [](M& m, V&) { m.weights[0].type.code = kDLInt; }},
      {"'bias' is absent", [](M& m, V&) { m.weights[0].names = {"other"}; }},
      {"'w' is absent", [](M& m, V&) { m.packings.clear(); }},
      {"of another size", [](M& m, V&) { m.packings[0].data.bytes = 12; }},
      {"used twice", [](M& m, V&) { m.state[0].names = {"bias"}; }},
      {"no name", [](M& m, V&) { m.state[0].names.clear(); }},
      {"UTF-8", [](M& m, V&) { m.inputs[0].name = "\xc0\x80"; }},
      {"impossible width", [](M& m, V&) { m.inputs[0].type.bits = 0; }},
      {"not what the manifest says", [](M& m, V&) { m.inputs[0].written = false; }},
      {"not what the manifest says", [](M& m, V&) { m.inputs[1].sizes = {2}; }},
      {"two dtypes", [](M& m, V&) { m.outputs[kY].type = kI64; }},
      {"no code", [](M& m, V&) { m.variants.clear(); }},
      {"different instruction sets", [](M&, V& v) { v.code[0].isa = "other"; }},
      {"axis 2 of 2", [](M&, V& v) { v.facts[0].position = 2; }},
      {"element 1 of 1", [](M&, V& v) { v.facts[2].position = 1; }},
      {"output 3 of 3", [](M&, V& v) { v.facts[3].tensor = 3; }},
      {"no integer", [](M&, V& v) { v.facts[3].tensor = 0; }},
      {"symbol 3 of 3", [](M&, V& v) { v.facts.pop_back(); }},
      {"depends on an output", [](M&, V& v) { v.guards[0].condition = v.results[kHead].sizes[0]; }},
      {"state 1 of 1", [](M&, V& v) { v.feeds[2].index = 1; }},
      {"unknown kind", [](M&, V& v) { v.feeds[2].kind = Feed::Kind{4}; }},
      {"a feed for each", [](M&, V& v) { v.feeds.pop_back(); }},
      {"a result for each", [](M&, V& v) { v.results.pop_back(); }},
      {"output 3 of 3", [](M&, V& v) { v.results[kColumn].index = 3; }},
      {"input 4 of 4", [](M&, V& v) { v.results[kLastRow].index = 4; }},
      {"size 99", [](M&, V& v) { v.results[kColumn].byteOffset = 99; }},
      {"not one int64", [](M&, V& v) { v.results[kProduct].sizes.clear(); }},
  };
  Draft draft = sampleDraft();
  const Bytes sections = writeSections(draft);
  for (const auto& [cause, fault] : faults) {
    Manifest manifest = draft.manifest;
    fault(manifest, manifest.variants[1]);
    Bytes file = sections;
    putManifest(file, manifest);
    EXPECT_THAT(load(file).outcome, isBad(cause));
    EXPECT_THAT(load(file, FERRULE_OPEN_DESCRIBE).outcome, isBad(cause));
  }
}

TEST(Model, HasLimits) {
  Draft draft = sampleDraft();
  draft.manifest.outputs[0].sizes.resize(kMaxAxes + 1);
  EXPECT_THAT(load(write(draft)).outcome, isBad("65 axes in a tensor, but the limit is 64"));
  draft.manifest.inputs.resize(kMaxPorts + 1);
  EXPECT_THAT(load(write(draft)).outcome, isBad("16385 inputs, but the limit is 16384"));
}

class Reserved : public testing::Test {
 protected:
  Reserved() {
    Manifest& manifest = draft.manifest;
    manifest.packings.clear();
    manifest.weights.push_back({{"w", "tied"}, kF32, {2, 2}, {1, 2}});
    manifest.weights.push_back({{"long"}, kF32, {9}, {1}});
    draft.values["long"].resize(9);
    for (StoredTensor& weight : manifest.weights) weight.reserved = true;
    manifest.state[0].reserved = true;
    file = writeSections(draft);
    putManifest(file, manifest);
  }

  uint8_t* fill(const StoredTensor& tensor) {
    uint8_t* space = &file[tensor.data.offset];
    std::memcpy(space, draft.values[tensor.names[0]].data(), tensor.data.bytes);
    return space;
  }

  static Outcome bind(const Opened& opened, const char* name, Tensor tensor, const Floats& values) {
    tensor.values = values;
    const DLTensor view = tensor.view();
    return attempt(ferrule_model_bind, opened.model.get(), name, &view);
  }

  static auto misses(const std::string& text) { return failsWith(FERRULE_MISSING_WEIGHTS, text); }

  Draft draft = sampleDraft();
  Bytes file;
};

TEST_F(Reserved, WeightsAreBoundInAnyLayoutAndByAnyName) {
  const auto refused = [](const char* text) { return failsWith(FERRULE_INVALID_ARGUMENT, text); };
  fill(draft.manifest.weights[2]);
  const Opened opened = load(file);
  EXPECT_EQ(ferrule_model_info(opened.model.get(), FERRULE_WEIGHT, 1)->missing, 1);
  EXPECT_EQ(ferrule_model_info(opened.model.get(), FERRULE_WEIGHT, 2)->missing, 0);
  EXPECT_THAT(Caller(opened).created, misses("3 weights are missing: 'bias', 'w', 'total';"));
  EXPECT_THAT(bind(opened, "v", {{1}, {1}}, {0}), refused("no space for weight 'v'"));
  EXPECT_THAT(bind(opened, "long", {{1}, {1}}, {0}), refused("already in the file"));
  EXPECT_THAT(bind(opened, "bias", {{1}, {1}}, {0}), refused("expected sizes [4], got [1]"));
  EXPECT_EQ(bind(opened, "tied", {{2, 2}, {2, 1}}, {1, 3, 2, 4}), kSuccess);
  EXPECT_EQ(bind(opened, "bias", {{4}, {1}}, draft.values["bias"]), kSuccess);
  EXPECT_THAT(Caller(opened).created, misses("1 weight is missing: 'total';"));
  EXPECT_EQ(bind(opened, "total", {{1}, {1}}, {7}), kSuccess);
  for (int runner = 0; runner < 2; ++runner) EXPECT_EQ(sampleY(opened), kSampleY);
  EXPECT_EQ(Caller(opened).total(), 7);
  EXPECT_THAT(bind(opened, "total", {{1}, {1}}, {8}), refused("has had a runner"));
}

TEST_F(Reserved, SpaceIsWrittenOnceBothMarksAreGoneOrItIsSealed) {
  const auto& weights = draft.manifest.weights;
  for (const StoredTensor& tensor : {weights[0], weights[1], draft.manifest.state[0]}) fill(tensor);
  uint8_t* space = &file[weights[2].data.offset];
  std::memset(space, 0, 20);  // a writer that stopped half way
  EXPECT_THAT(Caller(load(file)).created, misses("missing: 'long';"));

  const Seal seal{1, checksum({space, 36})};
  std::memcpy(space + 36, &seal, sizeof(seal));
  EXPECT_EQ(sampleY(load(file)), kSampleY);
  fill(weights[2]);
  EXPECT_THAT(load(file).outcome, isBad("checksum of weight 'long'"));
  std::memset(space + 36, 0, sizeof(seal));
  EXPECT_EQ(sampleY(load(file)), kSampleY);
  space[39] = 1;
  EXPECT_THAT(load(file).outcome, isBad("written past the end"));
}

// Saved files outlive this code. If a test below fails, give the format or the kernel ABI a new
// version as docs/file-format.md says, and only then change the test.

struct AnyField {
  template <typename T>
  operator T() const;
};

template <typename T, typename... Fields>
constexpr int64_t fieldCount() {
  if constexpr (requires { T{Fields()..., AnyField()}; }) {
    return fieldCount<T, Fields..., AnyField>();
  }
  return sizeof...(Fields);
}

template <typename... Records>
Numbers fieldCounts() {
  return {fieldCount<Records>()...};
}

bool countUp(auto... values) {
  int expected = 0;
  return ((static_cast<int>(values) == expected++) && ...);
}

TEST(StoredFormat, KeepsItsRecordsAndEnums) {
  EXPECT_EQ((fieldCounts<SizeOp, Symbol, Guard, ElementType, TensorSpec, Weight, Prepared, Remnant,
                         Remnant::Axis, Growing, Operand, Step, Entry, Image, Program>()),
            (Numbers{3, 4, 2, 2, 5, 4, 2, 6, 3, 2, 2, 6, 10, 3, 6}));
  EXPECT_EQ((fieldCounts<FileHeader, Section, Seal, Port, StoredTensor, StoredPacking, Fact, Feed,
                         Result, Code, Variant, Manifest>()),
            (Numbers{6, 3, 2, 4, 6, 2, 3, 2, 6, 2, 8, 8}));
  using Op = SizeOp::Kind;
  EXPECT_TRUE(countUp(Op::Constant, Op::Symbol, Op::Add, Op::Mul, Op::FloorDiv, Op::Min, Op::Max));
  EXPECT_TRUE(countUp(Space::Input, Space::Output, Space::Weight, Space::Prepared, Space::Arena,
                      Space::Growing));
  EXPECT_TRUE(countUp(Step::Kind::Kernel, Step::Kind::Measure, Step::Kind::Begin, Step::Kind::End));
  EXPECT_TRUE(
      countUp(Fact::Kind::Size, Fact::Kind::Stride, Fact::Kind::Element, Fact::Kind::Output));
  EXPECT_TRUE(countUp(Feed::Kind::Input, Feed::Kind::Carrier, Feed::Kind::State, Feed::Kind::Seed));
  using Made = Result::Kind;
  EXPECT_TRUE(
      countUp(Made::Output, Made::ViewOfOutput, Made::ViewOfInput, Made::Number, Made::Numbers));
}

TEST(StoredFormat, KeepsItsBytes) {
  Draft draft = sampleDraft();
  for (Variant& variant : draft.manifest.variants) variant.code = {{"any"}};
  for (Program& program : draft.programs) program.image.bytes = {1, 2, 3};
  Program& program = draft.programs[0];
  program.messages = {"message"};
  program.remnants = {{1, 2, 3, 4, 5, {{6, 7, 8}}}};
  Entry& main = program.entries[0];
  main.symbols.push_back({"measured", 1, 2, true});
  main.guards = {{3, "guard"}};
  main.growing = {{4, 5}};
  main.steps.push_back({Step::Kind::End, 6, {}, 7, "label", 8});
  main.scratchBytes = 9;
  const Bytes file = write(draft);
  EXPECT_EQ(checksum(file), 8044341961319804515U);
  EXPECT_EQ(wideChecksum(file.data(), file.size()), checksum(file));
}

TEST(StoredFormat, KeepsTheKernelAbi) {
  using Context = ferrule_kernel_context;
  static_assert(std::is_same_v<ferrule_kernel, void (*)(void* const*, Context*, int64_t)>);
  EXPECT_EQ(FERRULE_KERNEL_ABI_VERSION, 1);
  EXPECT_EQ((Numbers{offsetof(Context, symbols), offsetof(Context, scratch),
                     offsetof(Context, math), offsetof(Context, error), sizeof(Context)}),
            (Numbers{0, 8, 16, 24, 32}));
#define FERRULE_NAME(name, arity) #name "/" #arity " "
  EXPECT_STREQ(FERRULE_MATH_FUNCTIONS(FERRULE_NAME),
               "fmod/2 exp/1 expm1/1 log/1 log1p/1 log2/1 log10/1 pow/2 sin/1 cos/1 tan/1 asin/1 "
               "acos/1 atan/1 atan2/2 sinh/1 cosh/1 tanh/1 asinh/1 acosh/1 atanh/1 erf/1 erfc/1 "
               "lgamma/1 ");
#undef FERRULE_NAME
}

}  // namespace
}  // namespace ferrule::runtime

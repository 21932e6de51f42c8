#include <functional>

#include "runtime/harness.h"

namespace ferrule::runtime {
namespace {

Program fullProgram() {
  Program program = sumProgram();
  program.weights = {{"w", kF32, {2, 3}, {1, 2}}};
  program.prepared = {{"packed w", 24}};
  program.messages = {"index out of range"};
  program.entries[0].inputs[1].written = true;
  program.entries.push_back(emptyEntry("prepare"));
  return program;
}

TEST(Serialize, RoundTrips) {
  const auto bytes = serialize(fullProgram());
  const Program program = deserialize(bytes);
  EXPECT_EQ(serialize(program), bytes);
  EXPECT_EQ(program.weights[0].strides, (Numbers{1, 2}));
  EXPECT_EQ(program.prepared[0].key, "packed w");
  EXPECT_EQ(program.messages[0], "index out of range");
  EXPECT_TRUE(program.entries[0].inputs[1].written);
  EXPECT_EQ(program.entries[0].steps[1].label, "add");
}

TEST(Serialize, RefusesEveryTruncationAndEveryChangedByte) {
  const auto bytes = serialize(fullProgram());
  ASSERT_EQ(tryLoad(bytes), kSuccess);
  for (int64_t position = 0; position < std::ssize(bytes); ++position) {
    ASSERT_EQ(tryLoad({bytes.begin(), bytes.begin() + position}).status, FERRULE_BAD_PROGRAM);
    auto changed = bytes;
    changed[position] ^= 0x10;
    ASSERT_EQ(tryLoad(changed).status, FERRULE_BAD_PROGRAM) << position;
  }
}

TEST(Serialize, NamesTheCause) {
  auto bytes = serialize(fullProgram());
  bytes.back() ^= 1;
  EXPECT_THAT(tryLoad(bytes), failsWith(FERRULE_BAD_PROGRAM, "checksum"));
  bytes[8] = 200;
  EXPECT_THAT(tryLoad(bytes), failsWith(FERRULE_BAD_PROGRAM, "has version 200."));
  bytes[0] = 'x';
  EXPECT_THAT(tryLoad(bytes), failsWith(FERRULE_BAD_PROGRAM, "not a Ferrule program"));
}

TEST(Serialize, RefusesBadReferences) {
  const std::vector<std::function<void(Program&, Entry&)>> faults = {
      [](Program& p, Entry&) { p.image.entries[0] = p.image.bytes.size(); },
      [](Program& p, Entry&) { p.weights[0].strides.pop_back(); },
      [](Program& p, Entry&) { p.entries.pop_back(); },
      [](Program&, Entry& e) { e.steps[0].function = 2; },
      [](Program&, Entry& e) { e.steps[0].tasks = e.sizes.size(); },
      [](Program&, Entry& e) { e.steps[0].operands[0].index = 2; },
      [](Program&, Entry& e) { e.steps[0].operands[0].space = Space::Weight; },
      [](Program&, Entry& e) { e.steps[0].operands[0].space = Space{9}; },
      [](Program&, Entry& e) { e.guards[0].condition = e.sizes.size(); },
      [](Program&, Entry& e) { e.outputs[0].sizes[0] = e.sizes.size(); },
      [](Program&, Entry& e) { e.inputs[0].type.bits = 0; },
      [](Program&, Entry& e) { e.arenaBytes = e.sizes.size(); },
      [](Program&, Entry& e) { addSize(e, SizeOp::Kind::Add, 0, std::ssize(e.sizes)); },
      [](Program&, Entry& e) { addSize(e, SizeOp::Kind::Symbol, -1); },
      [](Program&, Entry& e) { addSymbol(e, {"in no input", 1, 2}); },
  };
  for (size_t index = 0; index < faults.size(); ++index) {
    Program program = fullProgram();
    faults[index](program, program.entries[0]);
    EXPECT_THAT(tryLoad(serialize(program)), failsWith(FERRULE_BAD_PROGRAM, "damaged")) << index;
  }
}

TEST(Load, RefusesCodeForAnotherProcessor) {
  Program program = sumProgram();
  program.image.isa = program.image.isa == "neon" ? "avx2" : "neon";
  EXPECT_THAT(tryLoad(serialize(program)),
              failsWith(FERRULE_WRONG_CPU, "compiled for " + program.image.isa));
}

}  // namespace
}  // namespace ferrule::runtime

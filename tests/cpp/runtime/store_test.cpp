// Weights, and the sharing of their packed forms.
#include "runtime/handles.h"
#include "runtime/harness.h"

namespace ferrule::runtime {
namespace {

using testing::ElementsAre;

/// Doubles the weight's elements, and counts its runs in a weight that the test watches.
void pack(void* const* buffers, ferrule_kernel_context* context, int64_t /*task*/) {
  const auto* weight = static_cast<const float*>(buffers[0]);
  std::transform(weight, weight + 2, static_cast<float*>(buffers[2]),
                 [](float x) { return 2 * x; });
  ++*static_cast<float*>(buffers[1]);
  if (weight[0] < 0) context->error = 1;
}

void copyPair(void* const* buffers, ferrule_kernel_context* /*context*/, int64_t /*task*/) {
  std::copy_n(static_cast<float*>(buffers[0]), 2, static_cast<float*>(buffers[1]));
}

/// Has an output for each key, which is a copy of that prepared buffer.
Program packingProgram(const std::vector<std::string>& keys) {
  Program program{.weights = {{"w", kF32, {2}, {1}}, {"packs", kF32, {}, {}}},
                  .messages = {"negative"}};
  Entry prepare = emptyEntry("prepare");
  Entry main = emptyEntry("main");
  for (uint32_t index = 0; index < keys.size(); ++index) {
    program.prepared.push_back({keys[index], 8});
    main.outputs.push_back({keys[index], kF32, {constant(main, 2)}, {constant(main, 1)}});
    addStep(program, prepare, pack, constant(prepare, 1),
            {{Space::Weight, 0}, {Space::Weight, 1}, {Space::Prepared, index}});
    addStep(program, main, copyPair, constant(main, 1),
            {{Space::Prepared, index}, {Space::Output, index}});
  }
  program.entries = {prepare, main};
  return program;
}

class Weights : public testing::Test {
 protected:
  Outcome bind(const char* name, Tensor& tensor) {
    const DLTensor view = tensor.view();
    return attempt(ferrule_store_bind, store.get(), name, &view);
  }

  void bindAll() {
    ASSERT_EQ(bind("w", w), kSuccess);
    ASSERT_EQ(bind("packs", packs), kSuccess);
  }

  Outcome run(const std::vector<std::string>& keys) {
    return host.run(instantiate(packingProgram(keys), store));
  }

  StoreHandle store = makeStore();
  Tensor w{{2}, {1}};
  Tensor packs{{}, {}};
  Host host;
};

TEST_F(Weights, ArePackedOnceForAllPrograms) {
  bindAll();
  for (int program = 0; program < 3; ++program) {
    ASSERT_EQ(run({"a"}), kSuccess);
    EXPECT_THAT(host.outputs[0].values, ElementsAre(0, 2));
  }
  EXPECT_EQ(packs.values[0], 1);
  EXPECT_EQ(ferrule_store_prepared_bytes(store.get()), 8);
}

TEST_F(Weights, PackingANewKeyLeavesTheOldOnesAlone) {
  bindAll();
  ASSERT_EQ(run({"a"}), kSuccess);
  w.values = {5, 6};  // tells a second packing from the first
  ASSERT_EQ(run({"b", "a", "b"}), kSuccess);
  EXPECT_THAT(host.outputs[0].values, ElementsAre(10, 12));
  EXPECT_THAT(host.outputs[1].values, ElementsAre(0, 2));
  EXPECT_THAT(host.outputs[2].values, ElementsAre(10, 12));
  EXPECT_EQ(ferrule_store_prepared_bytes(store.get()), 16);
}

TEST_F(Weights, MayArriveLateAndOutliveTheStoresHandle) {
  const InstanceHandle instance = instantiate(packingProgram({"a"}), store);
  EXPECT_THAT(attempt(ferrule_instance_prepare, instance.get(), nullptr),
              failsWith(FERRULE_INVALID_ARGUMENT, "before running: 'w', 'packs'"));
  bindAll();
  store.reset();
  ASSERT_EQ(host.run(instance), kSuccess);
  EXPECT_THAT(host.outputs[0].values, ElementsAre(0, 2));
}

TEST_F(Weights, AFailedPackingKeepsNothing) {
  bindAll();
  w.values[0] = -1;
  EXPECT_EQ(run({"a"}), (Outcome{FERRULE_KERNEL_ERROR, "negative"}));
  EXPECT_EQ(ferrule_store_prepared_bytes(store.get()), 0);
  EXPECT_EQ(run({"a"}).status, FERRULE_KERNEL_ERROR);
}

TEST_F(Weights, AreChecked) {
  const auto refuses = [&](const Tensor& weight, const std::string& message) {
    store = makeStore();
    w = weight;
    bindAll();
    EXPECT_THAT(run({"a"}), failsWith(FERRULE_INVALID_ARGUMENT, "weight 'w': " + message));
  };
  refuses({{3}, {1}}, "expected sizes [2], got [3]");
  refuses({{2}, {2}}, "expected strides [1], got [2]");
  refuses({{2, 1}, {1, 1}}, "expected rank 1");
  EXPECT_THAT(bind("w", w), failsWith(FERRULE_INVALID_ARGUMENT, "already bound"));
}

TEST_F(Weights, AreNotNeededOnceTheirPackingsAreAdopted) {
  alignas(64) const std::array<float, 3> packed = {7, 8, 9};
  const auto bytes = std::as_bytes(std::span(packed));
  store->shared->adopt("a", bytes.first(8));
  ASSERT_EQ(run({"a"}), kSuccess);
  EXPECT_THAT(host.outputs[0].values, ElementsAre(7, 8));
  EXPECT_THAT(run({"a", "b"}), failsWith(FERRULE_INVALID_ARGUMENT, "before running: 'w'"));
  store->shared->adopt("long", bytes);
  EXPECT_THAT(run({"long"}), failsWith(FERRULE_INVALID_ARGUMENT, "holds 12 bytes of 'long'"));
  EXPECT_THROW(store->shared->adopt("a", bytes), Failure);
  EXPECT_THROW(store->shared->adopt("misaligned", bytes.subspan(4)), Failure);
}

TEST_F(Weights, OneKeyHasOneSize) {
  bindAll();
  ASSERT_EQ(run({"a"}), kSuccess);
  Program other = packingProgram({"a"});
  other.prepared[0].bytes = 800;
  EXPECT_THAT(host.run(instantiate(other, store)),
              failsWith(FERRULE_INVALID_ARGUMENT, "give each model its own store"));
}

}  // namespace
}  // namespace ferrule::runtime

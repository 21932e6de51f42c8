// Running an open model: results, state, copies, refusals, threads and failed allocations.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "runtime/fork_safe_mutex.h"
#include "runtime/sample_model.h"

namespace {

/// If positive, the allocation that brings it to 0 fails.
thread_local int64_t allocationsLeft = 0;

}  // namespace

// It passes the work on, so that a sanitizer still sees each allocation for what it is.
void* operator new(size_t bytes) {
  static const auto next = reinterpret_cast<void* (*)(size_t)>(dlsym(RTLD_NEXT, "_Znwm"));
  if (allocationsLeft > 0) {
    if (--allocationsLeft == 0) throw std::bad_alloc();
  }
  return next(bytes);
}

namespace ferrule::runtime {
namespace {

Opened sample(void (*edit)(Variant&, Entry&) = nullptr) {
  Draft draft = sampleDraft();
  if (edit != nullptr) edit(draft.manifest.variants[0], draft.programs[0].entries[0]);
  return load(write(draft));
}

Tensor rows(int64_t count) { return {{count, 4}, {4, 1}}; }

TEST(Runner, MakesEveryKindOfResult) {
  Caller caller(sample());
  Tensor x = rows(2);
  ASSERT_EQ(caller.run(x.view(), 5), kSuccess);
  EXPECT_EQ(x.values, (Floats{1, 2, 3, 4, 5, 6, 7, 8}));
  x.values.assign(8, 0);
  caller.runner.reset();  // the last that held the model
  EXPECT_EQ(caller(kY), kSampleY);
  EXPECT_EQ(caller.outputs[kY]->version.major, 1);
  EXPECT_EQ(caller.outputs[kHead]->dl_tensor.data, caller.outputs[kY]->dl_tensor.data);
  caller.outputs[kY].reset();
  EXPECT_EQ(caller(kColumn), (Floats{204, 220}));
  EXPECT_EQ(caller(kHead), (Floats{100, 204}));
  EXPECT_EQ(caller(kLastRow), (Floats{5, 6, 7, 8}));
  EXPECT_EQ(caller(kProduct, int64_t{}), Numbers{10});
  EXPECT_EQ(caller.outputs[kProduct]->dl_tensor.ndim, 0);
  EXPECT_EQ(caller(kIsLong, uint8_t{}), Bytes{0});
  EXPECT_EQ(caller(kPair, int64_t{}), (Numbers{2, 5}));
}

TEST(Runner, ChoosesTheVariantThatFits) {
  Caller caller(sample(), 0);
  ASSERT_EQ(caller.run(rows(1).view()), kSuccess);
  EXPECT_EQ(caller(kHead), Floats{100});
  ASSERT_EQ(caller.run(rows(3).view()), kSuccess);
  EXPECT_EQ(caller(kIsLong, uint8_t{}), Bytes{1});
}

TEST(Runner, HasItsOwnState) {
  const Opened opened = sample();
  Caller first(opened);
  for (const int64_t n : {1, 2}) ASSERT_EQ(first.run(rows(2).view(), n), kSuccess);
  EXPECT_EQ(first.total(), 13);
  EXPECT_EQ(Caller(opened).total(), 10);
  const OwnedTensor state = first.state();
  float& total = *static_cast<float*>(state->dl_tensor.data);
  total = 50;
  ASSERT_EQ(first.run(rows(1).view(), 1), kSuccess);
  EXPECT_EQ(total, 51);
  ferrule_runner_reset(first.runner.get());
  first.runner.reset();
  EXPECT_EQ(total, 10);
}

TEST(Runner, DrawsSeedsThatFollowFromTheFirst) {
  const auto draw = [](Caller& caller) {
    EXPECT_EQ(caller.run(rows(1).view()), kSuccess);
    return caller(kSeed, int64_t{})[0];
  };
  const Opened opened = sample();
  Caller a(opened);
  Caller b(opened);
  EXPECT_NE(draw(a), draw(b));
  for (Caller* caller : {&a, &b}) {
    ferrule_runner_seed(caller->runner.get(), 42);
    EXPECT_EQ(draw(*caller), 42);
  }
  EXPECT_NE(a.run(rows(101).view()), kSuccess);  // a refused call draws none
  const int64_t second = draw(a);
  EXPECT_NE(second, 42);
  EXPECT_EQ(second, draw(b));
}

TEST(Runner, WritesNothingWhenItRefuses) {
  Caller caller(sample([](Variant& variant, Entry&) { variant.takesCopies = false; }));
  const auto refuses = [&](Tensor x, int64_t n, ferrule_status status, const char* text) {
    const Floats before = x.values;
    EXPECT_THAT(caller.run(x.view(), n), failsWith(status, text));
    EXPECT_EQ(x.values, before);
    EXPECT_EQ(caller.total(), 10);
    EXPECT_EQ(caller.outputs[0], nullptr);
  };
  refuses({{4}, {1}}, 1, FERRULE_INVALID_ARGUMENT, "argument 'x': expected rank 2");
  refuses({{2, 5}, {5, 1}}, 1, FERRULE_SIZE_MISMATCH, "expected sizes [-1, 4], got [2, 5]");
  refuses(rows(101), 1, FERRULE_SIZE_MISMATCH, "from 2 to 100 on axis 0");
  refuses(rows(2), 500, FERRULE_SIZE_MISMATCH, "expected n < 500");
  refuses(rows(1), 1001, FERRULE_SIZE_MISMATCH, "argument 'n': expected a size from 0 to 1000");
  refuses(rows(2), -1, FERRULE_INVALID_ARGUMENT, "argument 'n'");
  refuses({{2, 4}, {1, 2}}, 1, FERRULE_STRIDE_MISMATCH, "a copy could change");
  refuses({{2, 4}, {2, 1}}, 1, FERRULE_OVERLAP, "its elements overlap");
  EXPECT_THAT(attempt(ferrule_runner_run, caller.runner.get(), nullptr, 0U, nullptr, 0U, nullptr),
              failsWith(FERRULE_INVALID_ARGUMENT, "expected 2 inputs (x, n), got 0"));
  EXPECT_THAT(Caller(sample(), -1).created, failsWith(FERRULE_INVALID_ARGUMENT, "threads"));
}

TEST(Runner, RefusesAViewThatLeavesItsTensor) {
  Caller caller(sample([](Variant& variant, Entry&) {
    variant.results[kColumn].sizes = variant.results[kLastRow].sizes;
  }));
  EXPECT_THAT(caller.run(rows(3).view()), failsWith(FERRULE_UNSUPPORTED, "reaches outside"));
  EXPECT_EQ(caller.run(rows(4).view()), kSuccess);
}

/// Runs on [[0, 1, 2, 3], [4, 5, 6, 7]] in this layout, and checks the results and the write.
void expectRunOn(Caller& caller, const Numbers& strides, int64_t byteOffset) {
  Bytes memory(256, 0xff);
  Bytes expected = memory;
  const auto put = [&](Bytes& buffer, int64_t index, float value) {
    const int64_t at = byteOffset + 4 * (index / 4 * strides[0] + index % 4 * strides[1]);
    std::memcpy(&buffer[at], &value, sizeof(value));
  };
  for (int index = 0; index < 8; ++index) {
    put(memory, index, static_cast<float>(index));
    put(expected, index, static_cast<float>(index + 1));
  }
  const Numbers sizes = {2, 4};
  DLTensor x = borrowedTensor(memory.data(), {kDLFloat, 32, 1}, sizes, strides);
  x.byte_offset = byteOffset;
  ASSERT_EQ(caller.run(x), kSuccess);
  EXPECT_EQ(caller(kY), kSampleY);
  EXPECT_EQ(caller(kLastRow), (Floats{5, 6, 7, 8}));
  EXPECT_EQ(memory, expected);
}

TEST(Runner, CopiesOtherLayoutsAndCopiesThemBack) {
  const auto fixesStrides = [](Variant&, Entry& main) {
    const SizeRef pitch = main.inputs[0].strides[0];
    main.symbols[main.sizes[pitch].a] = {"x.stride(0)", 6, 6};
  };
  const auto wantsPadding = [](Variant&, Entry& main) {
    const SizeRef pitch = main.inputs[0].strides[0];
    main.guards = {{addSize(main, SizeOp::Kind::Add, pitch, constant(main, -5)), "a gap"}};
  };
  for (const Opened& opened : {sample(), sample(fixesStrides), sample(wantsPadding)}) {
    Caller caller(opened);
    expectRunOn(caller, {4, 1}, 0);
    expectRunOn(caller, {9, 1}, 8);
    expectRunOn(caller, {1, 2}, 0);
    expectRunOn(caller, {20, 3}, 4);
    expectRunOn(caller, {-4, 1}, 16);
    expectRunOn(caller, {-1, -2}, 28);
    expectRunOn(caller, {6, 1}, 1);
  }
}

TEST(Runner, UsesAnInputThatFitsInPlace) {
  Draft draft = sampleDraft();
  Program& program = draft.programs[0];
  Entry& main = program.entries[0];
  addStep(program, main,
          [](void* const* at, ferrule_kernel_context*, int64_t) { std::memcpy(at[1], at, 8); },
          constant(main, 1), {{Space::Input, 0}, {Space::Output, 1}});
  Caller caller(load(write(draft)));
  for (const bool fits : {true, false}) {
    Tensor x({2, 4}, {9, fits ? 1 : 2});
    ASSERT_EQ(caller.run(x.view()), kSuccess);
    EXPECT_EQ(caller(kSeed, int64_t{})[0] == reinterpret_cast<intptr_t>(x.values.data()), fits);
  }
}

TEST(Runner, LooksForOverlapBeforeItCopies) {
  Caller caller(sample());
  Tensor expanded({2, 4}, {0, 1});
  EXPECT_THAT(caller.run(expanded.view()), failsWith(FERRULE_OVERLAP, "its elements overlap"));

  Draft draft = sampleDraft();
  draft.manifest.state[0].sizes = {8};
  draft.values["total"].resize(8);
  Entry& main = draft.programs[0].entries[0];
  main.inputs[2].sizes = {constant(main, 8)};
  Caller aliased(load(write(draft)));
  Tensor transposed({2, 4}, {1, 2});
  DLTensor x = transposed.view();
  x.data = aliased.state()->dl_tensor.data;
  EXPECT_THAT(aliased.run(x), failsWith(FERRULE_OVERLAP, "overlaps argument 'total'"));
}

TEST(Copy, AgreesWithAPlainLoop) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 150; ++trial) {
    const int width = 1 << random() % 5;
    Numbers sizes(random() % 5);
    for (int64_t& size : sizes) size = sizes.size() == 2 ? 1 + random() % 40 : random() % 4 + 1;
    struct Side {
      Numbers strides;
      int64_t start = 0;
      Bytes memory;
    } to, from;
    for (Side* side : {&to, &from}) {
      Numbers order(sizes.size());
      std::iota(order.begin(), order.end(), 0);
      std::shuffle(order.begin(), order.end(), random);
      side->strides = order;
      int64_t extent = 1;
      for (const int64_t axis : order) {
        if (random() % 4 == 0) ++extent;
        side->strides[axis] = random() % 4 == 0 ? -extent : extent;
        if (side->strides[axis] < 0) side->start += extent * (sizes[axis] - 1);
        extent *= sizes[axis];
      }
      side->memory.resize(extent * width);
    }
    for (uint8_t& byte : from.memory) byte = random();
    const auto at = [&](Side& side, int64_t index) {
      int64_t offset = side.start;
      for (size_t axis = 0; axis < sizes.size(); index /= sizes[axis++]) {
        offset += index % sizes[axis] * side.strides[axis];
      }
      return &side.memory[offset * width];
    };
    Side expected = to;
    int64_t count = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
    while (count-- > 0) std::memcpy(at(expected, count), at(from, count), width);
    const DLDataType type{kDLUInt, static_cast<uint8_t>(8 * width), 1};
    copyElements(borrowedTensor(at(to, 0), type, sizes, to.strides),
                 borrowedTensor(at(from, 0), type, sizes, from.strides));
    ASSERT_EQ(to.memory, expected.memory) << trial;
  }
}

TEST(Runner, RelaysTheHostsCallbacks) {
  std::string log;
  ferrule_options options{.struct_size = sizeof(ferrule_options), .context = &log};
  options.on_start = [](void* context) { *static_cast<std::string*>(context) += "start "; };
  options.parallel_for = [](void* context, int32_t workers, ferrule_work work, void* argument) {
    *static_cast<std::string*>(context) += std::to_string(workers) + " ";
    for (int32_t worker = 0; worker < workers; ++worker) work(argument, worker);
  };
  options.on_profile = [](void* context, const char* label, double /*seconds*/) {
    *static_cast<std::string*>(context) += std::string(label) + " ";
  };
  Caller caller(sample(), 3);
  ASSERT_EQ(caller.run(rows(9).view(), 0, &options), kSuccess);
  options.threads = 2;
  ASSERT_EQ(caller.run(Tensor({9, 4}, {1, 9}).view(), 0, &options), kSuccess);
  EXPECT_EQ(log, "start 3 sample start 2 sample ");
}

/// Has the original weights in place of the packings, so that its first runner packs them.
Bytes unpackedSample() {
  Draft draft = sampleDraft();
  draft.manifest.packings.clear();
  draft.manifest.weights.push_back({{"w"}, kF32, {2, 2}, {1, 2}});
  return write(draft);
}

TEST(Runner, ServesManyThreads) {
  const Opened opened = load(unpackedSample());
  const Caller shared(sample(), 2);
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Caller own(opened, 2);
      Caller common(shared);
      for (int call = 0; call < 20; ++call) {
        expectRunOn(common, call % 2 == 0 ? Numbers{4, 1} : Numbers{1, 2}, 0);
        ASSERT_EQ(own.run(rows(1 + call).view(), 1), kSuccess);
        EXPECT_EQ(own(kY)[3], 424);
      }
      EXPECT_EQ(own.total(), 30);
    });
  }
}

TEST(Runner, WorksAfterAFork) {
  const Opened opened = sample();
  Caller caller(opened, 2);
  expectRunOn(caller, {4, 1}, 0);
  ForkSafeMutex held;
  held.lock();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    held.lock();
    expectRunOn(caller, {1, 2}, 0);
    EXPECT_EQ(sampleY(opened), kSampleY);
    caller.runner.reset();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(Runner, SurvivesTheFailureOfAnyAllocation) {
  // Tries a function until it gets all that it asks for, and counts the failures before that.
  const auto persist = [](auto* function, auto... arguments) {
    for (int failures = 0;; ++failures) {
      allocationsLeft = failures + 1;
      const ferrule_status status = function(arguments..., nullptr);
      const bool failed = std::exchange(allocationsLeft, 0) == 0;
      EXPECT_EQ(status, failed ? FERRULE_OUT_OF_MEMORY : FERRULE_OK);
      if (status != FERRULE_OUT_OF_MEMORY) return failures;
    }
  };
  const Bytes file = unpackedSample();
  ferrule_model* model = nullptr;
  EXPECT_GT(persist(ferrule_model_load, file.data(), file.size(), 0U, &model), 0);
  const Opened opened{kSuccess, {model, ferrule_model_free}};
  ferrule_runner* runner = nullptr;
  EXPECT_GT(persist(ferrule_runner_create, model, 2, &runner), 0);

  Tensor x({2, 4}, {1, 2});
  const int64_t n = 0;
  const std::array inputs = {x.view(), borrowedTensor(&n, {kDLInt, 64, 1}, {}, {})};
  std::array<DLManagedTensorVersioned*, kOutputs> outputs = {};
  EXPECT_GT(persist(ferrule_runner_run, runner, inputs.data(), inputs.size(), outputs.data(),
                    outputs.size(), nullptr),
            0);
  std::ranges::for_each(outputs, ferrule_tensor_free);
  ferrule_runner_free(runner);
  EXPECT_EQ(sampleY(opened), kSampleY);
}

}  // namespace
}  // namespace ferrule::runtime

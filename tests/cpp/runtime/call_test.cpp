// Calls through the C API: results, and every way in which arguments are refused.
#include <thread>

#include "runtime/harness.h"
#include "runtime/options.h"

namespace ferrule::runtime {
namespace {

using testing::ElementsAre;
using testing::Gt;
using testing::Pair;

Tensor rowsOf(int64_t rows, int64_t pitch = 4) { return {{rows, 4}, {pitch, 1}}; }

class Sum : public testing::Test {
 protected:
  Outcome run(Tensor first, Tensor second) {
    return host.run(instance, {first.view(), second.view()});
  }
  Outcome runWithX(const DLTensor& first) { return host.run(instance, {first, z.view()}); }

  InstanceHandle instance = instantiate(sumProgram());
  Host host{3};
  Tensor x = rowsOf(2);
  Tensor z = rowsOf(2, 10);
};

TEST_F(Sum, ReadsSymbolsFromSizesAndStrides) {
  ASSERT_EQ(run(x, z), kSuccess);
  EXPECT_EQ(host.outputs[0].sizes, (Numbers{2, 4}));
  EXPECT_EQ(host.outputs[0].strides, (Numbers{4, 1}));
  EXPECT_THAT(host.outputs[0].values, ElementsAre(0, 2, 4, 6, 14, 16, 18, 20));
}

TEST_F(Sum, HonoursAnOffsetAndAbsentStrides) {
  Tensor longer = rowsOf(3);
  DLTensor view = x.view();
  view.data = longer.values.data();
  view.byte_offset = 4;
  view.strides = nullptr;
  ASSERT_EQ(runWithX(view), kSuccess);
  EXPECT_THAT(host.outputs[0].values, ElementsAre(1, 3, 5, 7, 15, 17, 19, 21));
}

TEST_F(Sum, ServesConcurrentCallsOfVaryingSizes) {
  std::vector<std::jthread> callers;
  callers.reserve(4);
  for (int64_t caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      Host own(2);
      for (int64_t rows = 14; rows <= 100; rows += 3) {
        Tensor first = rowsOf(rows);
        Tensor second = rowsOf(rows, 4 + caller);
        ASSERT_EQ(own.run(instance, {first.view(), second.view()}), kSuccess);
        for (int64_t index = 0; index < rows * 4; ++index) {
          ASSERT_EQ(own.outputs[0].values[index], 2 * index + index / 4 * caller);
        }
      }
    });
  }
}

TEST_F(Sum, ProfilesEachStep) {
  host.options.on_profile = [](void* context, const char* label, double seconds) {
    static_cast<Host*>(context)->profile.emplace_back(label, seconds);
  };
  ASSERT_EQ(run(x, z), kSuccess);
  EXPECT_THAT(host.profile, ElementsAre(Pair("copy", Gt(0)), Pair("add", Gt(0))));
}

TEST_F(Sum, RefusesWhatNoCaptureWouldTake) {
  const auto refuses = [&](auto change, const std::string& message) {
    DLTensor view = x.view();
    change(view);
    EXPECT_THAT(runWithX(view), failsWith(FERRULE_INVALID_ARGUMENT, "argument 'x': " + message));
    EXPECT_TRUE(host.outputs.empty());
  };
  refuses([](DLTensor& t) { t.device = {kDLCUDA, 1}; }, "expected device cpu, got cuda:1");
  refuses([](DLTensor& t) { t.dtype = {kDLInt, 64, 1}; }, "expected dtype float32, got int64");
  refuses([](DLTensor& t) { t.dtype.lanes = 4; }, "expected dtype float32, got float32x4");
  refuses([](DLTensor& t) { t.ndim = 1; }, "expected rank 2, got rank 1 with sizes [2]");
  refuses([](DLTensor& t) { t.data = nullptr; }, "expected a tensor with data");
  refuses([](DLTensor& t) { t.shape[0] = -2; }, "expected sizes of at least 0, got [-2, 4]");
  EXPECT_THAT(host.run(instance, {z.view()}),
              failsWith(FERRULE_INVALID_ARGUMENT, "expected 2 tensors, got 1"));
}

TEST_F(Sum, ReportsSizeMismatches) {
  const auto says = [](const char* text) { return Outcome{FERRULE_SIZE_MISMATCH, text}; };
  EXPECT_EQ(run(rowsOf(1), rowsOf(1)),
            says("argument 'x': expected a size from 2 to 100 on axis 0, got sizes [1, 4]"));
  EXPECT_EQ(run(rowsOf(101), rowsOf(101)).status, FERRULE_SIZE_MISMATCH);
  EXPECT_EQ(run({{2, 5}, {5, 1}}, z), says("argument 'x': expected sizes [2, 4], got [2, 5]"));
  EXPECT_EQ(run(x, rowsOf(3, 0)),
            says("argument 'z': expected sizes [2, 4], got [3, 4]; axis 0 must equal x.shape[0]"));
  EXPECT_EQ(run(rowsOf(13), rowsOf(13)),
            says("expected x.shape[0] != 13, got x.shape[0] = 13, z.stride(0) = 4"));
}

TEST_F(Sum, ReportsStrideMismatches) {
  const auto says = [](const char* text) { return Outcome{FERRULE_STRIDE_MISMATCH, text}; };
  EXPECT_EQ(run({{2, 4}, {1, 2}}, z), says("argument 'x': expected strides [4, 1], got [1, 2]"));
  EXPECT_EQ(run(x, rowsOf(2, 0)),
            says("argument 'z': expected a stride of at least 4 on axis 0, got strides [0, 1]"));
}

TEST_F(Sum, RefusesOverlapOnlyOfWrittenInputs) {
  EXPECT_EQ(host.run(instance, {x.view(), x.view()}), kSuccess);
  Program program = sumProgram();
  program.entries[0].inputs[1].written = true;
  program.entries[0].symbols[1].min = 1;
  instance = instantiate(program);
  EXPECT_EQ(run(x, z), kSuccess);
  EXPECT_THAT(host.run(instance, {x.view(), x.view()}),
              failsWith(FERRULE_OVERLAP, "argument 'z' is written to, but overlaps argument 'x'"));
  EXPECT_THAT(run(x, rowsOf(2, 3)), failsWith(FERRULE_OVERLAP, "its elements overlap"));
}

TEST_F(Sum, ReadsOnlyTheOptionsThatAnOlderHostHas) {
  host.options.struct_size = offsetof(ferrule_options, outputs_on_device);
  host.options.outputs_on_device = 1;
  EXPECT_EQ(withDefaults(&host.options).outputs_on_device, 0);
  EXPECT_EQ(run(x, z), kSuccess);
}

TEST_F(Sum, RefusesBadOptions) {
  host.options.allocate = [](void*, size_t, const DLTensor*, void**) { return 1; };
  EXPECT_THAT(run(x, z), failsWith(FERRULE_CANCELLED, "output 'y'"));
  host.options.allocate = [](void*, size_t, const DLTensor*, void**) { return 0; };
  EXPECT_THAT(run(x, z), failsWith(FERRULE_INVALID_ARGUMENT, "expected a tensor with data"));
  host.options.allocate = nullptr;
  EXPECT_THAT(run(x, z), failsWith(FERRULE_INVALID_ARGUMENT, "options.allocate"));
  host.options.threads = 1 << 20;
  EXPECT_THAT(run(x, z), failsWith(FERRULE_INVALID_ARGUMENT, "4096 threads"));
  host.options.struct_size = 0;
  EXPECT_THAT(run(x, z), failsWith(FERRULE_INVALID_ARGUMENT, "struct_size"));
  EXPECT_THAT(attempt(ferrule_instance_run, instance.get(), "other", nullptr, 0, nullptr),
              failsWith(FERRULE_INVALID_ARGUMENT, "no entry point 'other'"));
  EXPECT_THAT(host.run(nullptr), failsWith(FERRULE_INVALID_ARGUMENT, "must not be NULL"));
}

/// A program without steps, from an input [n, 1] of any strides to an output of `size(main, n)`.
Program sizeProgram(const auto& size) {
  Entry main = emptyEntry("main");
  const SizeRef n = addSymbol(main, {"n", 0, INT64_MAX});
  const SizeRef one = constant(main, 1);
  main.inputs = {{"x", kF32, {n, one}, {one, one}}};
  main.outputs = {{"y", kF32, {size(main, n)}, {one}}};
  return {.entries = {main}, .image = {.isa = ferrule_instruction_set(0)}};
}

TEST(Sizes, DivideAsPythonDoes) {
  const auto quotient = [](int64_t a, int64_t b) {
    const auto instance = instantiate(sizeProgram([&](Entry& main, SizeRef) {
      const SizeRef q = addSize(main, SizeOp::Kind::FloorDiv, constant(main, a), constant(main, b));
      return addSize(main, SizeOp::Kind::Add, q, constant(main, 10));
    }));
    Host host;
    EXPECT_EQ(host.run(instance, {Tensor({2, 1}, {1, 1}).view()}), kSuccess);
    return host.outputs.at(0).sizes[0] - 10;
  };
  EXPECT_EQ(quotient(7, 2), 3);
  EXPECT_EQ(quotient(-7, 2), -4);
  EXPECT_EQ(quotient(7, -2), -4);
  EXPECT_EQ(quotient(-8, 2), -4);
  EXPECT_EQ(quotient(7, 0), 0);
}

TEST(Sizes, IgnoreStridesThatAddressNothing) {
  const auto instance = instantiate(sizeProgram([](Entry&, SizeRef n) { return n; }));
  EXPECT_EQ(Host().run(instance, {Tensor({3, 1}, {1, 99}).view()}), kSuccess);
  Tensor empty({0, 1}, {7, 7});
  DLTensor view = empty.view();
  view.data = nullptr;
  EXPECT_EQ(Host().run(instance, {view}), kSuccess);
}

TEST(Sizes, ThatAreTooLargeAreErrors) {
  Program program =
      sizeProgram([](Entry& main, SizeRef n) { return addSize(main, SizeOp::Kind::Mul, n, n); });
  Tensor x({1, 1}, {1, 1});
  for (const int shift : {31, 32}) {  // first the bytes overflow, then the elements too
    x.sizes[0] = int64_t{1} << shift;
    EXPECT_THAT(Host().run(instantiate(program), {x.view()}),
                failsWith(FERRULE_INVALID_ARGUMENT, "exceeds 64 bits"));
  }
  x.sizes[0] = 1;
  program.entries[0].arenaBytes = constant(program.entries[0], int64_t{1} << 60);
  EXPECT_THAT(Host().run(instantiate(program), {x.view()}),
              failsWith(FERRULE_OUT_OF_MEMORY, "cannot allocate"));
}

Program programOfOneStep(ferrule_kernel kernel) {
  Program program{.messages = {"first", "second"}};
  Entry main = emptyEntry("main");
  main.outputs = {{"y", kF32, {constant(main, 3)}, {constant(main, 1)}}};
  addStep(program, main, kernel, constant(main, 1), {{Space::Output, 0}});
  program.entries = {main};
  return program;
}

TEST(Kernels, SeeTheThreadCountAndTheMathTable) {
  const auto instance = instantiate(programOfOneStep([](void* const* buffers,
                                                        ferrule_kernel_context* context, int64_t) {
    auto* y = static_cast<float*>(buffers[0]);
    y[0] = static_cast<float>(context->symbols[0]);
    const auto function = [&](int index) { return const_cast<void*>(context->math[index]); };
    y[1] = static_cast<float>(reinterpret_cast<double (*)(double, double)>(function(0))(7.5, 2));
    y[2] = static_cast<float>(reinterpret_cast<double (*)(double)>(function(5))(1024));
  }));
  Host host(5);
  ASSERT_EQ(host.run(instance), kSuccess);
  EXPECT_THAT(host.outputs[0].values, ElementsAre(5, 1.5, 10));  // fmod, log2
}

TEST(Kernels, ReportFailures) {
  const auto instance = instantiate(programOfOneStep(
      [](void* const*, ferrule_kernel_context* context, int64_t) { context->error = 2; }));
  EXPECT_EQ(Host().run(instance), (Outcome{FERRULE_KERNEL_ERROR, "second"}));
}

}  // namespace
}  // namespace ferrule::runtime

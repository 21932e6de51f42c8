// Memory, vectors, control flow, calls, and the image as a whole.
#include <gmock/gmock.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include <algorithm>
#include <numeric>

#include "codegen/cpu/linker.h"
#include "codegen/cpu/object_compiler.h"
#include "codegen/harness.h"
#include "support/error.h"

namespace ferrule {
namespace {

using namespace harness;
using kernel::Reg;
using kernel::Regs;
using kernel::Type;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Memory that ends at a page which cannot be touched.
class Guarded {
 public:
  Guarded() { mprotect(memory_ + page_, page_, PROT_NONE); }
  ~Guarded() { munmap(memory_, 2 * page_); }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  std::span<std::byte> last(size_t bytes) const { return {memory_ + page_ - bytes, bytes}; }

 private:
  size_t page_ = sysconf(_SC_PAGESIZE);
  std::byte* memory_ = static_cast<std::byte*>(
      mmap(nullptr, 2 * page_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

/// Copies `task` elements of buffer 0 to buffer 1 under a mask, and the whole vector to buffer 2.
kernel::Function maskedCopy(Type type) {
  Kernel k;
  const Reg mask = k.firstLanes(k.task(), type.lanes);
  const Reg value = k.load(type, k.buffer(0), mask);
  k.store(value, k.buffer(1), mask);
  k.store(value, k.buffer(2));
  return k.finish();
}

TEST(Memory, MasksTouchOnlyTheirLanes) {
  std::vector<Type> types;
  std::vector<kernel::Function> functions;
  for (int dtype = 0; dtype <= static_cast<int>(DType::F64); ++dtype) {
    for (const int lanes : {1, 3, 8, 16}) {
      functions.push_back(maskedCopy(types.emplace_back(Type{static_cast<DType>(dtype), lanes})));
    }
  }
  const Guarded source;
  const Guarded destination;
  onEveryIsa(functions, [&](const Code& code) {
    for (size_t i = 0; i < types.size(); ++i) {
      const size_t size = byteSize(types[i].dtype);
      for (int count = 0; count <= types[i].lanes; ++count) {
        const auto from = source.last(count * size);
        const auto to = destination.last(count * size);
        std::vector<std::byte> expected(types[i].lanes * size);
        for (size_t at = 0; at < from.size(); ++at) {
          from[at] = static_cast<std::byte>(at + 1);
          to[at] = std::byte{0};
          expected[at] = types[i].dtype == DType::Bool ? std::byte{1} : from[at];
        }
        std::vector<std::byte> whole(expected.size(), std::byte{0xFF});
        code.run(i, {Buffer(from), Buffer(to), whole}, count);
        ASSERT_EQ(whole, expected) << types[i] << ", " << count << " lanes";
        ASSERT_TRUE(std::equal(to.begin(), to.end(), expected.begin())) << types[i];
      }
    }
  });
}

TEST(Memory, ALoadSeesAnEarlierStoreThroughAnotherPointer) {
  Kernel k;
  k.loop(k.integer(0), k.task(), k.integer(1), [&](Reg i) {
    k.prefetch(k.offset(k.buffer(0), i, int64_t{1} << 40), 1);
    k.prefetch(k.offset(k.buffer(0), i, -4096), 2);
    k.store(k.add(k.load({DType::I64}, k.buffer(0)), i), k.buffer(1));
  });
  onEveryIsa({k.finish()}, [](const Code& code) {
    std::vector<int64_t> total = {100};
    code.run(0, {total, total}, 5);
    EXPECT_EQ(total[0], 110);
  });
}

TEST(Memory, AnInvariantLoadDoesNotRunForALoopWithoutTrips) {
  Kernel k;
  k.loop(k.integer(0), k.task(), k.integer(1), [&](Reg i) {
    k.store(k.loadInvariant({DType::I64}, k.buffer(0)), k.element(1, i, DType::I64));
  });
  const Guarded guarded;
  onEveryIsa({k.finish()}, [&](const Code& code) {
    std::vector<int64_t> output = {7};
    code.run(0, {Buffer(guarded.last(0)), output}, 0);
    EXPECT_EQ(output[0], 7);
  });
}

TEST(Vectors, LanesMoveAsAsked) {
  Kernel k;
  const Reg x = k.load({DType::I32, 4}, k.buffer(0));
  const Reg steps = k.add(k.iota({DType::I32, 4}), k.cast(k.task(), DType::I32));
  k.store(k.shuffle(x, steps, {3, 4, 7, 0, 0}), k.buffer(1));
  k.store(k.pack({k.extract(x, 2), k.reduce(ScalarOp::Add, x), k.reduce(ScalarOp::Max, steps)}),
          k.buffer(2));
  onEveryIsa({k.finish()}, [](const Code& code) {
    std::vector<int32_t> input = {10, 20, 30, 40};
    std::vector<int32_t> shuffled(5);
    std::vector<int32_t> packed(3);
    code.run(0, {input, shuffled, packed}, 5);
    EXPECT_THAT(shuffled, ElementsAre(40, 5, 8, 10, 10));
    EXPECT_THAT(packed, ElementsAre(30, 100, 8));
  });
}

TEST(ControlFlow, LoopsCarryValuesAndBranchesYieldThem) {
  Kernel k;
  const Regs initial = {k.integer(0), k.integer(1), k.buffer(0)};
  const Regs last =
      k.loop(k.integer(-2), k.task(), k.integer(3), initial, [&](Reg i, const Regs& s) {
        const Regs chosen = k.choose(
            k.less(i, k.integer(4)), [&] { return Regs{s[1]}; },
            [&] { return Regs{k.add(s[0], s[1])}; });
        k.store(i, s[2]);
        return Regs{s[1], chosen[0], k.offset(s[2], k.integer(1), 8)};
      });
  k.store(last[1], k.select(k.less(k.task(), k.integer(0)), k.buffer(1), last[2]));
  onEveryIsa({k.finish()}, [](const Code& code) {
    std::vector<int64_t> trace(6);
    std::vector<int64_t> other(1);
    code.run(0, {trace, other}, 11);
    EXPECT_THAT(trace, ElementsAre(-2, 1, 4, 7, 10, 5));
    code.run(0, {trace, other}, -2);
    EXPECT_THAT(other, ElementsAre(1));
  });
}

/// Functions that each add 150 times their position to a vector and call the one before. There are
/// enough for several objects.
std::vector<kernel::Function> chainOfCalls() {
  const auto nameOf = [](int position) { return concat("\"odd @name\n", position); };
  std::vector<kernel::Function> functions;
  for (int position = 0; position < 12; ++position) {
    Kernel k(nameOf(position));
    const Type type = {DType::F32, 4};
    Reg sum = k.load(type, k.buffer(0));
    for (int i = 0; i < 150; ++i) sum = k.fma(k.constant(1.0 * position, type), k.iota(type), sum);
    k.store(sum, k.buffer(0));
    if (position > 0) k.call(nameOf(position - 1), {k.parameter(0), k.context(), k.task()});
    functions.push_back(k.finish());
  }
  return functions;
}

TEST(Image, CallsAndConstantsResolveAcrossObjects) {
  onEveryIsa(chainOfCalls(), [](const Code& code) {
    std::vector<float> sums(4);
    code.run(11, {sums});
    EXPECT_THAT(sums, ElementsAre(0, 150 * 66, 300 * 66, 450 * 66));
  });
}

TEST(Image, IsAlignedAndDoesNotDependOnThreads) {
  const auto functions = chainOfCalls();
  for (const Isa isa : {Isa::Avx2, Isa::Avx512, Isa::Neon}) {
    const runtime::Image image = codegen::compileForCpu(functions, {Target::of(isa), 1});
    EXPECT_EQ(image.isa, name(isa));
    EXPECT_EQ(image.bytes, codegen::compileForCpu(functions, {Target::of(isa), 3}).bytes);
    for (const uint64_t entry : image.entries) EXPECT_EQ(entry % 64, 0U);
  }
}

TEST(Image, MayBeEmpty) { EXPECT_TRUE(codegen::compileForCpu({}, {}).entries.empty()); }

TEST(Progress, RisesToTheTotal) {
  std::vector<size_t> reports;
  codegen::compileForCpu(chainOfCalls(), {{}, 1, [&](size_t done, size_t total) {
                                            EXPECT_EQ(total, 12U);
                                            reports.push_back(done);
                                          }});
  ASSERT_GT(reports.size(), 1U);
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), 12U);
}

TEST(Progress, CanStopTheCompile) {
  const auto stop = [](size_t, size_t) { throw InvalidInput("stop"); };
  EXPECT_THROW(codegen::compileForCpu(chainOfCalls(), {{}, 2, stop}), InvalidInput);
}

TEST(Failures, BadCallsAreInternalErrors) {
  const auto compileCallTo = [](const std::string& callee) {
    Kernel k("caller");
    k.call(callee, {k.task()});
    codegen::compileForCpu({k.finish()}, {});
  };
  EXPECT_THAT([&] { compileCallTo("absent"); }, ThrowsMessage<InternalError>(HasSubstr("absent")));
  EXPECT_THAT([&] { compileCallTo("caller"); },
              ThrowsMessage<InternalError>(HasSubstr("do not match")));
}

TEST(Failures, AnImportFailsTheLink) {
  const std::vector<std::string> objects = {codegen::ObjectCompiler(Isa::Avx2).compile(R"(
      llvm.func @memcpy()
      llvm.func @f() {
        llvm.call @memcpy() : () -> ()
        llvm.return
      })")};
  EXPECT_THAT([&] { codegen::link(objects, {}); },
              ThrowsMessage<InternalError>(HasSubstr("imports memcpy")));
}

TEST(Failures, MlirAndLlvmThrowWithoutPrinting) {
#ifdef __SANITIZE_ADDRESS__
  // LLVM is built without exceptions, so one that passes through it frees nothing.
  const __lsan::ScopedDisabler leaksAreExpected;
#endif
  const auto compile = [](const std::string& text) {
    return [text] { codegen::ObjectCompiler(Isa::Avx2).compile(text); };
  };
  testing::internal::CaptureStderr();
  EXPECT_THAT(compile("llvm.nonsense"), ThrowsMessage<InternalError>(HasSubstr("llvm.nonsense")));
  EXPECT_THAT(compile(R"(
      llvm.func @f() {
        llvm.call_intrinsic "llvm.aarch64.clrex"() : () -> ()
        llvm.return
      })"),
              ThrowsMessage<InternalError>(HasSubstr("LLVM failed")));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

}  // namespace
}  // namespace ferrule

// Compiles kernel IR for every instruction set, and runs it on those that this processor has.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "codegen/cpu/codegen.h"
#include "kernel/builder.h"
#include "runtime/kernel_abi.h"

namespace ferrule::harness {

inline bool hostRuns(Isa isa) {
#if defined(__x86_64__)
  return (isa == Isa::Avx2 && __builtin_cpu_supports("x86-64-v3")) ||
         (isa == Isa::Avx512 && __builtin_cpu_supports("x86-64-v4"));
#else
  return isa == Isa::Neon;
#endif
}

/// A function with the signature of `ferrule_kernel`.
struct Kernel : kernel::Builder {
  explicit Kernel(std::string name = "test")
      : Builder(std::move(name), {kernel::Type::address(), kernel::Type::address(), {DType::I64}}) {
  }

  kernel::Reg buffer(int position) {
    return loadInvariant(kernel::Type::address(), offset(parameter(0), integer(position), 8));
  }
  kernel::Reg element(int position, kernel::Reg index, DType dtype) {
    return offset(buffer(position), index, byteSize(dtype));
  }
  kernel::Reg context() const { return parameter(1); }
  kernel::Reg task() const { return parameter(2); }
};

/// Maps the first `count` elements of the first buffers to those of the last one. The task is
/// `count`, a multiple of `lanes`.
inline kernel::Function elementwise(
    const std::vector<DType>& inputs, int lanes,
    const std::function<kernel::Reg(Kernel&, const kernel::Regs&)>& compute) {
  Kernel k;
  k.loop(k.integer(0), k.task(), k.integer(lanes), [&](kernel::Reg i) {
    kernel::Regs operands;
    int position = 0;
    for (const DType dtype : inputs) {
      operands.push_back(k.load({dtype, lanes}, k.element(position++, i, dtype)));
    }
    const kernel::Reg result = compute(k, operands);
    k.store(result, k.element(position, i, result.type.dtype));
  });
  return k.finish();
}

struct Buffer {
  template <typename T>
  Buffer(std::vector<T>& values) : bytes(std::as_writable_bytes(std::span(values))) {}
  explicit Buffer(std::span<std::byte> bytes) : bytes(bytes) {}

  std::span<std::byte> bytes;
};

class Code {
 public:
  explicit Code(runtime::Image image) : image_(std::move(image)) {
    memory_ = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory_ == MAP_FAILED) throw std::runtime_error("cannot map the image");
    std::memcpy(memory_, image_.bytes.data(), size());
    mprotect(memory_, size(), PROT_READ | PROT_EXEC);
    __builtin___clear_cache(start(), start() + size());
  }
  ~Code() { munmap(memory_, size()); }
  Code(const Code&) = delete;
  Code& operator=(const Code&) = delete;

  void run(size_t function, const std::vector<Buffer>& buffers, int64_t task = 0) const {
    using Function1 = double (*)(double);
    using Function2 = double (*)(double, double);
#define FERRULE_ADDRESS_OF(name, arity) \
  reinterpret_cast<const void*>(static_cast<Function##arity>(std::name)),
    static const std::vector<const void*> math = {FERRULE_MATH_FUNCTIONS(FERRULE_ADDRESS_OF)};
#undef FERRULE_ADDRESS_OF
    ferrule_kernel_context context = {};
    context.math = math.data();
    std::vector<void*> addresses;
    addresses.reserve(buffers.size());
    for (const Buffer& buffer : buffers) addresses.push_back(buffer.bytes.data());
    const auto entry = reinterpret_cast<ferrule_kernel>(start() + image_.entries.at(function));
    entry(addresses.data(), &context, task);
  }

 private:
  char* start() const { return static_cast<char*>(memory_); }
  size_t size() const { return image_.bytes.size(); }

  runtime::Image image_;
  void* memory_;
};

inline void onEveryIsa(const std::vector<kernel::Function>& functions,
                       const std::function<void(const Code&)>& check) {
  int runs = 0;
  for (const Isa isa : {Isa::Avx2, Isa::Avx512, Isa::Neon}) {
    SCOPED_TRACE(name(isa));
    runtime::Image image = codegen::compileForCpu(functions, {Target::of(isa), 2});
    ASSERT_EQ(image.entries.size(), functions.size());
    if (!hostRuns(isa)) continue;
    check(Code(std::move(image)));
    ++runs;
  }
  EXPECT_GT(runs, 0) << "this processor has none of the instruction sets";
}

}  // namespace ferrule::harness

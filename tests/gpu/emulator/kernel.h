// What CUDA's language gives a kernel, for the host's compiler. A thread is a coroutine.
#pragma once

#include <ucontext.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "shared.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __int_as_float std::bit_cast<float, int>
#define __float_as_int std::bit_cast<int, float>
#define __longlong_as_double std::bit_cast<double, long>
#define __double_as_longlong std::bit_cast<long, double>

using std::ceil, std::copysign, std::fabs, std::floor, std::fma, std::fmod, std::rint, std::sqrt,
    std::trunc;

// The test has the compiler trap where one of these is misaligned, as a GPU would.
#define BUNDLES(name, Lane)                                        \
  struct alignas(2 * sizeof(Lane)) name##2 { Lane x, y; };         \
  struct alignas(4 * sizeof(Lane)) name##4 { Lane x, y, z, w; };   \
  static name##2 make_##name##2(Lane x, Lane y) { return {x, y}; } \
  static name##4 make_##name##4(Lane x, Lane y, Lane z, Lane w) { return {x, y, z, w}; }
BUNDLES(float, float)
BUNDLES(int, int)
BUNDLES(short, short)
BUNDLES(ushort, unsigned short)

static struct {
  unsigned x;
} blockIdx, threadIdx;

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 16);
  bool isDone;
};

static std::vector<Thread> threads;
static ucontext_t scheduler;
static uint64_t* arguments;

static void __syncthreads() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

static void atomicCAS(int* place, int expected, int value) {
  if (*place == expected) *place = value;
}

template <typename T>
static T argument(uint64_t bits) {
  return (T)(std::is_pointer_v<T> ? bits & ~kOnDevice : bits);
}

template <typename... Types>
static void call(void (*kernel)(Types...)) {
  [&]<size_t... i>(std::index_sequence<i...>) {
    kernel(argument<Types>(arguments[i])...);
  }(std::index_sequence_for<Types...>());
  threads[threadIdx.x].isDone = true;
}

template <typename... Types>
constexpr size_t countOf(void (*)(Types...)) {
  return sizeof...(Types);
}

// Groups and threads run backwards, so that nothing can rely on their order.
template <auto kernel>
static void launch(unsigned groups, unsigned size, uint64_t* values) {
  arguments = values;
  if (threads.size() < size) threads.resize(size);
  for (blockIdx.x = groups; blockIdx.x-- > 0;) {
    for (unsigned i = 0; i < size; ++i) {
      Thread& thread = threads[i];
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      thread.isDone = false;
      makecontext(&thread.context, [] { call(kernel); }, 0);
    }
    for (unsigned running = size; running > 0;) {
      for (threadIdx.x = size; threadIdx.x-- > 0;) {
        if (threads[threadIdx.x].isDone) continue;
        swapcontext(&scheduler, &threads[threadIdx.x].context);
        running -= threads[threadIdx.x].isDone;
      }
    }
  }
}

#define EXPORT(name, size) \
  extern "C" const EmulatedKernel name##_emulated = {launch<name>, countOf(name), size};

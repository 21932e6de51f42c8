#include "codegen/gpu/prelude.h"

namespace ferrule::codegen {
namespace {

constexpr std::string_view kOpenCl = R"(#pragma OPENCL FP_CONTRACT OFF
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static
#define GLOBAL __global
#define LOCAL __local
#define SHARED(name, words) __local ulong name[words] __attribute__((aligned(64)))
#define BUFFER(name) __global uchar* restrict name##_buffer, ulong name##_offset
#define OPEN(name) __global uchar* const name = name##_buffer + name##_offset
#define BUNDLE(type) (type)
#define GROUP get_group_id(0)
#define THREAD get_local_id(0)
#define LOCAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define REPORT(place, code) atomic_cmpxchg((volatile __global int*)place, 0, code)
typedef char schar;
)";

constexpr std::string_view kCuda =
    R"(#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define FUNCTION static __device__
#define GLOBAL
#define LOCAL
#define SHARED(name, words) __shared__ __align__(16) ulong name[words]
#define BUFFER(name) uchar* __restrict__ name
#define OPEN(name)
#define BUNDLE(type) make_##type
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define LOCAL_BARRIER __syncthreads()
#define GLOBAL_BARRIER __syncthreads()
#define REPORT(place, code) atomicCAS((int*)place, 0, code)
#define as_float __int_as_float
#define as_int __float_as_int
#define as_double __longlong_as_double
#define as_long __double_as_longlong
typedef signed char schar;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
)";

// The 16-bit floats are held as their bits. No step relies on subnormal floats, which a GPU may
// flush.
constexpr std::string_view kCommon = R"(
FUNCTION float from_bf16(ushort x) { return as_float((int)((uint)x << 16)); }
FUNCTION ushort to_bf16(float x) {
  const uint bits = (uint)as_int(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
FUNCTION float from_f16(ushort x) {
  const uint rest = x & 0x7FFF;
  const uint small = (uint)as_int((float)rest * 0x1p-24f);
  const uint large = (rest << 13) + (rest >= 0x7C00 ? 0x70000000 : 0x38000000);
  return as_float((int)((rest < 0x400 ? small : large) | (uint)(x & 0x8000) << 16));
}
FUNCTION ushort to_f16(float x) {
  const uint rest = (uint)as_int(x) & 0x7FFFFFFF;
  const uint sign = (uint)as_int(x) >> 16 & 0x8000;
  if (rest >= 0x477FF000) return sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00);
  if (rest < 0x38800000) return sign | (uint)rint(fabs(x) * 0x1p24f);
  return sign | (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
}
)";

}  // namespace

std::string preludeFor(const Gpu& gpu, bool usesFloat64) {
  if (gpu.api == Gpu::Api::Cuda) return std::string(kCuda).append(kCommon);
  std::string text = usesFloat64 ? "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" : "";
  return text.append(kOpenCl).append(kCommon);
}

}  // namespace ferrule::codegen

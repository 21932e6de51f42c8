#include "runtime/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "runtime/failure.h"
#include "runtime/os.h"

namespace ferrule::runtime {
namespace {

#if defined(__x86_64__)

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

/// All zero if the processor lacks the leaf.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

/// The registers that the operating system saves when it switches threads.
unsigned savedRegisters() {
  unsigned low = 0;
  unsigned high = 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool hasAll(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

std::span<const char* const> detect() {
  static constexpr std::array kNames = {"avx512", "avx2"};
  constexpr unsigned kYmmState = 0x06;
  constexpr unsigned kZmmState = 0xe6;
  const unsigned extended = cpuid(7).ebx;
  const bool avx2 = hasAll(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
                    hasAll(extended, bit_AVX2 | bit_BMI | bit_BMI2) &&
                    hasAll(cpuid(0x80000001).ecx, bit_LZCNT) && hasAll(savedRegisters(), kYmmState);
  if (!avx2) return {};
  const bool avx512 =
      hasAll(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) &&
      hasAll(savedRegisters(), kZmmState);
  return std::span(kNames).subspan(avx512 ? 0 : 1);
}

std::vector<const char*> detectExtensions() {
  constexpr unsigned kAvx512Vnni = 1U << 11;
  constexpr unsigned kAvxVnni = 1U << 4;
  constexpr unsigned kAvx512BF16 = 1U << 5;
  const bool avx512 = instructionSets().size() > 1;
  const Registers first = cpuid(7);
  const unsigned further = first.eax >= 1 ? cpuid(7, 1).eax : 0;
  std::vector<const char*> names;
  if (avx512 && hasAll(first.ecx, kAvx512Vnni)) names.push_back("avx512-vnni");
  if (avx512 && hasAll(further, kAvx512BF16)) names.push_back("avx512-bf16");
  if (!instructionSets().empty() && hasAll(further, kAvxVnni)) names.push_back("avx2-vnni");
  return names;
}

#elif defined(__aarch64__)

std::span<const char* const> detect() {
  static constexpr std::array kNames = {"neon"};
  return std::span(kNames).first(os::hasNeon() ? 1 : 0);
}

std::vector<const char*> detectExtensions() {
  if (os::hasNeon() && os::hasNeonDotProducts()) return {"neon-dot"};
  return {};
}

#else
#error "Ferrule runs on x86-64 and AArch64"
#endif

}  // namespace

std::span<const char* const> instructionSets() {
  // CPUID traps to the hypervisor in a virtual machine, so ask once.
  static const std::span<const char* const> names = detect();
  return names;
}

std::span<const char* const> extensions() {
  static const std::vector<const char*> names = detectExtensions();
  return names;
}

void requireInstructionSet(std::string_view isa) {
  if (std::ranges::count(extensions(), isa) > 0) return;
  std::string available;
  for (const char* name : instructionSets()) {
    if (isa == name) return;
    available += toText(available.empty() ? "" : " or ", name);
  }
  throw Failure(FERRULE_WRONG_CPU, "the program was compiled for ", isa, ", which this CPU lacks; ",
                available.empty() ? "Ferrule needs AVX2 or NEON" : "compile it for " + available);
}

}  // namespace ferrule::runtime

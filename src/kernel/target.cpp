#include "kernel/target.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <sstream>

#include "support/error.h"

namespace ferrule {
namespace {

/// Both tables are in the order of `Isa`.
constexpr std::array<std::string_view, 3> kNames = {"avx2", "avx512", "neon"};
constexpr std::array<Target, 3> kTargets = {{
    {.isa = Isa::Avx2, .vectorBytes = 32, .vectorRegisters = 16},
    {.isa = Isa::Avx512, .vectorBytes = 64, .vectorRegisters = 32},
    {.isa = Isa::Neon, .vectorBytes = 16, .vectorRegisters = 32},
}};

struct Extended {
  std::string_view name;
  Isa isa;
  Extension extension;
};

constexpr std::array<Extended, 4> kExtended = {{
    {"avx2-vnni", Isa::Avx2, Extension::Int8},
    {"avx512-vnni", Isa::Avx512, Extension::Int8},
    {"avx512-bf16", Isa::Avx512, Extension::BF16},
    {"neon-dot", Isa::Neon, Extension::Int8},
}};

void setField(Gpu& gpu, std::string_view setting) {
  const std::string_view field = setting.substr(0, setting.find('='));
  const auto atLeast = [&](int least) {
    const std::string_view digits = setting.substr(std::min(field.size() + 1, setting.size()));
    int value = 0;
    const auto parsed = std::from_chars(digits.begin(), digits.end(), value);
    if (parsed.ec == std::errc() && parsed.ptr == digits.end() && value >= least) return value;
    throw InvalidInput(concat("expected a number of at least ", least, " in '", setting, "'"));
  };
  const auto powerOfTwo = [&](int most) {
    return std::min(static_cast<int>(std::bit_floor(static_cast<unsigned>(atLeast(1)))), most);
  };
  if (field == "threads") {
    gpu.threads = powerOfTwo(256);
  } else if (field == "local") {
    gpu.localBytes = atLeast(1024);
  } else if (field == "units") {
    gpu.units = atLeast(1);
  } else if (field == "lanes") {
    gpu.lanes = powerOfTwo(16);
  } else if (field == "float64") {
    gpu.float64 = atLeast(0) != 0;
  } else if (field == "architecture") {
    gpu.architecture = atLeast(1);
  } else {
    throw InvalidInput(concat("unknown limit '", setting,
                              "'; the limits are threads, local, units, lanes and float64"));
  }
}

std::optional<Gpu> parseGpu(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string word;
  words >> word;
  if (word != "opencl" && word != "cuda") return std::nullopt;
  Gpu gpu{.api = word == "cuda" ? Gpu::Api::Cuda : Gpu::Api::OpenCl};
  while (words >> word) setField(gpu, word);
  return gpu;
}

}  // namespace

Extension Target::nativeExtension() const {
  return name(*this) == name(isa) ? Extension::None : extension;
}

std::string_view name(const Target& target) {
  if (target.gpu) return target.gpu->api == Gpu::Api::Cuda ? "cuda" : "opencl";
  for (const Extended& known : kExtended) {
    if (known.isa == target.isa && known.extension == target.extension) return known.name;
  }
  return name(target.isa);
}

Target parseTarget(std::string_view text) {
  if (const std::optional<Gpu> gpu = parseGpu(text)) return {.gpu = gpu};
  const auto* found = std::ranges::find(kExtended, text, &Extended::name);
  if (found == kExtended.end()) return Target::of(parseIsa(text));
  Target target = Target::of(found->isa);
  target.extension = found->extension;
  return target;
}

Target Target::of(Isa isa) { return kTargets.at(static_cast<size_t>(isa)); }

std::string_view name(Isa isa) { return kNames.at(static_cast<size_t>(isa)); }

Isa parseIsa(std::string_view text) {
  const auto* found = std::ranges::find(kNames, text);
  if (found == kNames.end()) {
    throw InvalidInput(concat("unknown instruction set '", text, "'; use one of ", join(kNames)));
  }
  return static_cast<Isa>(found - kNames.begin());
}

}  // namespace ferrule
